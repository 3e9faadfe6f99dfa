"""What each family's config means, and that the largest published shapes load as transformers has them."""

import math

import pytest
import torch
import transformers

from baton.errors import ConfigError
from tests.test_worker_engine.forward import sizes_of
from worker_engine.models.decoder import Decoder
from worker_engine.models.families import read_spec
from worker_engine.models.reader import Reader
from worker_engine.ops.reference import ReferenceOps
from worker_engine.parallel.shard import Shard, check_parallel_size, pieces

NAMES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
LLAMA_3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3_ROPE |= {"original_max_position_embeddings": 8192, "rope_theta": 5e5}
QWEN_3_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
PUBLISHED = {
    "Llama-3.1-70B": (
        "Llama",
        (128256, 8192, 28672, 80, 64, 8),
        {"rope_parameters": LLAMA_3_ROPE, "max_position_embeddings": 131072},
        70.55,
    ),
    "Qwen3-32B": ("Qwen3", (151936, 5120, 25600, 64, 64, 8), {"head_dim": 128}, 32.76),
    "Qwen3-30B-A3B": ("Qwen3Moe", (151936, 2048, 6144, 48, 32, 4), {"head_dim": 128} | QWEN_3_EXPERTS, 30.53),
    "gpt-oss-20b": ("GptOss", (201088, 2880, 2880, 24, 64, 8), {"num_local_experts": 32}, 20.91),
}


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
        (config_of("Qwen2", quantization_config={"quant_method": "compressed-tensors"}), "compressed-tensors"),
        (config_of("GptOss", layer_types=["linear_attention"] * 36), "linear_attention"),
        ({"architectures": ["LlamaForCausalLM"]}, "hidden_size"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(config, named):
    with pytest.raises(ConfigError, match=named):
        read_spec(config)


def test_only_a_window_that_is_switched_on_and_can_be_outgrown_slides():
    assert read_spec(config_of("Mistral")).windows == (4096,)
    assert read_spec(config_of("GptOss")).windows == (0, 128)
    assert read_spec(config_of("Mistral", max_position_embeddings=4096)).windows == (0,)
    assert read_spec(config_of("Qwen2", sliding_window=64)).windows == (0,)


class Recorder(dict):
    """Weights without memory, which note what was read of them."""

    def __init__(self, names):
        self.names = names

    def __contains__(self, name):
        return name in self.names

    def __call__(self, name, *shape):
        self[name] = shape
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_shapes_build_with_the_parameters_that_transformers_has(name):
    family, sizes, settings, billions = PUBLISHED[name]
    config = getattr(transformers, f"{family}Config")(**dict(zip(NAMES, sizes, strict=True)) | settings)
    with torch.device("meta"):
        expected = {
            name: tuple(each.shape)
            for name, each in transformers.AutoModelForCausalLM.from_config(config).named_parameters()
        }
    spec, weights = read_spec(config.to_dict(), max_seq_len=16), Recorder(expected)
    ops = ReferenceOps(spec, sizes_of(torch.bfloat16), torch.device("meta"))
    Decoder(spec, Reader(weights), ops)
    assert dict(weights) == expected
    assert (
        round(sum(map(math.prod, weights.values())) / 1e9, 2) == billions == pytest.approx(spec.parameters / 1e9, 1e-3)
    )


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (15, 5), (8, 8), (8, 1), (16, 4)])
def test_any_parallel_size_shares_out_every_head_once_and_any_two_can_pass_kv(heads, kv_heads):
    spec = read_spec(config_of("Llama", num_attention_heads=heads, num_key_value_heads=kv_heads))
    for ranks in range(1, heads + 1):
        shards = [Shard(rank, ranks) for rank in range(ranks)]
        assert [head for shard in shards for head in shard.heads(spec)] == list(range(heads))
        for shard in shards:
            assert {head * kv_heads // heads for head in shard.heads(spec)} == set(shard.kv_heads(kv_heads))
        for source_ranks in range(1, heads + 1):
            found = pieces(kv_heads, source_ranks, ranks)
            assert all(set(piece.heads) <= set(piece.source.kv_heads(kv_heads)) for piece in found)
            wanted = [(shard, head) for shard in shards for head in shard.kv_heads(kv_heads)]
            assert [(piece.target, head) for piece in found for head in piece.heads] == wanted
    with pytest.raises(ConfigError, match=f"only {heads} attention heads"):
        check_parallel_size(spec, heads + 1)
