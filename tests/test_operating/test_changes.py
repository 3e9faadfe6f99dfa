"""Draining, switching, new weights and stopping, with workers that a test can reach into."""

import asyncio
import contextlib
import itertools
import threading

import grpc
import pytest

from baton import control_pb2 as control
from baton.control_pb2_grpc import ControlStub, PeerStub
from tests import models
from tests.cluster import TOKEN, Cluster, held, make_config, on_call, prompt_of, tokens_of, wait_until
from tests.test_cluster.test_survival import LONG, busy_generation, mid_stream


@pytest.fixture(scope="module")
def expected(_tiny_cluster):
    return tokens_of(_tiny_cluster.events("/v1/completions", LONG))


@contextlib.contextmanager
def crawling(*workers):
    """Their steps are so slow that a stream lasts for as long as the block does."""
    over = threading.Event()
    for worker in workers:
        on_call(worker.engine.runner, "forward", lambda chunks: over.wait(0.2))
    try:
        yield
    finally:
        over.set()


@pytest.mark.parametrize("style", ["context_first", "generation_first"])
def test_a_drain_moves_a_stream_with_its_blocks_and_blames_nobody(tiny, expected, style):
    with Cluster(tiny, generation={"num_instances": 2}, max_retries=0, schedule_style=style) as cluster:
        with crawling(*cluster.hosted.values()):
            finish, drained = mid_stream(cluster), busy_generation(cluster)
            assert cluster.change("drain", worker=drained)[0] == 200
            assert (cluster.workers()[drained]["state"], cluster.fleet.links[drained].legs) == ("drained", {})
            assert cluster.metric("baton_generation_tokens_total") < len(expected)
        cluster.remove(drained)
        assert tokens_of(finish()) == expected
        assert cluster.metric("baton_resumes_total") == cluster.metric("baton_resumes_total", reason="drained") == 1
        assert wait_until(lambda: cluster.workers()[drained]["last_exit"]) == "it was drained"


def test_a_switch_keeps_the_process_and_the_cache_and_a_new_orchestrator_learns_of_it(tiny, cluster):
    prompt = prompt_of(100)
    with Cluster(tiny, context={"num_instances": 0}, generation={"num_instances": 2}) as own:
        assert own.tokens(prompt) == cluster.tokens(prompt)
        holder = next(each["id"] for each in own.ok("/slots")["workers"] if each["reusable_tokens"])
        before = own.workers()[holder]
        assert own.change("switch", worker=holder, role="context") == (200, {"result": f"{holder} is a context worker"})
        assert own.workers()[holder] == before | {"role": "context"}
        assert own.tokens(prompt) == cluster.tokens(prompt)
        assert own.metric("baton_cached_tokens_total", source="device") == 96
        assert [pair["from"] for pair in own.ok("/cluster_info")["pairs"]] == [holder]

        with contextlib.closing(Cluster(tiny)) as second:
            second.run(second.fleet.muster([link.member for link in own.fleet.links.values()]))
            wait_until(second.healthy)
            assert second.workers()[holder]["role"] == "context"
            assert second.metric("baton_prefill_tokens_total") == 0  # The first has counted those.


def test_the_last_worker_with_the_old_weights_finishes_their_answers_while_new_ones_begin(tiny, tmp_path, expected):
    models.build(tmp_path, seed=1)
    with Cluster(tiny) as cluster:
        cluster.fleet.rolling = True
        with crawling(cluster.hosted["generation-0"]):
            finish = mid_stream(cluster)
            cluster.add("generation-1", make_config(tmp_path))
            cluster.wait_until_ready()
            draining = threading.Thread(target=cluster.change, args=["drain"], kwargs={"worker": "generation-0"})
            draining.start()
            wait_until(lambda: cluster.workers()["generation-0"]["state"] == "draining")
            newer = cluster.complete(**LONG | {"temperature": 1})
            assert (newer["choices"][0]["token_ids"] != expected, draining.is_alive()) == (True, True)
        assert tokens_of(finish()) == expected
        draining.join()
        assert [pair["to"] for pair in cluster.ok("/cluster_info")["pairs"]] == ["generation-0"]


def test_an_answer_whose_weights_are_lost_fails_and_does_not_go_on_with_others(tiny, tmp_path):
    models.build(tmp_path, seed=1)
    with Cluster(tiny, context={"num_instances": 0}, worker_wait_s=0.2) as cluster:
        with crawling(cluster.hosted["generation-0"]):
            finish = mid_stream(cluster)
            cluster.add("generation-1", make_config(tmp_path))
            cluster.wait_until_ready()
            cluster.remove("generation-0")
        assert "the weights that this answer began with" in finish()[-1]["error"]["message"]
        assert len(cluster.tokens("Hi")) == 16


@pytest.mark.parametrize(
    ("name", "order", "status", "message"),
    [
        ("drain", {"worker": "generation-0"}, 409, "last generation worker"),
        ("switch", {"worker": "generation-0", "role": "context"}, 409, "last generation worker"),
        ("drain", {"worker": "nobody"}, 404, "there are context-0, generation-0"),
        ("switch", {"worker": "context-0", "role": "boss"}, 400, "role"),
        ("scale", {"role": "generation", "count": 0}, 409, "needs a generation worker"),
        ("scale", {"role": "context", "count": -1}, 400, "count"),
        ("scale", {"role": "context", "count": 2}, 409, "only `baton serve`"),
        ("restart", {"worker": "context-0"}, 400, "worker"),
        ("rollout", {}, 400, "a model or a revision"),
    ],
)
def test_a_change_that_cannot_be_made_says_why(cluster, name, order, status, message):
    answered, reply = cluster.change(name, **order)
    assert (answered, message in reply["error"]["message"], cluster.healthy()) == (status, True, True)


def test_a_worker_too_small_for_admitted_requests_is_not_switched(tiny):
    with Cluster(tiny, context={"max_seq_len": 64}) as cluster:
        status, reply = cluster.change("switch", worker="context-0", role="generation")
        assert (status, "max_seq_len" in reply["error"]["message"]) == (409, True)


def test_changes_need_the_admin_key_even_on_loopback_and_the_ports_behind_them_the_token(cluster):
    for name, headers in itertools.product(
        ["scale", "drain", "switch", "restart", "rollout"], [{}, {"x-api-key": TOKEN}]
    ):
        assert cluster.call(f"/_control/{name}", {"worker": "context-0"}, headers)[0] == 401
    peer = cluster.run(cluster.orchestrator.peers.listen("127.0.0.1"))
    with grpc.insecure_channel(cluster.hosted["context-0"].address) as worker, grpc.insecure_channel(peer) as front:
        calls = [
            ControlStub(worker).Drain.future(control.Draining()),
            ControlStub(worker).Follow(iter([])),
            PeerStub(front).Query.future(control.Inquiry(topic="recent")),
        ]
        assert {call.code() for call in calls} == {grpc.StatusCode.UNAUTHENTICATED}


@pytest.mark.parametrize("timeout_s", [60, 0.1])
def test_stopping_refuses_newcomers_and_finishes_streams_or_ends_them_with_an_error(tiny, expected, timeout_s):
    with contextlib.closing(Cluster(tiny, shutdown_timeout_s=timeout_s).__enter__()) as cluster:
        with held(cluster.hosted["generation-0"].engine.runner, "forward"):
            first = next(stream := cluster.events("/v1/completions", LONG))
            stopping = asyncio.run_coroutine_threadsafe(cluster.orchestrator.finish(), cluster.loop)
            wait_until(lambda: not cluster.orchestrator.runner.sites)
            with pytest.raises(OSError, match="refused"):
                cluster.tokens("Hi")
            if timeout_s < 1:
                assert "shutdown_timeout_s" in list(stream)[-1]["error"]["message"]
        assert tokens_of([first, *stream]) == (expected[:1] if timeout_s < 1 else expected)
        stopping.result()
