"""A decoder's shape, read from `config.json`. Whatever the decoder would compute wrongly is refused here, by name."""

from dataclasses import dataclass, replace
from typing import Any, Self

from baton.errors import ConfigError

ARCHITECTURES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    max_seq_len: int
    rope_theta: float = 10_000.0
    norm_eps: float = 1e-6
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    tied_embeddings: bool = False

    @classmethod
    def from_config(cls, config: dict[str, Any], max_seq_len: int | None = None) -> Self:
        architecture = (config.get("architectures") or [f"{str(config.get('model_type')).title()}ForCausalLM"])[0]
        if architecture not in ARCHITECTURES:
            raise ConfigError(
                f"architecture {architecture} is not implemented; Baton serves {', '.join(ARCHITECTURES)}"
            )
        family = architecture.removesuffix("ForCausalLM")
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        attention_bias = family in ("Llama", "Qwen3") and config.get("attention_bias", False)
        try:
            hidden_size, heads = config["hidden_size"], config["num_attention_heads"]
            positions = config["max_position_embeddings"]
            spec = cls(
                vocab_size=config["vocab_size"],
                layers=config["num_hidden_layers"],
                hidden_size=hidden_size,
                mlp_size=config["intermediate_size"],
                heads=heads,
                kv_heads=config.get("num_key_value_heads") or heads,
                head_dim=config.get("head_dim") or (128 if family == "Qwen3" else hidden_size // heads),
                max_seq_len=min(max_seq_len or positions, positions),
                rope_theta=rope.get("rope_theta") or config.get("rope_theta") or cls.rope_theta,
                norm_eps=config.get("rms_norm_eps", cls.norm_eps),
                qkv_bias=attention_bias or family == "Qwen2",
                output_bias=attention_bias,
                qk_norm=family == "Qwen3",
                tied_embeddings=config.get("tie_word_embeddings", False),
            )
        except KeyError as key:
            raise ConfigError(f"the model's config.json lacks {key}") from None
        _refuse_unimplemented(config, rope)
        _refuse_window(config, family, spec.max_seq_len)
        return spec

    @property
    def shape(self) -> str:
        """All that makes the model what it is: everything but how long its sequences may grow."""
        return repr(replace(self, max_seq_len=0))

    @property
    def parameters(self) -> int:
        """Of the matrices, which are all that matter for sizing memory."""
        layer = 2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.mlp_size
        return self.hidden_size * (self.layers * layer + self.vocab_size * (1 if self.tied_embeddings else 2))


def _refuse_unimplemented(config: dict[str, Any], rope: dict[str, Any]) -> None:
    quantization = config.get("quantization_config")
    for feature, value, implemented in (
        ("rope type", rope.get("rope_type") or rope.get("type"), "default"),
        ("partial_rotary_factor", rope.get("partial_rotary_factor") or config.get("partial_rotary_factor"), 1),
        ("rope_interleaved", config.get("rope_interleaved"), False),
        ("hidden_act", config.get("hidden_act"), "silu"),
        ("mlp_bias", config.get("mlp_bias"), False),
        ("quantization_config", quantization and quantization.get("quant_method", "unnamed"), None),
    ):
        if value not in (None, implemented):
            raise ConfigError(f"the model's {feature} is {value!r}, which is not implemented")


def _refuse_window(config: dict[str, Any], family: str, max_seq_len: int) -> None:
    """A window that no sequence can outgrow is full attention."""
    window = config.get("sliding_window", 4096)
    slides = family == "Mistral" or config.get("use_sliding_window", False)
    if slides and window is not None and window < max_seq_len:
        raise ConfigError(
            f"the model has a sliding_window of {window:,} tokens, and sliding windows are not implemented; "
            f"set max_seq_len to {window} or less"
        )
