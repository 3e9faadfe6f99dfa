"""Whatever happens to a worker, the client gets the answer that it would have got."""

import functools
import os
import random
import signal
import time

import pytest

from orchestrator import fleet, link
from tests.cluster import (
    Cluster,
    ProcessCluster,
    at_once,
    free_port,
    held,
    on_call,
    prompt_of,
    sent,
    tokens_of,
    wait_until,
)
from tests.test_orchestrator.test_guided import SCHEMA, as_schema
from tests.test_orchestrator.test_tools import TOOLS
from worker_engine import worker as worker_module

LONG = {
    "prompt": "Once",
    "max_tokens": 300,
    "ignore_eos": True,
    "seed": 1,
    "presence_penalty": 1,
    "return_token_ids": True,
}
POISON = [66] * 6


def slowed(worker):
    """So that a test can act while a stream is still under way."""
    on_call(worker.engine.runner, "forward", lambda chunks: time.sleep(0.003))


def mid_stream(cluster):
    """Starts a stream, reads until a generation worker has it, and returns a function that reads it to its end."""
    stream, events = cluster.events("/v1/completions", LONG), []
    while len(tokens_of(events)) < 5:
        events.append(next(stream))
    return lambda: [*events, *stream]


def busy_generation(cluster):
    return next(name for name, each in cluster.fleet.links.items() if each.role == "generation" and each.legs)


@pytest.fixture(scope="module")
def expected(_tiny_cluster):
    return tokens_of(_tiny_cluster.events("/v1/completions", LONG))


@pytest.mark.parametrize("mishap", ["remove", "freeze"])
def test_a_stream_goes_on_elsewhere_and_the_worker_rejoins_as_a_new_incarnation(tiny, expected, mishap):
    with ProcessCluster(tiny, slowed, generation={"num_instances": 2}) as cluster:
        finish = mid_stream(cluster)
        victim = busy_generation(cluster)
        incarnation = cluster.workers()[victim]["incarnation"]
        getattr(cluster, mishap)(victim)
        assert tokens_of(finish()) == expected
        assert (cluster.metric("baton_resumes_total"), cluster.workers()[victim]["state"]) == (1, "lost")
        if mishap == "freeze":
            cluster.remove(victim)
        cluster.add(victim)
        cluster.wait_until_ready()
        assert cluster.workers()[victim]["incarnation"] != incarnation


def test_streams_old_and_new_wait_for_the_only_generation_worker_to_be_replaced(tiny, expected):
    with ProcessCluster(tiny, slowed) as cluster:
        finish = mid_stream(cluster)
        cluster.remove("generation-0")
        wait_until(lambda: not cluster.healthy())
        with cluster.open("/v1/completions", LONG | {"stream": True}) as newcomer:
            cluster.add("generation-0")
            assert tokens_of(finish()) == expected
            assert newcomer.read().endswith(b"[DONE]\n\n")


def test_a_stream_whose_worker_never_returns_ends_with_an_error(tiny):
    with ProcessCluster(tiny, slowed, worker_wait_s=0.3) as cluster:
        finish = mid_stream(cluster)
        cluster.remove("generation-0")
        *chunks, last = finish()
        assert "waited 0.3 s" in last["error"]["message"]
        assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)


def test_requests_that_share_a_prefix_share_one_deadline_in_an_outage(tiny):
    with Cluster(tiny, worker_wait_s=0.5) as cluster:
        cluster.remove("generation-0")
        wait_until(lambda: not cluster.healthy())
        # Half a second for each in turn would outlast the test's own time limit.
        replies = at_once(lambda _: cluster.call("/v1/completions", {"prompt": [5] * 200}), range(700), threads=100)
        assert {status for status, _ in replies} == {503}


def test_a_new_orchestrator_is_healthy_once_all_workers_have_joined_or_have_had_time_to(tiny, monkeypatch):
    with Cluster(tiny, context={"num_instances": 0}) as cluster:
        monkeypatch.setattr(fleet, "GATHERING_S", 600)
        cluster.run(cluster.fleet.enrol(link.Member("context-0", "context", f"127.0.0.1:{free_port()}")))
        assert (cluster.healthy(), len(cluster.tokens("Hi"))) == (False, 16)
        monkeypatch.setattr(fleet, "GATHERING_S", 0)
        assert cluster.healthy()


def test_without_a_context_worker_generation_workers_prefill_until_one_is_back(tiny, expected):
    with ProcessCluster(tiny) as cluster:
        for computed_locally, change in ((0, None), (4, cluster.remove), (4, cluster.add)):
            if change:
                change("context-0")
                cluster.wait_until_ready()
            assert tokens_of(cluster.events("/v1/completions", LONG)) == expected
            assert (cluster.healthy(), cluster.metric("baton_prefill_tokens_total", role="generation")) == (
                True,
                computed_locally,
            )


def test_a_blocked_step_loop_is_noticed_and_a_slow_step_is_not(tiny, expected, monkeypatch):
    monkeypatch.setattr(worker_module, "BLOCKED_S", 1)
    monkeypatch.setattr(link, "WORKER_SILENCE_S", 1.5)
    with Cluster(tiny) as cluster:

        def work_for_seconds(chunks):
            deadline_s = time.monotonic() + 4
            while time.monotonic() < deadline_s:
                sum(range(1000))

        with monkeypatch.context() as patch:
            runner = cluster.hosted["context-0"].engine.runner
            patch.setattr(runner, "forward", runner.forward)
            on_call(runner, "forward", work_for_seconds)
            assert tokens_of(cluster.events("/v1/completions", LONG)) == expected
        assert cluster.metric("baton_resumes_total") == 0

        with held(cluster.hosted["generation-0"].engine.runner, "forward"):
            first = next(stream := cluster.events("/v1/completions", LONG))
            wait_until(lambda: not cluster.healthy())
        assert tokens_of([first, *stream]) == expected


def test_workers_drop_what_a_vanished_orchestrator_owned(tiny):
    with Cluster(tiny) as cluster:
        generation = cluster.hosted["generation-0"]
        with held(generation.engine.runner, "forward") as decoding, sent(cluster, LONG):
            assert decoding.wait(30)
            cluster.run(cluster.fleet.close())
            wait_until(lambda: not generation.engine._scheduler.pool.active)


def dies_of_poison(worker):
    def check(chunks):
        if any(list(chunk.job.record.prompt) == POISON and chunk.start > 20 for chunk in chunks):
            os.kill(os.getpid(), signal.SIGKILL)

    slowed(worker)
    on_call(worker.engine.runner, "forward", check)


def test_a_request_that_keeps_killing_workers_fails_alone(tiny, expected):
    with ProcessCluster(tiny, dies_of_poison, context={"num_instances": 0}) as cluster, cluster.supervised() as deaths:
        bystanders = [mid_stream(cluster) for _ in range(4)]
        status, reply = cluster.call("/v1/completions", LONG | {"prompt": POISON})
        assert (status, "max_retries" in reply["error"]["message"]) == (503, True)
        assert [tokens_of(finish()) for finish in bystanders] == [expected] * 4
        assert len(deaths) == 3


def test_guaranteed_no_evict_never_preempts(tiny, cluster):
    policy = {
        "kv_cache_config": {"max_tokens": 256},
        "scheduler_config": {"capacity_scheduler_policy": "GUARANTEED_NO_EVICT"},
    }
    prompts = [prompt_of(20, seed) for seed in range(8)]
    with Cluster(tiny, generation=policy) as small:
        assert at_once(lambda each: small.tokens(each, max_tokens=100), prompts) == [
            cluster.tokens(each, max_tokens=100) for each in prompts
        ]
        assert small.metric("baton_preemptions_total") == 0


def mixed_request(index):
    chance = random.Random(index)
    kind = chance.choice(
        [
            {"temperature": 0},
            {"temperature": 1.2, "top_p": 0.9, "top_k": 40, "min_p": 0.01},
            {"frequency_penalty": 1, "presence_penalty": 0.5, "repetition_penalty": 1.3, "n": 2},
            {"response_format": as_schema(SCHEMA)},
            {"response_format": {"type": "regex", "regex": "[a-c]{20}[0-9🙂]{20}"}, "logprobs": True},
            {"tools": TOOLS[1:], "tool_choice": "required"},
            {"logprobs": True, "top_logprobs": 3, "stop": ["a", "zz"]},
        ]
    )
    messages = [{"role": "user", "content": "".join(chance.choices("ab", k=chance.randint(1, 120)))}]
    return {
        "messages": messages,
        "max_tokens": chance.randint(20, 120),
        "seed": index,
        "priority": chance.randint(-1, 1),
    } | kind


def transcript(cluster, body):
    """All that a stream says, but for ids, `cached_tokens`, and where its chunks were cut."""
    *chunks, last = cluster.events("/v1/chat/completions", body | {"return_token_ids": True})
    assert "error" not in last, last
    said = [{"text": "", "calls": "", "tokens": [], "logprobs": [], "ends": []} for _ in range(body.get("n", 1))]
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        own, delta = said[choice["index"]], choice["delta"]
        own["text"] += delta.get("content", "")
        own["calls"] += "".join("".join(call["function"].values()) for call in delta.get("tool_calls", []))
        own["tokens"] += choice["token_ids"]
        own["logprobs"] += (choice["logprobs"] or {"content": []})["content"]
        own["ends"] += filter(None, [choice["finish_reason"]])
    return said, last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]


def dies_in_turn(folder, worker):
    """Each new process of a role dies after a few calls of the role's next stage, until each has come up four times."""
    context = worker.engine._scheduler.role.hands_off
    runner, lent = worker.engine.runner, worker._transports
    stages = {"prefill": (runner, "forward", 60), "lend": (lent.port, "offer", 10)}
    stages = stages if context else {"decode": (runner, "forward", 300), "pull": (lent, "pull", 10)}
    for mark in (folder / f"{stage}-{turn}" for turn in range(4) for stage in stages):
        try:
            mark.touch(exist_ok=False)
        except FileExistsError:
            continue
        owner, method, calls = stages[mark.name.partition("-")[0]]
        left = iter(range(random.Random(mark.name).randint(calls // 2, calls), -1, -1))
        on_call(owner, method, lambda *_, left=left: next(left, 0) or os.kill(os.getpid(), signal.SIGKILL))
        return


@pytest.mark.parametrize(("style", "host_cache_size"), [("context_first", 0), ("generation_first", "2MB")])
def test_300_mixed_requests_are_unchanged_by_deaths_in_prefill_transfer_and_decode(
    tiny, cluster, tmp_path, style, host_cache_size
):
    requests = [mixed_request(index) for index in range(300)]
    undisturbed = at_once(functools.partial(transcript, cluster), requests, threads=8)
    small = {
        "num_instances": 2,
        "max_num_tokens": 48,
        "kv_cache_config": {"max_tokens": 640, "host_cache_size": host_cache_size},
    }
    chaos = ProcessCluster(
        tiny, functools.partial(dies_in_turn, tmp_path), both=small, max_retries=16, schedule_style=style
    )
    with chaos, chaos.supervised() as deaths:
        assert at_once(functools.partial(transcript, chaos), requests, threads=24) == undisturbed
        assert min(sum(name.startswith(role) for name in deaths) for role in ("context", "generation")) >= 4
        assert chaos.metric("baton_preemptions_total") > 0 < chaos.metric("baton_resumes_total")
