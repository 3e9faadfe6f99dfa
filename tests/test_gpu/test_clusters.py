"""Whole models and whole clusters on the device, beside transformers on the same random weights."""

import json
import time

import numpy as np
import pytest
import torch

from tests import models
from tests.cluster import Cluster, ProcessCluster, at_once, on_call, prompt_of, tokens_of, wait_until
from tests.gpu import DEVICE, ON_GPU
from tests.media import logits_in, noise, poison, transcribe
from tests.test_cluster.test_families import FAMILIES, PROMPTS, check
from tests.test_cluster.test_speech import SHORT, forced_logits

pytestmark = pytest.mark.gpu

MAPPED = "cuda_ipc" if ON_GPU else "shared_memory"


def settings(backend="DEFAULT", **cache):
    """Small pools and few graphs, so that several workers start quickly on one GPU."""
    both = {"max_batch_size": 8, "max_num_tokens": 256, "kv_cache_config": {"max_tokens": 512} | cache}
    both |= {"cache_transceiver_config": {"backend": backend}}
    return {"device": DEVICE.type, "gather_generation_logits": True, "both": both}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    return folder, models.build(folder, "Qwen3", head_dim=64)


@pytest.fixture(scope="module", params=["DEFAULT", "TCP"])
def served(request, model):
    with ProcessCluster(model[0], **settings(request.param, host_cache_size="32MiB")) as cluster:
        yield cluster, model[1], MAPPED if request.param == "DEFAULT" else "tcp"


@pytest.mark.parametrize("name", FAMILIES)
def test_in_bfloat16_a_model_strays_from_float32_little_further_than_transformers_does(tmp_path, name):
    family, own = FAMILIES[name]
    own = {key: value for key, value in own.items() if key != "swiglu_limit"}  # Older transformers ignore it.
    oracle, prompt = models.build(tmp_path, family, **own), PROMPTS[2]
    with Cluster(tmp_path, dtype="bfloat16", context={"num_instances": 0}, **settings()) as cluster:
        poison(cluster)
        (choice,) = cluster.complete(prompt, max_tokens=40, ignore_eos=True, return_generation_logits=True)["choices"]
    forced = torch.tensor([prompt + choice["token_ids"][:-1]])
    halved = type(oracle).from_pretrained(tmp_path, dtype=torch.bfloat16)
    for parameter in oracle.parameters():
        parameter.data = parameter.data.bfloat16().float()
    exact, rounded = (each(forced).logits[0, -40:].detach().float() for each in (oracle, halved))
    # The median, since a rounding that chooses another expert moves a few rows far.
    assert np.median(abs(logits_in(choice) - exact.numpy())) < 2 * (rounded - exact).abs().median()


def test_blocks_arrive_by_the_expected_transport_and_nothing_is_computed_twice(served):
    cluster, oracle, transport = served
    before = cluster.metric("baton_kv_transfer_bytes_total", transport=transport)
    recomputed = cluster.metric("baton_prefill_tokens_total", role="generation")
    assert [check(cluster, oracle, prompt, 12) for prompt in PROMPTS * 2] == [0] * 5 + [48, 96, 128]
    assert cluster.metric("baton_kv_transfer_bytes_total", transport=transport) > before
    assert cluster.metric("baton_prefill_tokens_total", role="generation") == recomputed


def test_a_mixed_batch_that_outgrows_the_pool_equals_transformers(served):
    cluster, oracle, _ = served
    at_once(lambda seed: check(cluster, oracle, prompt_of(10 + 30 * seed, seed), 70), range(8))


def test_the_host_tier_restores_what_the_device_evicted(served):
    cluster, oracle, _ = served
    before = cluster.metric("baton_cached_tokens_total", source="host")
    for seed in range(100, 104):
        check(cluster, oracle, prompt_of(405, seed), 4)
    cluster.wait_until_idle()
    assert check(cluster, oracle, prompt_of(405, 100), 4) == 400
    assert cluster.metric("baton_cached_tokens_total", source="host") == before + 400


def test_sampling_repeats_by_its_seed_and_keeps_to_a_grammar(served):
    schema = {
        "type": "object",
        "properties": {"n": {"enum": [1, 2, 3]}},
        "required": ["n"],
        "additionalProperties": False,
    }
    fields = {"temperature": 1.5, "top_p": 0.9, "top_k": 50, "seed": 3, "max_tokens": 30, "repetition_penalty": 1.1}
    assert served[0].tokens("Hi", **fields) == served[0].tokens("Hi", **fields)
    reply = served[0].complete("Hi", response_format={"type": "json_schema", "schema": schema}, **fields)
    assert json.loads(reply["choices"][0]["text"])["n"] in (1, 2, 3)


def test_beams_equal_transformers(served):
    cluster, oracle, _ = served
    theirs = oracle.generate(torch.tensor(PROMPTS[:1]), num_beams=3, max_new_tokens=40, eos_token_id=-1)
    assert cluster.tokens(PROMPTS[0], max_tokens=40, use_beam_search=True, best_of=3) == theirs[0, 5:].tolist()


def test_drafts_save_steps_and_keep_the_logits(model):
    (folder, oracle), steps, prompt = model, [], [70, 71, 70, 70]
    with Cluster(folder, context={"num_instances": 0}, **settings()) as cluster:
        on_call(cluster.hosted["generation-0"].engine.runner, "forward", steps.append)
        fields = {"max_tokens": 60, "logit_bias": {70: 50}, "return_generation_logits": True}
        (choice,) = cluster.complete(prompt, **fields)["choices"]
    forced = oracle(torch.tensor([prompt + choice["token_ids"][:-1]])).logits[0, -60:].detach()
    np.testing.assert_allclose(logits_in(choice), forced, atol=3e-4)
    assert len(steps) < 30


def test_whisper_has_the_logits_of_transformers(tmp_path):
    models.build_whisper(tmp_path)
    fields = SHORT | {"use_beam_search": True, "best_of": 3, "return_generation_logits": True}
    with ProcessCluster(tmp_path, **settings()) as cluster:
        reply = transcribe(cluster, samples := noise(1.5), **fields)
    text = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    np.testing.assert_allclose(logits_in(reply), forced_logits(tmp_path, samples, text, reply["token_ids"]), atol=1e-3)


def slowed(worker):
    on_call(worker.engine.runner, "forward", lambda _: time.sleep(0.01))


def test_a_stream_survives_the_death_of_a_lender_whose_pool_is_mapped_and_then_of_its_borrower(model):
    (folder, oracle), prompt = model, PROMPTS[1]
    body = {"prompt": prompt, "max_tokens": 400, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    with ProcessCluster(
        folder, slowed, generation={"speculative_config": {"max_draft_len": 0}}, **settings()
    ) as cluster:
        stream, events = cluster.events("/v1/completions", body), []
        for victim, after in (("context-0", 5), ("generation-0", 40)):
            while len(tokens_of(events)) < after:
                events.append(next(stream))
            assert cluster.metric("baton_kv_transfer_bytes_total", transport=MAPPED)
            cluster.remove(victim)
            cluster.add(victim)
        tokens = tokens_of([*events, *stream])
        assert cluster.metric("baton_resumes_total") == 1
        wait_until(cluster.healthy)
        cluster.wait_until_ready()
        check(cluster, oracle, PROMPTS[3], 8)
    logits = oracle(torch.tensor([prompt + tokens[:-1]])).logits[0, -400:].detach()
    assert (logits.amax(1) - logits[range(400), tokens]).max() < 1e-3  # Each is the best, to rounding.
