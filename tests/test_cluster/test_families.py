"""A tiny random model of each family, and each way of storing and sharing one, beside transformers in float32."""

import json
import os
import signal

import numpy as np
import psutil
import pytest
import torch

from tests import models
from tests.cluster import Cluster, ProcessCluster, at_once, prompt_of, wait_until
from tests.media import logits_in, poison

ROPE = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 256}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
GPT_OSS = EXPERTS | {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "sliding_window": 20}
FAMILIES = {
    "Llama 3": (
        "Llama",
        {"rope_parameters": ROPE | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    "Qwen3 with YaRN": ("Qwen3", {"rope_parameters": ROPE | {"rope_type": "yarn"}}),
    "Mistral": ("Mistral", {"sliding_window": 24}),
    "Qwen2 with some windows": (
        "Qwen2",
        {"use_sliding_window": True, "sliding_window": 33, "max_window_layers": 1, "num_hidden_layers": 3},
    ),
    "Mixtral": ("Mixtral", EXPERTS),
    "Qwen3-MoE": ("Qwen3Moe", QWEN_EXPERTS | {"norm_topk_prob": True}),
    "Qwen3-MoE with a dense layer": ("Qwen3Moe", QWEN_EXPERTS | {"mlp_only_layers": [0], "tie_word_embeddings": True}),
    "gpt-oss": ("GptOss", GPT_OSS | {"swiglu_limit": 1.5}),
}
PROMPTS = [prompt_of(length, length) for length in (5, 64, 97, 130)]


def build(folder, name):
    family, settings = FAMILIES[name]
    return models.build(folder, family, **settings)


def as_transformers_has(model, tensors):
    return type(model).from_pretrained(None, config=model.config, state_dict=tensors, dtype=torch.float32)


def check(cluster, oracle, prompt, count=40):
    """Returns how many tokens were cached."""
    reply = cluster.complete(prompt, max_tokens=count, ignore_eos=True, return_generation_logits=True)
    (choice,) = reply["choices"]
    forced = oracle(torch.tensor([prompt + choice["token_ids"][:-1]])).logits[0, len(prompt) - 1 :].detach()
    np.testing.assert_allclose(logits_in(choice), forced, atol=3e-4)
    assert choice["token_ids"] == forced.argmax(1).tolist()
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def check_cold_cached_and_preempted(folder, oracle, context=1, generation=1, **settings):
    """The generation pool is so small that four sequences cannot all grow in it."""
    config = json.loads((folder / "config.json").read_text())
    pool = {"max_tokens": 160 if config["model_type"] == "mistral" else 240}
    with Cluster(
        folder,
        gather_generation_logits=True,
        context={"tensor_parallel_size": context, "kv_cache_config": {"max_tokens": 2048}},
        generation={"tensor_parallel_size": generation, "kv_cache_config": pool},
        **settings,
    ) as cluster:
        poison(cluster)
        assert [check(cluster, oracle, prompt) for prompt in PROMPTS] == [0] * 4
        assert [check(cluster, oracle, prompt, 8) for prompt in PROMPTS] == [0, 48, 96, 128]
        assert check(cluster, oracle, PROMPTS[3][:70] + PROMPTS[0], 8) == 64
        assert cluster.metric("baton_prefill_tokens_total", role="generation") == 0
        cluster.gather_before_decoding(8)
        at_once(lambda seed: check(cluster, oracle, prompt_of(10, seed), 70), range(8))
        assert cluster.metric("baton_preemptions_total")
        beams = cluster.tokens(PROMPTS[0], max_tokens=40, use_beam_search=True, best_of=2)
        assert [beams] == oracle.generate(torch.tensor(PROMPTS[:1]), num_beams=2, max_new_tokens=40, eos_token_id=-1)[
            :, 5:
        ].tolist()


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_equals_transformers(tmp_path, name):
    check_cold_cached_and_preempted(tmp_path, build(tmp_path, name))


def test_experts_that_are_stored_in_one_tensor_load_too(tmp_path):
    oracle = build(tmp_path, "Mixtral")
    oracle.save_pretrained(tmp_path, save_original_format=False)
    with Cluster(tmp_path, gather_generation_logits=True) as cluster:
        check(cluster, oracle, PROMPTS[1])


@pytest.mark.parametrize("style", ["context_first", "generation_first"])
def test_a_window_is_all_that_is_moved_and_the_host_tier_restores_it(tmp_path, style):
    oracle, cache = build(tmp_path, "gpt-oss"), {"max_tokens": 512, "host_cache_size": "8MiB"}
    with Cluster(
        tmp_path, gather_generation_logits=True, schedule_style=style, both={"kv_cache_config": cache}
    ) as cluster:
        poison(cluster)
        check(cluster, oracle, first := prompt_of(405, 0), 4)
        block_bytes = cluster.hosted["context-0"].engine.runner.ops.block_bytes
        assert cluster.metric("baton_kv_transfer_bytes_total") == (26 + 3) * block_bytes
        for seed in (1, 2, 3):
            check(cluster, oracle, prompt_of(405, seed), 4)
        cluster.audit()
        assert check(cluster, oracle, first, 4) == 400 == cluster.metric("baton_cached_tokens_total", source="host")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "context", "generation", "backend"),
    [
        ("Llama 3", 2, 1, "DEFAULT"),
        ("Mixtral", 1, 2, "TCP"),
        ("gpt-oss", 4, 2, "DEFAULT"),
        ("Qwen3-MoE with a dense layer", 3, 4, "TCP"),
    ],
)
def test_kv_is_sliced_anew_between_any_parallel_sizes(tmp_path, name, context, generation, backend):
    """The models have two KV heads."""
    transport = {"cache_transceiver_config": {"backend": backend}}
    check_cold_cached_and_preempted(tmp_path, build(tmp_path, name), context, generation, both=transport)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "block", "ranks"),
    [("Llama 3", None, 1), ("Qwen3-MoE", [16, 32], 2), ("Mixtral", None, 1), ("gpt-oss", None, 2)],
)
def test_fp8_and_mxfp4_checkpoints_compute_what_their_numbers_stand_for(tmp_path, name, block, ranks):
    oracle = build(tmp_path, name)
    meant = models.store_as_mxfp4(tmp_path) if name == "gpt-oss" else models.store_as_fp8(tmp_path, block)
    with Cluster(tmp_path, gather_generation_logits=True, generation={"tensor_parallel_size": ranks}) as cluster:
        check(cluster, as_transformers_has(oracle, meant), PROMPTS[2])


@pytest.mark.slow
def test_a_dead_rank_takes_its_group_down_and_the_answer_goes_on_unchanged(tmp_path):
    build(tmp_path, "gpt-oss")
    body = {"prompt": PROMPTS[1], "max_tokens": 150, "ignore_eos": True, "seed": 1, "logprobs": 0}
    with ProcessCluster(tmp_path, both={"tensor_parallel_size": 3}) as cluster:
        expected = cluster.ok("/v1/completions", body)["choices"]
        ranks = psutil.Process(cluster.hosted["generation-0"].pid).children()
        before = cluster.metric("baton_generation_tokens_total")
        with cluster.supervised() as deaths:
            pending = cluster.start("/v1/completions", body)
            wait_until(lambda: cluster.metric("baton_generation_tokens_total") > before + 5)
            os.kill(ranks[0].pid, signal.SIGKILL)
            assert pending.result()[1]["choices"] == expected
        assert deaths == ["generation-0"] and cluster.metric("baton_resumes_total") == 1
        ranks += psutil.Process(cluster.hosted["context-0"].pid).children()
    assert len(ranks) == 4
    wait_until(lambda: not any(each.is_running() and each.status() != "zombie" for each in ranks))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"quantization": "int8"}, {"quantization": "fp8", "both": {"kv_cache_config": {"dtype": "fp8"}}}]
)
def test_smaller_numbers_are_used_when_asked_for_and_stay_close(tmp_path, settings):
    oracle = build(tmp_path, "Llama 3")
    with Cluster(tmp_path, gather_generation_logits=True, **settings) as cluster:
        (choice,) = cluster.complete(PROMPTS[1], max_tokens=9, ignore_eos=True, return_generation_logits=True)[
            "choices"
        ]
    forced = oracle(torch.tensor([PROMPTS[1] + choice["token_ids"][:-1]])).logits[0, -9:].detach().numpy()
    assert 0.001 < (logits_in(choice) - forced).std() / forced.std() < 0.3
