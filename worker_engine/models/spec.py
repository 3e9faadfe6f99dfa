"""A model's shape, read from `config.json`. Whatever Baton would compute wrongly is refused here, by name."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from baton.errors import ConfigError
from baton.pictures import vision_settings

Json = dict[str, Any]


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
    causal: bool = True
    """False for an encoder, whose `max_seq_len` is the exact number of rows that it takes."""
    encoder: "DecoderSpec | None" = None
    source_len: int = 0
    """How many of the encoder's outputs every layer attends to. 0 if they take the place of tokens instead."""

    @staticmethod
    def from_config(config: Json, max_seq_len: int | None = None) -> "DecoderSpec":
        architecture = (config.get("architectures") or [f"{str(config.get('model_type')).title()}ForCausalLM"])[0]
        if architecture not in READERS:
            raise ConfigError(f"architecture {architecture} is not implemented; Baton serves {', '.join(READERS)}")
        quantization = config.get("quantization_config")
        _refuse_unless(("quantization_config", quantization and quantization.get("quant_method", "unnamed"), None))
        try:
            return READERS[architecture](config, max_seq_len)
        except KeyError as key:
            raise ConfigError(f"the model's config.json lacks {key}") from None

    @property
    def kv_layers(self) -> int:
        """An encoder needs a layer's KV only until the next layer."""
        return self.layers if self.causal else 1

    @property
    def shape(self) -> str:
        """All that makes the model what it is: everything but how long its sequences may grow."""
        return repr(replace(self, max_seq_len=0))

    @property
    def parameters(self) -> int:
        """Of the matrices, which are all that matter for sizing memory."""
        layer = 2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.mlp_size
        own = self.hidden_size * (self.layers * layer + self.vocab_size * (1 if self.tied_embeddings else 2))
        return own + (self.encoder.parameters if self.encoder else 0)


def _read_text(family: str, config: Json, max_seq_len: int | None) -> DecoderSpec:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    attention_bias = family in ("Llama", "Qwen3") and config.get("attention_bias", False)
    hidden_size, heads = config["hidden_size"], config["num_attention_heads"]
    positions = config["max_position_embeddings"]
    spec = DecoderSpec(
        vocab_size=config["vocab_size"],
        layers=config["num_hidden_layers"],
        hidden_size=hidden_size,
        mlp_size=config["intermediate_size"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=config.get("head_dim") or (128 if family == "Qwen3" else hidden_size // heads),
        max_seq_len=min(max_seq_len or positions, positions),
        rope_theta=rope.get("rope_theta") or config.get("rope_theta") or DecoderSpec.rope_theta,
        norm_eps=config.get("rms_norm_eps", DecoderSpec.norm_eps),
        qkv_bias=attention_bias or family == "Qwen2",
        output_bias=attention_bias,
        qk_norm=family == "Qwen3",
        tied_embeddings=config.get("tie_word_embeddings", False),
    )
    _refuse_unless(
        ("rope type", rope.get("rope_type") or rope.get("type"), "default"),
        ("partial_rotary_factor", rope.get("partial_rotary_factor") or config.get("partial_rotary_factor"), 1),
        ("rope_interleaved", config.get("rope_interleaved"), False),
        ("hidden_act", config.get("hidden_act"), "silu"),
        ("mlp_bias", config.get("mlp_bias"), False),
    )
    _refuse_window(config, family, spec.max_seq_len)
    return spec


def _read_whisper(config: Json, max_seq_len: int | None) -> DecoderSpec:
    def stack(name: str, positions: int) -> DecoderSpec:
        sizes = config[f"{name}_layers"], config["d_model"], config[f"{name}_ffn_dim"]
        return _classic_stack(*sizes, config[f"{name}_attention_heads"], positions, norm_eps=1e-5)

    _refuse_unless(
        ("activation_function", config.get("activation_function"), "gelu"),
        ("tie_word_embeddings", config.get("tie_word_embeddings"), True),
    )
    source_len, positions = config["max_source_positions"], config["max_target_positions"]
    return replace(
        stack("decoder", min(max_seq_len or positions, positions)),
        vocab_size=config["vocab_size"],
        tied_embeddings=True,
        causal=True,
        encoder=stack("encoder", source_len),
        source_len=source_len,
    )


def _read_smolvlm(config: Json, max_seq_len: int | None) -> DecoderSpec:
    text, vision = config["text_config"], vision_settings(config)
    _refuse_unless(
        ("text model", text.get("model_type"), "llama"),
        ("vision hidden_act", vision["hidden_act"], "gelu_pytorch_tanh"),
    )
    sizes = vision["num_hidden_layers"], vision["hidden_size"], vision["intermediate_size"]
    patches = (vision["image_size"] // vision["patch_size"]) ** 2
    encoder = _classic_stack(*sizes, vision["num_attention_heads"], patches, vision["layer_norm_eps"])
    spec = _read_text("Llama", {"num_attention_heads": 32} | text, max_seq_len)
    return replace(spec, tied_embeddings=config.get("tie_word_embeddings", False), encoder=encoder)


def _classic_stack(layers: int, hidden_size: int, mlp_size: int, heads: int, rows: int, norm_eps: float) -> DecoderSpec:
    head_dim = hidden_size // heads
    return DecoderSpec(0, layers, hidden_size, mlp_size, heads, heads, head_dim, rows, norm_eps=norm_eps, causal=False)


READERS: dict[str, Callable[[Json, int | None], DecoderSpec]] = {
    **{f"{family}ForCausalLM": partial(_read_text, family) for family in ("Llama", "Mistral", "Qwen2", "Qwen3")},
    "WhisperForConditionalGeneration": _read_whisper,
    "Idefics3ForConditionalGeneration": _read_smolvlm,
}


def _refuse_unless(*features: tuple[str, Any, Any]) -> None:
    """Each is a name, the model's value if it has one, and the only value that is implemented."""
    for feature, value, implemented in features:
        if value not in (None, implemented):
            raise ConfigError(f"the model's {feature} is {value!r}, which is not implemented")


def _refuse_window(config: Json, family: str, max_seq_len: int) -> None:
    """A window that no sequence can outgrow is full attention."""
    window = config.get("sliding_window", 4096)
    slides = family == "Mistral" or config.get("use_sliding_window", False)
    if slides and window is not None and window < max_seq_len:
        raise ConfigError(
            f"the model has a sliding_window of {window:,} tokens, and sliding windows are not implemented; "
            f"set max_seq_len to {window} or less"
        )
