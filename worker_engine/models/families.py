"""Reads each family's `config.json`. Whatever Baton would compute wrongly is refused here, by name."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from baton.errors import ConfigError
from baton.pictures import vision_settings
from worker_engine.models.rope import Rope
from worker_engine.models.spec import DecoderSpec, Experts, Quantization

Json = dict[str, Any]

# What each family's config means by leaving a key out.
DEFAULTS: dict[str, Json] = {
    "Llama": {},
    "Mistral": {"sliding_window": 4096},
    "Mixtral": {"rope_theta": 1e6, "rms_norm_eps": 1e-5},
    "Qwen2": {"sliding_window": 4096, "max_window_layers": 28},
    "Qwen3": {"sliding_window": 4096, "max_window_layers": 28, "head_dim": 128},
    "Qwen3Moe": {"sliding_window": 4096},
    "GptOss": {
        "sliding_window": 128,
        "rope_theta": 150_000,
        "rms_norm_eps": 1e-5,
        "head_dim": 64,
        "attention_bias": True,
    },
}


def read_spec(config: Json, max_seq_len: int | None = None) -> DecoderSpec:
    named = str(config.get("model_type")).title().replace("_", "")
    architecture = (config.get("architectures") or [f"{named}ForCausalLM"])[0]
    if architecture not in READERS:
        raise ConfigError(f"architecture {architecture} is not implemented; Baton serves {', '.join(READERS)}")
    try:
        spec = READERS[architecture](config, max_seq_len)
    except KeyError as key:
        raise ConfigError(f"the model's config.json lacks {key}") from None
    return _with_quantization(spec, config.get("quantization_config") or {})


def _read_text(family: str, config: Json, max_seq_len: int | None) -> DecoderSpec:
    config = DEFAULTS[family] | config
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    _refuse_unless(
        ("partial_rotary_factor", rope.get("partial_rotary_factor") or config.get("partial_rotary_factor"), 1),
        ("rope_interleaved", config.get("rope_interleaved"), False),
        ("hidden_act", config.get("hidden_act"), "silu"),
        ("mlp_bias", config.get("mlp_bias"), False),
        ("swiglu_alpha", config.get("swiglu_alpha"), 1.702),
    )
    attention_bias = family in ("Llama", "Qwen3", "Qwen3Moe", "GptOss") and config.get("attention_bias", False)
    hidden_size, heads = config["hidden_size"], config["num_attention_heads"]
    rotation = Rope.from_settings({"rope_theta": config.get("rope_theta")} | rope, config["max_position_embeddings"])
    positions = max(config["max_position_embeddings"], rotation.reach)
    window = config.get("sliding_window") or positions
    sliding_layers = _sliding_layers(family, config) if window < positions else ()
    return DecoderSpec(
        vocab_size=config["vocab_size"],
        layers=config["num_hidden_layers"],
        hidden_size=hidden_size,
        mlp_size=config["intermediate_size"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=config.get("head_dim") or hidden_size // heads,
        max_seq_len=min(max_seq_len or positions, positions),
        family=family,
        rope=rotation,
        norm_eps=config.get("rms_norm_eps", DecoderSpec.norm_eps),
        qkv_bias=attention_bias or family == "Qwen2",
        output_bias=attention_bias,
        qk_norm=family.startswith("Qwen3"),
        sinks=family == "GptOss",
        tied_embeddings=config.get("tie_word_embeddings", False),
        window=window if sliding_layers else 0,
        sliding_layers=sliding_layers,
        experts=_experts(family, config),
    )


def _sliding_layers(family: str, config: Json) -> tuple[int, ...]:
    layers = range(config["num_hidden_layers"])
    if family == "Llama" or (family.startswith("Qwen") and not config.get("use_sliding_window")):
        return ()
    if kinds := config.get("layer_types"):
        _refuse_unless(*(("layer type", kind, "full_attention") for kind in kinds if kind != "sliding_attention"))
        return tuple(layer for layer in layers if kinds[layer] == "sliding_attention")
    if family in ("Qwen2", "Qwen3"):
        return tuple(layers[config["max_window_layers"] :])
    return tuple(layers[::2] if family == "GptOss" else layers)


def _experts(family: str, config: Json) -> Experts | None:
    if family not in ("Mixtral", "Qwen3Moe", "GptOss"):
        return None
    layers, count = range(config["num_hidden_layers"]), config.get("num_experts") or config["num_local_experts"]
    experts = Experts(count, config["num_experts_per_tok"], config["intermediate_size"], tuple(layers))
    if family == "Qwen3Moe":
        step, dense = config.get("decoder_sparse_step", 1), config.get("mlp_only_layers") or []
        sparse = tuple(layer for layer in layers[step - 1 :: step] if layer not in dense)
        renormalized = config.get("norm_topk_prob", False)
        return replace(experts, size=config["moe_intermediate_size"], layers=sparse, renormalized=renormalized)
    return replace(experts, limit=config.get("swiglu_limit", 7.0)) if family == "GptOss" else experts


def _with_quantization(spec: DecoderSpec, settings: Json) -> DecoderSpec:
    if not settings:
        return spec
    method, block = settings.get("quant_method", "unnamed"), settings.get("weight_block_size")
    stored_as: Quantization | None = None
    if method == "compressed-tensors":
        schemes = [group.get("weights") or {} for group in settings.get("config_groups", {}).values()]
        if schemes and all((each.get("type"), each.get("num_bits")) == ("float", 8) for each in schemes):
            stored_as, block = "fp8", schemes[0].get("block_structure")
    elif method in ("fp8", "fbgemm_fp8") or settings.get("quant_algo") == "FP8":
        stored_as = "fp8"
    elif method == "mxfp4" and spec.family == "GptOss":
        stored_as = "mxfp4"
    if not stored_as or spec.encoder:
        problem = f"the model's quantization_config is {method!r}, which is not implemented"
        raise ConfigError(f"{problem}; Baton reads text models in FP8, and gpt-oss in MXFP4")
    return replace(spec, stored_as=stored_as, scale_block=(block[0], block[1]) if block else spec.scale_block)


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
        family="Whisper",
        encoder=stack("encoder", source_len),
        source_len=source_len,
    )


def _read_smolvlm(config: Json, max_seq_len: int | None) -> DecoderSpec:
    text, vision = {"num_attention_heads": 32} | config["text_config"], vision_settings(config)
    _refuse_unless(
        ("text model", text.get("model_type"), "llama"),
        ("vision hidden_act", vision["hidden_act"], "gelu_pytorch_tanh"),
    )
    sizes = vision["num_hidden_layers"], vision["hidden_size"], vision["intermediate_size"]
    patches = (vision["image_size"] // vision["patch_size"]) ** 2
    encoder = _classic_stack(*sizes, vision["num_attention_heads"], patches, vision["layer_norm_eps"])
    spec = _read_text("Llama", text, max_seq_len)
    return replace(spec, tied_embeddings=config.get("tie_word_embeddings", False), encoder=encoder)


def _classic_stack(layers: int, hidden_size: int, mlp_size: int, heads: int, rows: int, norm_eps: float) -> DecoderSpec:
    head_dim = hidden_size // heads
    return DecoderSpec(0, layers, hidden_size, mlp_size, heads, heads, head_dim, rows, norm_eps=norm_eps, causal=False)


READERS: dict[str, Callable[[Json, int | None], DecoderSpec]] = {
    **{f"{family}ForCausalLM": partial(_read_text, family) for family in DEFAULTS},
    "WhisperForConditionalGeneration": _read_whisper,
    "Idefics3ForConditionalGeneration": _read_smolvlm,
}


def _refuse_unless(*features: tuple[str, Any, Any]) -> None:
    """Each is a name, the model's value if it has one, and the only value that is implemented."""
    for feature, value, implemented in features:
        if value not in (None, implemented):
            raise ConfigError(f"the model's {feature} is {value!r}, which is not implemented")
