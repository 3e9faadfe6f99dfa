"""Nothing cached is computed again, and each request can say why it reused no more."""

import contextlib
import json
import subprocess
import sys
import threading
import time

import pytest
from tokenizers import Tokenizer

from baton.checkpoint import Checkpoint
from baton.config.schema import Config
from tests import models
from tests.cluster import Cluster, at_once, held, prompt_of, sent, wait_until
from tests.test_baton_cli.launch import baton
from tests.test_orchestrator.test_tools import TOOLS
from worker_engine import tier

HOST_TIER = {"host_cache_size": "16MiB"}


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def reuse(cluster, reply):
    return cluster.ok(f"/requests/{reply['id']}")["materialization"]


def sources(cluster, reply):
    return {source: tokens for source, tokens in reuse(cluster, reply)["sources"].items() if tokens}


def worker_of(cluster, reply, role):
    return cluster.ok(f"/requests/{reply['id']}")["workers"].get(role)


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@contextlib.contextmanager
def busy_cpu():

    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as burner:
        try:
            yield
        finally:
            burner.kill()


@pytest.mark.parametrize("host_tier", [{}, HOST_TIER], ids=["no host tier", "host tier"])
@pytest.mark.parametrize("policy", ["MAX_UTILIZATION", "GUARANTEED_NO_EVICT"])
def test_the_next_turn_reuses_the_last_even_when_it_may_fill_the_pool(tiny, policy, host_tier):
    pool_tokens = 1024
    settings = {
        "kv_cache_config": {"max_tokens": pool_tokens} | host_tier,
        "scheduler_config": {"capacity_scheduler_policy": policy},
    }
    with Cluster(tiny, both=settings) as cluster, busy_cpu():
        for attempt in range(100):
            for resident in range(2):
                cluster.tokens(prompt_of(340, resident), max_tokens=2)
            history = prompt_of(300 + attempt, 10 + attempt)
            history += cluster.tokens(history, max_tokens=20)
            prompt = history + prompt_of(9, attempt)
            reply = cluster.complete(prompt, max_tokens=pool_tokens - len(prompt), logit_bias={2: 100}, min_tokens=2)
            assert len(history) - 16 <= cached(reply) <= len(history)


def test_the_previous_answer_comes_from_the_generation_worker(cluster):
    history = prompt_of(40)
    history += cluster.tokens(history, max_tokens=60)
    computed, counted = (
        cluster.metric("baton_prefill_tokens_total"),
        cluster.metric("baton_cached_tokens_total", source="peer"),
    )
    reply = cluster.complete([*history, 7], ignore_eos=True)
    assert sources(cluster, reply) == {"device": 32, "peer": 64}
    assert cluster.metric("baton_prefill_tokens_total") - computed == 101 - 96
    assert cluster.metric("baton_cached_tokens_total", source="peer") - counted == 64
    assert reply["choices"][0]["token_ids"] == cluster.tokens([*history, 7], cache_salt="cold")


@pytest.mark.parametrize("backend", ["DEFAULT", "TCP"])
def test_the_host_tier_restores_what_the_device_evicted_and_lends_it_too(tiny, backend):
    small = {"kv_cache_config": {"max_tokens": 128} | HOST_TIER, "cache_transceiver_config": {"backend": backend}}
    with (
        Cluster(tiny, both=small, context={"kv_cache_config": {"host_cache_size": 0}}) as peers,
        Cluster(tiny, both=small) as own,
    ):
        for cluster, source in ((own, "host"), (peers, "peer")):
            first = cluster.complete(prompt_of(100, 0), cache_salt="a")
            for salt in ("b", ""):  # Each also pushes the first off the device.
                assert cached(cluster.complete(prompt_of(100, 0), cache_salt=salt, max_tokens=28, ignore_eos=True)) == 0
            cluster.audit()
            again = cluster.complete(prompt_of(100, 0), cache_salt="a")
            assert (sources(cluster, again), again["choices"]) == ({source: 96}, first["choices"])
        assert all(
            worker["host"]["cached_blocks"] >= 18 and worker["reusable_tokens"] >= 288
            for worker in own.ok("/slots")["workers"]
        )


def test_a_preempted_sequence_borrows_its_prompt_again(tiny):
    with Cluster(tiny, generation={"kv_cache_config": {"max_tokens": 256}}) as cluster:
        cluster.gather_before_decoding(6)
        at_once(lambda seed: cluster.tokens(prompt_of(64, seed), max_tokens=190), range(6))
        assert (
            cluster.metric("baton_preemptions_total")
            > 0
            == cluster.metric("baton_prefill_tokens_total", role="generation")
        )


def test_with_tiny_pools_and_slow_copies_every_answer_equals_the_uncached_one(tiny, cluster, monkeypatch):
    prompts = [prompt_of(48, index % 9) + prompt_of(index % 30 + 1, index) for index in range(90)]
    expected = [cluster.tokens(prompt, cache_salt=str(index)) for index, prompt in enumerate(prompts)]
    monkeypatch.setattr(tier, "copy", lambda *args, copy=tier.copy: time.sleep(0.005) or copy(*args))
    pools = {"num_instances": 2, "kv_cache_config": {"max_tokens": 192, "host_cache_size": "150KB"}}
    with Cluster(tiny, both=pools) as small:
        assert at_once(small.tokens, prompts, threads=10) == expected
        assert small.metric("baton_kv_transfer_bytes_total", transport="host") > 0


@pytest.mark.parametrize("contexts", [1, 3])
def test_concurrent_requests_with_one_uncached_prefix_compute_it_once(tiny, contexts):
    with Cluster(tiny, context={"num_instances": contexts}) as cluster:
        prompts = [prompt_of(640, 0) + [10 + index] * 5 for index in range(12)]
        asking = threading.Thread(target=at_once, args=(cluster.tokens, prompts))
        with contextlib.ExitStack() as stack:
            for index in range(contexts):
                stack.enter_context(held(cluster.hosted[f"context-{index}"].engine.runner, "forward"))
            asking.start()
            wait_until(lambda: cluster.metric("vllm:num_requests_waiting") == 12)
        asking.join()
        assert cluster.metric("baton_prefill_tokens_total") == 640 + 12 * 5


def test_the_default_router_follows_the_cache_but_spreads_a_popular_prefix(tiny):
    with Cluster(tiny, both={"num_instances": 2}) as cluster:
        firsts = [cluster.complete(prompt_of(200, seed), ignore_eos=True) for seed in range(4)]
        for seed in (1, 1, 0, 3, 2, 2):
            again = cluster.complete(prompt_of(200, seed), ignore_eos=True)
            assert sources(cluster, again) == {"device": 192}
            assert worker_of(cluster, again, "generation") == worker_of(cluster, firsts[seed], "generation")

        with contextlib.ExitStack() as stack:
            for index in range(2):
                stack.enter_context(held(cluster.hosted[f"generation-{index}"].engine.runner, "forward"))
            for index in range(20):
                stack.enter_context(sent(cluster, {"prompt": [*prompt_of(200, 0), index + 3]}))
            links = [cluster.fleet.links[f"generation-{index}"] for index in range(2)]
            wait_until(lambda: sum(len(link.legs) for link in links) == 20)
            assert min(len(link.legs) for link in links) >= 8


def test_the_conversation_router_keeps_a_conversation_on_its_workers(tiny):
    with Cluster(tiny, both={"num_instances": 3, "router": {"type": "conversation"}}) as cluster:

        def workers(messages, **fields):
            return cluster.ok(f"/requests/{cluster.chat(messages, max_tokens=3, ignore_eos=True, **fields)['id']}")[
                "workers"
            ]

        homes = [workers(turns(topic)) for topic in "abc"]
        assert len({home["context"] for home in homes}) == 3
        assert [workers(turns(topic, "so", "and?")) for topic in "ccab"] == [homes[2], homes[2], homes[0], homes[1]]
        assert workers(turns("x"), prompt_cache_key="named") == workers(turns("y"), prompt_cache_key="named")


def test_a_short_uncached_part_is_prefilled_where_it_will_decode(tiny, cluster):
    with Cluster(tiny, conditional_disagg_config={"max_local_prefill_length": 20}) as conditional:
        long = prompt_of(96, 0)
        for prompt, through_context in (
            (prompt_of(20), False),
            (prompt_of(21), True),
            (long, True),
            (long + prompt_of(20), False),
        ):
            reply = conditional.complete(prompt, ignore_eos=True)
            assert bool(worker_of(conditional, reply, "context")) == through_context
            assert reply["choices"][0]["token_ids"] == cluster.tokens(prompt)
        assert conditional.metric("baton_prefill_tokens_total", role="generation") == 40


def test_under_generation_first_the_prefill_waits_for_room_and_is_pulled_as_it_runs(tiny, cluster):
    settings = {"context": {"max_num_tokens": 64}, "generation": {"kv_cache_config": {"max_tokens": 256}}}
    with Cluster(tiny, schedule_style="generation_first", **settings) as eager:
        context, generation = (eager.hosted[f"{role}-0"].engine for role in ("context", "generation"))
        prompts, starts = [prompt_of(192, seed) for seed in range(2)], []

        def forward(chunks, forward=context.runner.forward):
            (chunk,) = chunks
            starts.append(chunk.start)
            wait_until(lambda: [job.computed for job in list(generation._scheduler._running)] == [chunk.start])
            return forward(chunks)

        context.runner.forward = forward
        assert at_once(eager.tokens, prompts) == [cluster.tokens(prompt) for prompt in prompts]
        assert (starts, eager.metric("baton_prefill_tokens_total", role="generation")) == ([0, 64, 128] * 2, 0)
        assert eager.complete("Hi", logit_bias={2: 100})["usage"]["completion_tokens"] == 1


def test_each_miss_is_explained(tiny):
    def why(messages, **fields):
        return reuse(cluster, cluster.chat(messages, max_tokens=1, **fields))["miss_reason"]

    story = turns("a" * 60, "b" * 60, "c" * 60)
    with Cluster(tiny, both={"kv_cache_config": {"max_tokens": 512}}) as cluster:
        assert [why(story), why(story), why(turns("Something else altogether"))] == ["never seen", None, "never seen"]
        answer = cluster.chat(story, max_tokens=20, response_format={"type": "regex", "regex": "d{9}"})["choices"][0][
            "message"
        ]
        assert why([*story, answer, *turns("e" * 60)]) == "never seen"
        edited = turns("a" * 60, "b" * 30 + "!" + "b" * 29, "c" * 60)
        at = len("##user\n") + 60 + len("#\n#assistant\n") + 30
        assert (why(edited, cache_salt="other"), why(edited)) == ("never seen", f"diverged at token {at}, in message 1")

        cluster.ok("/_control/kv_cache/truncate", {"messages": story, "messages_to_retain": story[:1]})
        assert why(story) == "truncated"
        cluster.tokens(prompt_of(500), max_tokens=12)
        assert why(story) == "evicted"
        cluster.remove("context-0")
        cluster.add("context-0")
        cluster.wait_until_ready()
        assert why(story) == "worker restarted"


def test_the_log_the_route_and_the_command_tell_the_same_and_hold_no_text(tiny, tmp_path):
    with Cluster(tiny, request_log=str(tmp_path / "requests.jsonl")) as cluster:
        body = {"messages": turns("a secret " * 9), "max_tokens": 5, "ignore_eos": True}
        cluster.ok("/v1/chat/completions", body)
        _, reply = cluster.call("/v1/chat/completions", body, {"X-Request-Id": "mine/%s"})
        entry = cluster.ok(f"/requests/{reply['id']}")
        lines = (tmp_path / "requests.jsonl").read_text().splitlines()
        assert (len(lines), json.loads(lines[1]), "secret" in lines[1]) == (2, entry, False)
        assert entry["workers"] == {"context": "context-0", "generation": "generation-0"}
        assert list(entry["stages_s"]) == ["intake", "queue", "prefill", "hand_off", "decode"]
        assert min(entry["stages_s"].values()) >= 0 < entry["materialization"]["planning_elapsed_ns"]
        assert entry["cached_tokens"] == entry["materialization"]["best_reuse_prompt_tokens"] == cached(reply) == 96
        printed = baton("explain", "mine/%s", "--url", cluster.url).stdout
        assert reply["id"] in printed and "96 from device" in printed
        assert baton("explain", "unknown", "--url", cluster.url).returncode == 1


def test_stripping_history_changes_no_answer_and_saves_bytes(tmp_path):
    real = Checkpoint.fetch(Config(model=models.SMOL), weights=False)
    models.build(tmp_path, tokenizer=Tokenizer.from_str(real.tokenizer_json))
    messages = turns(*(f"Turn {index} says little." for index in range(81)))
    requests = [
        {"tools": TOOLS, "tool_choice": choice, "seed": seed, "temperature": 1}
        for choice in ("auto", "required")
        for seed in range(2)
    ]
    answers, sent_bytes = [], []
    for strip in (False, True):
        with Cluster(
            tmp_path, gen_strip_message_history=strip, generation={"kv_cache_config": {"max_tokens": 1600}}
        ) as cluster:
            cluster.gather_before_decoding(len(requests))
            replies = at_once(
                lambda fields: cluster.chat(messages, max_tokens=250, return_token_ids=True, ignore_eos=True, **fields),
                requests,
            )
            answers.append([reply["choices"][0]["token_ids"] for reply in replies])
            sent_bytes.append(cluster.metric("baton_gen_request_bytes_total"))
            assert cluster.metric("baton_preemptions_total") > 0
    assert answers[0] == answers[1]
    assert sent_bytes[1] < 0.6 * sent_bytes[0]
