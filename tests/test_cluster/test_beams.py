"""Beam search and generation logits, through the whole cluster, on a tiny model that transformers also runs."""

import json
import re

import numpy as np
import pytest
import torch
import transformers

from tests.cluster import Cluster, ProcessCluster, at_once, prompt_of, wait_until
from tests.media import logits_in, poison

STOP_TOKENS = list(range(2, 259, 13))


@pytest.fixture(scope="module")
def oracle(tiny):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny)


@pytest.fixture(scope="module")
def _gathering(tiny):
    with Cluster(tiny, gather_generation_logits=True, both={"kv_cache_config": {"max_tokens": 4096}}) as cluster:
        poison(cluster)
        yield cluster


@pytest.fixture
def gathering(_gathering):
    yield _gathering
    _gathering.audit()


def search(api, prompt, width, **fields):
    return api.complete(prompt, **{"use_beam_search": True, "best_of": width, "max_tokens": 24} | fields)["choices"]


def tokens_of(choices):
    return [choice["token_ids"] for choice in choices]


@pytest.mark.parametrize("width", [2, 4, 5])
@pytest.mark.parametrize(
    ("length_penalty", "early_stopping"), [(1, False), (2, True), (0, False), (-1, "never"), (1.5, "never")]
)
def test_the_n_best_equal_transformers(gathering, oracle, width, length_penalty, early_stopping):
    settings = {"length_penalty": length_penalty, "early_stopping": early_stopping}
    for length in (15, 32):
        prompt = prompt_of(length, width)
        expected = oracle.generate(
            torch.tensor([prompt]),
            **settings | {"num_beams": width, "num_return_sequences": width, "max_new_tokens": 24},
            eos_token_id=STOP_TOKENS,
            pad_token_id=-1,
        )[:, length:].tolist()
        choices = search(gathering, prompt, width, n=width, stop_token_ids=STOP_TOKENS, **settings)
        assert tokens_of(choices) == [[token for token in tokens if token >= 0] for tokens in expected]
        for choice in choices:
            assert choice["finish_reason"] == ("stop" if choice["token_ids"][-1] in STOP_TOKENS else "length")


def test_one_beam_is_greedy_whatever_the_temperature(gathering):
    prompt = prompt_of(20, 1)
    assert tokens_of(search(gathering, prompt, 1, temperature=2)) == tokens_of(
        gathering.complete(prompt, max_tokens=24)["choices"]
    )


@pytest.mark.parametrize("fields", [{}, {"temperature": 1, "seed": 3}, {"use_beam_search": True, "best_of": 5}])
def test_each_choice_gets_the_logits_and_logprobs_of_its_own_path_and_no_token_changes(gathering, oracle, fields):
    prompt, fields = [7, 8, 9] * 7, {"n": 3, "max_tokens": 20, "stop_token_ids": STOP_TOKENS} | fields
    choices = gathering.complete(prompt, return_generation_logits=True, logprobs=2, echo=True, **fields)["choices"]
    assert tokens_of(choices) == tokens_of(gathering.complete(prompt, **fields)["choices"])
    for choice in choices:
        tokens = prompt + choice["token_ids"]
        forced = oracle(torch.tensor([tokens])).logits[0, :-1].detach()
        np.testing.assert_allclose(logits_in(choice), forced[len(prompt) - 1 :], atol=1e-4)
        own = forced.log_softmax(1)[range(len(forced)), tokens[1:]]
        np.testing.assert_allclose(choice["logprobs"]["token_logprobs"][1:], own, atol=1e-4)


@pytest.mark.parametrize("fields", [{}, {"use_beam_search": True, "best_of": 3}])
def test_a_stream_has_the_same_text_and_logits(gathering, fields):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9, "temperature": 0} | fields
    body["return_generation_logits"] = True
    (whole,) = gathering.ok("/v1/chat/completions", body)["choices"]
    chunks = [choice for event in gathering.events("/v1/chat/completions", body) for choice in event["choices"]]
    assert "".join(chunk["delta"].get("content", "") for chunk in chunks) == whole["message"]["content"]
    assert np.array_equal(np.concatenate(list(map(logits_in, chunks))), logits_in(whole))
    assert whole["logprobs"] is None


def test_each_beam_keeps_to_the_grammar_and_a_small_one_gives_fewer_answers(gathering):
    pattern = "(a[0-9]{3}|b[x-z]{2}c){2,4}!"
    form = {"type": "regex", "regex": pattern}
    choices = search(gathering, [5, 6], 5, n=5, response_format=form)
    assert len({choice["text"] for choice in choices}) == 5
    assert all(re.fullmatch(pattern, choice["text"]) for choice in choices)
    few = search(gathering, [5, 6], 4, n=4, response_format={"type": "regex", "regex": "yes|no"})
    assert sorted(choice["text"] for choice in few) == ["no", "yes"]


MIXED = [(prompt_of(20 + 7 * index, index), width) for index, width in enumerate([5, 1, 2, 4, 1, 3, 5, 1])]
DIGITS = {"type": "regex", "regex": "([0-9]{2}[a-f])+"}


def answer(api, request):
    prompt, width = request
    form = DIGITS if width == 3 else None
    return tokens_of(search(api, prompt, width, n=width, max_tokens=60, min_tokens=60, response_format=form))


@pytest.mark.parametrize(
    ("settings", "preempts"),
    [
        ({}, True),
        ({"schedule_style": "generation_first"}, True),
        ({"both": {"max_num_tokens": 7}, "conditional_disagg_config": {"max_local_prefill_length": 40}}, True),
        ({"both": {"scheduler_config": {"capacity_scheduler_policy": "GUARANTEED_NO_EVICT"}}}, False),
    ],
)
def test_mixed_widths_in_a_small_pool_equal_each_alone(gathering, tiny, settings, preempts):
    with Cluster(tiny, generation={"kv_cache_config": {"max_tokens": 448}}, **settings) as cluster:
        poison(cluster)
        cluster.gather_before_decoding(len(MIXED))
        assert at_once(lambda each: answer(cluster, each), MIXED) == [answer(gathering, each) for each in MIXED]
        assert bool(cluster.metric("baton_preemptions_total")) == preempts


def test_a_search_and_its_logits_survive_a_workers_death(gathering, tiny):
    body = {"prompt": prompt_of(21, 0), "use_beam_search": True, "n": 3, "max_tokens": 900, "min_tokens": 900}
    body |= {"return_generation_logits": True, "return_token_ids": True}
    with ProcessCluster(tiny, gather_generation_logits=True, generation={"num_instances": 2}) as cluster:
        pending = cluster.start("/v1/completions", body)
        wait_until(lambda: cluster.metric("baton_inter_token_latency_seconds_count") > 30)
        cluster.remove(next(name for name, link in cluster.fleet.links.items() if link.legs))
        assert pending.result()[1]["choices"] == gathering.ok("/v1/completions", body)["choices"]
        assert cluster.metric("baton_resumes_total") == 1


def test_beams_share_the_prompts_blocks_and_the_generation_worker_computes_none_of_it(gathering, monkeypatch):
    engine, held = gathering.hosted["generation-0"].engine, []
    forward, before = engine.runner.forward, gathering.metric("baton_prefill_tokens_total", role="generation")
    monkeypatch.setattr(
        engine.runner, "forward", lambda chunks: held.append(engine._scheduler.pool.active) or forward(chunks)
    )
    gathering.audit()
    search(gathering, prompt_of(16 * 20 + 3), 5, max_tokens=10, min_tokens=10)
    assert set(held) == {20 + 5}
    assert gathering.metric("baton_prefill_tokens_total", role="generation") == before


def test_an_exception_in_a_mixed_batch_leaves_nothing_behind_and_the_next_batch_is_right(gathering, monkeypatch):
    alone, runner = [answer(gathering, each) for each in MIXED], gathering.hosted["generation-0"].engine.runner
    forward = runner._model

    def sabotaged(chunks):
        logits = forward(chunks)
        if any(list(chunk.job.record.prompt) == MIXED[0][0] and chunk.job.known > 40 for chunk in chunks):
            raise RuntimeError("injected")
        return logits

    def attempt(request):
        try:
            return answer(gathering, request)
        except AssertionError as refusal:
            return "RuntimeError" in str(refusal)

    with monkeypatch.context() as patch:
        patch.setattr(runner, "_model", sabotaged)
        gathering.gather_before_decoding(len(MIXED))
        assert at_once(attempt, MIXED) == [True, *alone[1:]]
    gathering.audit()
    assert at_once(attempt, MIXED) == alone


def test_a_search_that_would_outgrow_the_pool_ends_there(gathering):
    (choice,) = search(gathering, [5] * 16, 32, max_tokens=500, ignore_eos=True)
    assert (choice["finish_reason"], len(choice["token_ids"])) == ("length", 255 // 32 * 16 + 1)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"use_beam_search": True, "best_of": 33}, "from n to 32"),
        ({"use_beam_search": True, "best_of": 2, "n": 3}, "from n to 32"),
        ({"best_of": 4}, "use_beam_search"),
        ({"use_beam_search": True, "early_stopping": "soon"}, "early_stopping"),
        ({"return_generation_logits": True, "n": 128, "max_tokens": 2040}, "at most 2,024 max_tokens"),
    ],
)
def test_what_cannot_be_done_is_refused_before_a_stream_starts(gathering, fields, named):
    status, reply = gathering.call("/v1/completions", {"prompt": [5], "stream": True} | fields)
    assert status == 400 and named in json.dumps(reply)


def test_logits_need_the_servers_consent(cluster):
    status, reply = cluster.call("/v1/completions", {"prompt": [5], "return_generation_logits": True})
    assert status == 400 and "gather_generation_logits" in reply["error"]["message"]
