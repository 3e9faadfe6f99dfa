import contextlib
import functools
import random
import threading
import time

import grpc
import pytest

from baton import worker_pb2 as pb
from baton.block_keys import block_keys, root_key
from baton.protocol import TOKEN_HEADER
from baton.worker_pb2_grpc import WorkerStub
from tests import models
from tests.cluster import TOKEN, Cluster, at_once, held, make_config, prompt_of, sent, wait_until
from worker_engine import loans

BLOCK_BYTES = 2 * 2 * (16 * 12 + 16 * 16) * 4


def active_blocks(worker):
    with worker.engine.scheduling() as scheduler:
        return scheduler.pool.active


def test_the_generation_worker_computes_no_prompt_and_pulls_only_what_it_lacks(tiny):
    with Cluster(tiny) as cluster:
        prompt = prompt_of(70)
        for cached, blocks_moved, computed in ((0, 5, 70), (64, 6, 76)):
            assert (
                cluster.complete(prompt, ignore_eos=True)["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
            )
            assert cluster.metric("baton_kv_transfer_bytes_total") == blocks_moved * BLOCK_BYTES
            assert cluster.metric("baton_prefill_tokens_total", role="context") == computed
        *_, last = cluster.events("/v1/completions", {"prompt": prompt})
        assert last["usage"]["prompt_tokens_details"]["cached_tokens"] == 64
        assert cluster.metric("baton_prefill_tokens_total", role="generation") == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_first_token_that_is_the_last_involves_no_generation_worker(cluster, stream):
    def ask(**fields):
        body = {"prompt": "Hi", "max_tokens": 9} | fields
        replies = list(cluster.events("/v1/completions", body)) if stream else [cluster.ok("/v1/completions", body)]
        choices = [choice for reply in replies for choice in reply["choices"]]
        return (
            "".join(each["text"] for each in choices),
            choices[-1]["finish_reason"],
            replies[-1]["usage"]["completion_tokens"],
        )

    (letter,), before = (
        cluster.ok("/tokenize", {"prompt": "x"})["tokens"],
        cluster.metric("baton_gen_request_bytes_total"),
    )
    assert ask(max_tokens=1, logit_bias={letter: 100}) == ("x", "length", 1)
    assert ask(logit_bias={models.EOS: 100}) == ("", "stop", 1)
    assert cluster.metric("baton_gen_request_bytes_total") == before
    assert ask(logit_bias={letter: 100}, stop="x") == ("", "stop", 1)
    assert ask(logit_bias={models.EOS: 100}, ignore_eos=True) == ("", "length", 9)


@pytest.mark.parametrize("stage", ["prefill", "waiting for the generation worker", "transfer", "decode"])
def test_a_client_that_leaves_at_any_stage_frees_both_workers(cluster, stage):
    context, generation = cluster.hosted["context-0"], cluster.hosted["generation-0"]
    hook = {
        "prefill": (context.engine.runner, "forward"),
        "waiting for the generation worker": (generation._service, "_resume"),
        "transfer": (generation._transports, "pull"),
        "decode": (generation.engine.runner, "forward"),
    }[stage]
    expected, cancelled = cluster.tokens(prompt_of(50, 0)), cluster.metric("baton_requests_total", outcome="cancelled")
    for index in range(50):
        with held(*hook) as reached:
            with sent(cluster, {"prompt": prompt_of(100), "max_tokens": 1900, "stream": index % 2 == 0}):
                assert reached.wait(30)
            wait_until(lambda: not any(link.legs for link in cluster.fleet.links.values()))
        wait_until(lambda: not active_blocks(context) and not active_blocks(generation), timeout_s=loans.LEASE_S - 1)
    assert cluster.tokens(prompt_of(50, 0)) == expected
    assert cluster.metric("baton_requests_total", outcome="cancelled") == cancelled + 50


def test_200_requests_cancelled_at_random_moments_leave_no_block_active_and_harm_no_other(tiny):
    def cancel_or_finish(index):
        chance = random.Random(index)
        if index % 11 == 0:
            return cluster.tokens(prompt_of(60, 0), max_tokens=30)
        with sent(
            cluster,
            {"prompt": prompt_of(chance.randint(1, 400), index % 7), "max_tokens": 500, "stream": index % 2 == 0},
        ):
            time.sleep(chance.expovariate(30))
        return None

    with Cluster(
        tiny, both={"num_instances": 2, "max_num_tokens": 32, "kv_cache_config": {"max_tokens": 1024}}
    ) as cluster:
        expected = cancel_or_finish(0)
        assert [tokens for tokens in at_once(cancel_or_finish, range(220), threads=12) if tokens] == [expected] * 20


def test_a_transfer_stalls_no_decode_step(cluster):
    generation = cluster.hosted["generation-0"]
    running = cluster.events("/v1/completions", {"prompt": "Hi", "max_tokens": 2000, "ignore_eos": True})
    with held(generation.engine.runner, "forward") as decoding:
        next(running)
        assert decoding.wait(30)
        stack = contextlib.ExitStack()
        pulling = stack.enter_context(held(generation._transports, "pull"))
        stack.enter_context(sent(cluster, {"prompt": prompt_of(100), "max_tokens": 5}))
    with stack:
        assert pulling.wait(30)
        assert list(running)[-1]["usage"]["completion_tokens"] == 2000


def test_hand_offs_that_wait_for_a_lender_share_its_next_lease_or_its_failure(tiny, monkeypatch):
    with Cluster(tiny) as cluster:
        generation, prompts = cluster.hosted["generation-0"], [prompt_of(40 + seed, seed) for seed in range(12)]
        expected, borrow = [cluster.tokens(prompt, cache_salt="apart") for prompt in prompts], generation._loans.borrow
        for salt, fails, sizes_meant, computed in (("lent", False, [1, 11], 0), ("not", True, [1], 546)):
            sizes = []

            def late(address, wants, sizes=sizes, fails=fails):
                sizes.append(len(wants))
                wait_until(lambda: len(sizes) > 1 or generation.engine._scheduler.load().running == len(prompts))
                wait_until(lambda: generation.engine.step_started_s is None or len(sizes) > 1)
                return None if fails else borrow(address, wants)

            def ask(index, sizes=sizes, salt=salt):
                wait_until(lambda: sizes or not index)
                return cluster.tokens(prompts[index], cache_salt=salt)

            monkeypatch.setattr(generation._loans, "borrow", late)
            assert at_once(ask, range(len(prompts))) == expected
            assert (sizes, cluster.metric("baton_prefill_tokens_total", role="generation")) == (sizes_meant, computed)
            cluster.wait_until_idle()


def test_a_loan_is_from_one_tier_and_names_the_wants_to_ask_for_again(tiny):
    with Cluster(tiny, context={"kv_cache_config": {"max_tokens": 64, "host_cache_size": "1MiB"}}) as cluster:
        context, prompts = cluster.hosted["context-0"], [prompt_of(49, seed) for seed in range(3)]
        for prompt in prompts[:2]:
            cluster.tokens(prompt, max_tokens=1)
        cluster.audit()
        on_host, on_device, nowhere = (loans.Want(block_keys(root_key(""), each, 16), [5, 6, 7]) for each in prompts)
        borrow = functools.partial(cluster.hosted["generation-0"]._loans.borrow, context.address)
        assert borrow([on_device, on_host, nowhere]) == ([3, 0, 0], "shared_memory", {1})
        assert borrow([on_host, on_device]) == ([3, 0], "shared_memory", {1})


def test_blocks_that_were_pulled_after_their_lease_ran_out_are_not_used(tiny, monkeypatch):
    with Cluster(tiny, context={"kv_cache_config": {"max_tokens": 128}}) as cluster:
        context, prompt, answers = cluster.hosted["context-0"], prompt_of(100, 1), []
        expected = cluster.tokens(prompt, cache_salt="apart")
        monkeypatch.setattr(loans, "LEASE_S", 0.5)
        asking = threading.Thread(target=lambda: answers.append(cluster.tokens(prompt)))
        with held(cluster.hosted["generation-0"]._transports, "pull") as pulling:
            asking.start()
            assert pulling.wait(30)
            with context.engine.scheduling() as scheduler:
                scheduler.end(*scheduler._parked)
            wait_until(lambda: not active_blocks(context))
            cluster.tokens(prompt_of(127, 2), max_tokens=1)  # Overwrites every block.
        asking.join()
        assert answers == [expected]
        assert cluster.metric("baton_prefill_tokens_total", role="generation") == 100


@pytest.mark.parametrize("field", ["kv_dtype", "tokens_per_block", "weights_revision"])
def test_workers_that_differ_are_not_paired_and_the_field_is_named(tiny, tmp_path, field):
    if field == "weights_revision":
        models.build(tmp_path, seed=1)
    other = {
        "kv_dtype": make_config(tiny, both={"kv_cache_config": {"dtype": "bfloat16"}}),
        "tokens_per_block": make_config(tiny, both={"kv_cache_config": {"tokens_per_block": 32}}),
        "weights_revision": make_config(tmp_path),
    }[field]
    with Cluster(tiny, context={"num_instances": 0}) as cluster:
        cluster.add("context-0", other)
        cluster.wait_until_ready()
        status, reply = cluster.call("/v1/completions", {"prompt": "Hi"})
        assert (status, field in reply["error"]["message"], cluster.healthy()) == (503, True, False)

        ask = pb.Ask(fingerprint=cluster.hosted["generation-0"].engine.runner.fingerprint)
        with (
            grpc.insecure_channel(cluster.hosted["context-0"].address) as channel,
            pytest.raises(grpc.RpcError, match=field),
        ):
            next(WorkerStub(channel).Borrow(iter([ask]), metadata=((TOKEN_HEADER, TOKEN),)))
        assert cluster.metric("baton_kv_transfer_bytes_total") == 0


@pytest.mark.parametrize("metadata", [(), ((TOKEN_HEADER, "wrong"),)])
@pytest.mark.parametrize("method", ["Attach", "Borrow"])
def test_every_call_needs_the_cluster_token(cluster, method, metadata):
    with grpc.insecure_channel(cluster.hosted["context-0"].address) as channel, pytest.raises(grpc.RpcError) as refusal:
        next(getattr(WorkerStub(channel), method)(iter([]), metadata=metadata))
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_the_smallest_worker_sets_the_limits(tiny):
    with Cluster(tiny, context={"max_seq_len": 100}, generation={"kv_cache_config": {"max_tokens": 160}}) as cluster:
        for stream in (False, True):
            status, reply = cluster.call("/v1/completions", {"prompt": prompt_of(100), "stream": stream})
            assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
            assert "max_seq_len is 100" in reply["error"]["message"]
        outgrown = cluster.complete(prompt_of(99), max_tokens=1000, ignore_eos=True)
        assert (outgrown["choices"][0]["finish_reason"], outgrown["usage"]["total_tokens"]) == ("length", 161)


def test_a_step_that_raises_fails_only_the_request_that_caused_it(cluster, monkeypatch):
    runner, poison = cluster.hosted["generation-0"].engine.runner, prompt_of(20)
    bodies = [
        {"prompt": prompt, "temperature": 0, "max_tokens": 200, "ignore_eos": True}
        for prompt in ("a", "b", "c", poison)
    ]
    expected = [cluster.ok("/v1/completions", body)["choices"] for body in bodies[:3]]

    def forward(chunks, forward=runner.forward):
        if any(list(chunk.job.record.prompt) == poison and chunk.start > 60 for chunk in chunks):
            raise RuntimeError("injected")
        return forward(chunks)

    monkeypatch.setattr(runner, "forward", forward)
    *others, (status, _) = at_once(lambda body: cluster.call("/v1/completions", body), bodies)
    assert (status, [reply["choices"] for _, reply in others]) == (500, expected)
    *chunks, last = cluster.events("/v1/completions", bodies[-1])
    assert "RuntimeError" in last["error"]["message"]
    assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)


def test_metrics_count_each_token_once_through_hand_offs_and_preemptions(tiny):
    with Cluster(tiny, generation={"kv_cache_config": {"max_tokens": 256}}) as cluster:
        cluster.gather_before_decoding(16)
        replies = at_once(
            lambda seed: cluster.complete(prompt_of(50, seed % 3), max_tokens=150, n=2, ignore_eos=True), range(8)
        )
        usages = [reply["usage"] | reply["usage"]["prompt_tokens_details"] for reply in replies]
        assert cluster.metric("baton_preemptions_total") > 0
        for metric, field in {"prompt": "prompt", "generation": "completion", "cached": "cached"}.items():
            assert (
                cluster.metric(f"baton_{metric}_tokens_total") == sum(usage[f"{field}_tokens"] for usage in usages) > 0
            )
        assert cluster.metric("baton_requests_total", outcome="success") == 8
        assert (
            cluster.metric("baton_time_to_first_token_seconds_count")
            == cluster.metric("baton_request_duration_seconds_count")
            == 8
        )
        assert cluster.metric("baton_inter_token_latency_seconds_count") == 16 * 149
        assert cluster.metric("baton_kv_blocks", role="generation") == 16


def test_load_balancing_avoids_a_busy_worker_and_round_robin_takes_turns(tiny):
    for router, expected in (("load_balancing", [0, 4]), ("round_robin", [2, 2])):
        with (
            Cluster(tiny, context={"num_instances": 2, "router": {"type": router}}) as cluster,
            contextlib.ExitStack() as stack,
        ):
            busy = stack.enter_context(held(cluster.hosted["context-0"].engine.runner, "forward"))
            stack.enter_context(held(cluster.hosted["context-1"].engine.runner, "forward"))
            links = [cluster.fleet.links[f"context-{index}"] for index in range(2)]
            for count, length in enumerate([1000, 10, 10, 10, 10], start=1):
                stack.enter_context(sent(cluster, {"prompt": prompt_of(length)}))
                wait_until(lambda count=count, links=links: sum(len(link.legs) for link in links) == count)
                assert busy.wait(30)
            assert [len(links[0].legs) - 1, len(links[1].legs)] == expected
