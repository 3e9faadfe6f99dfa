import pytest
import transformers

from baton.errors import ConfigError
from worker_engine.models.spec import DecoderSpec


def config_of(family, **changes):
    return getattr(transformers, f"{family}Config")().to_dict() | {"architectures": [f"{family}ForCausalLM"]} | changes


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (config_of("Gemma"), "GemmaForCausalLM"),
        (config_of("Llama", rope_scaling={"rope_type": "longrope"}), "longrope"),
        (config_of("Llama", rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4}), "dynamic"),
        (config_of("Llama", hidden_act="gelu"), "hidden_act"),
        (config_of("Llama", mlp_bias=True), "mlp_bias"),
        (config_of("Qwen2", quantization_config={"quant_method": "awq"}), "awq"),
        (config_of("Mistral"), "sliding_window"),
        (config_of("Qwen2", use_sliding_window=True, sliding_window=64), "sliding_window"),
        ({"architectures": ["LlamaForCausalLM"]}, "hidden_size"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(config, named):
    with pytest.raises(ConfigError, match=named):
        DecoderSpec.from_config(config)


def test_a_window_that_cannot_be_reached_is_accepted():
    assert DecoderSpec.from_config(config_of("Mistral"), max_seq_len=4096).max_seq_len == 4096
    assert DecoderSpec.from_config(config_of("Qwen2", sliding_window=64)).max_seq_len > 64
