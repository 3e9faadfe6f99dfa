import contextlib
import json
import socket
import stat

import pytest

from baton import keys
from orchestrator.api.wire import MAX_BODY_BYTES
from tests.cluster import Cluster, held, sent, wait_until

HELLO = [{"role": "user", "content": "Hello"}]
NAN, INFINITY = float("nan"), float("inf")
SHARED = [
    *({"temperature": value} for value in (-1, NAN, INFINITY, "hot")),
    *({"top_k": value} for value in (0.01, -2)),
    *({"n": value} for value in (0, 129)),
    *({"max_tokens": value} for value in (0, -1, 2048, 2**70)),
    *({"logit_bias": value} for value in ({"-1": 1}, {"259": 1}, {"x": 1}, {"5": 101}, {"5": NAN})),
    *({"stop_token_ids": value} for value in ([-1], [259], [2**40])),
    *({"stop": value} for value in (["x"] * 33, "x" * 257, [5])),
    {"top_p": 1.5},
    {"min_p": -0.1},
    {"seed": 2**64},
    {"priority": 2**31},
    {"frequency_penalty": 3},
    {"repetition_penalty": 0},
    {"min_tokens": 5000},
    {"best_of": 2},
    {"use_beam_search": "perhaps"},
    {"guided_json": {"type": "object"}},
    {"response_format": {"type": "xml"}},
    {"response_format": {"type": "json_schema"}},
    {"response_format": {"type": "regex"}},
    {"model": 5},
]
CHAT = [
    *({"messages": value} for value in (None, [], "Hi", [{"role": "robot", "content": "x"}], [{"role": "user"}], [5])),
    {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
    {"messages": [{"role": "user", "content": "x" * 3000}]},
    {"messages": HELLO * 10_001},
    {"top_logprobs": 1_000_000},
    {"top_logprobs": 2},
    {"tool_choice": "required"},
    {"tool_choice": "sometimes"},
    {"tools": [{"function": {"name": 'a"b'}}]},
    {"tools": [{"function": {"name": "f", "parameters": {"type": "string"}}}]},
]
COMPLETION = [
    *(
        {"prompt": value}
        for value in (None, "", [], [[]], [-1], [259], [1.5], [True], ["a", 5], ["a"] * 129, [5] * 2048)
    ),
    {"prompt": "x" * 10_000_000},
    {"logprobs": 21},
]
CASES = [("/v1/chat/completions", each) for each in SHARED + CHAT] + [
    ("/v1/completions", each) for each in SHARED + COMPLETION
]


@pytest.mark.parametrize("stream", [False, True])
def test_bad_input_gets_a_400_that_names_the_field_and_the_next_request_succeeds(cluster, stream):
    for path, fields in CASES:
        status, reply = cluster.call(path, {"messages": HELLO, "prompt": "Hi", "stream": stream} | fields)
        (field,) = fields
        assert status == 400, (path, str(fields)[:100])
        assert reply["error"]["param"].startswith(field) and field in reply["error"]["message"], reply
    assert cluster.tokens("Hi")


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"null", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"a":' * 10_000], ids=len
)
def test_a_body_that_is_not_a_json_object_gets_a_400(cluster, body):
    status, reply = cluster.call("/v1/completions", body)
    assert (status, "JSON" in reply["error"]["message"]) == (400, True)


def test_a_body_of_millions_of_values_is_refused_unparsed(cluster):
    status, reply = cluster.call("/v1/completions", b'{"prompt": [' + b"1," * 2_000_000)
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")


def test_an_oversized_body_is_refused_before_it_is_sent(cluster):
    with socket.create_connection(cluster.url.removeprefix("http://").split(":")) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % (MAX_BODY_BYTES + 1)
        )
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_unknown_routes_have_the_same_error_shape(cluster):
    for path, expected in (("/v1/embeddings", 404), ("/v1/completions", 405)):
        status, reply = cluster.call(path)
        assert (status, set(reply["error"])) == (expected, {"message", "type", "param", "code"})


def test_a_full_queue_gets_a_429_and_a_long_wait_a_503(tiny):
    with Cluster(tiny, max_queued_requests=3) as cluster, contextlib.ExitStack() as stack:
        stack.enter_context(held(cluster.hosted["context-0"].engine.runner, "forward"))
        for _ in range(3):
            stack.enter_context(sent(cluster, {"prompt": "Hi"}))
        wait_until(lambda: cluster.metric("vllm:num_requests_waiting") == 3)
        with cluster.open("/v1/completions", {"prompt": "Hi", "stream": True}) as refusal:
            assert (refusal.status, refusal.headers["Retry-After"]) == (429, "1")
    with Cluster(tiny, queue_wait_s=0.2) as cluster, held(cluster.hosted["context-0"].engine.runner, "forward"):
        status, reply = cluster.call("/v1/completions", {"prompt": "Hi"})
        assert (status, "queue_wait_s" in reply["error"]["message"]) == (503, True)


def test_a_client_that_stops_reading_holds_no_worker_and_loses_nothing(cluster):
    body = {"messages": HELLO, "max_tokens": 1900, "n": 4, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    with cluster.open("/v1/chat/completions", body | {"stream": True}) as stream:
        first = stream.readline()
        cluster.wait_until_idle()
        chunks = [json.loads(line[6:]) for line in [first, *stream] if line.startswith(b"data: {")]
    assert sum(len(chunk["choices"][0]["logprobs"]["content"]) for chunk in chunks) == 4 * 1900


@pytest.mark.parametrize(
    "headers", [{"Origin": "https://example.com"}, {"Host": "example.com"}, {"X-Forwarded-For": "192.0.2.1"}]
)
def test_a_keyless_server_refuses_other_sites_and_proxies(cluster, headers):
    assert cluster.call("/v1/completions", {"prompt": "Hi"}, headers)[0] == 401
    assert cluster.call("/health", None, headers)[0] == 200


def test_each_key_opens_its_own_routes_and_missing_ones_are_generated(tiny, monkeypatch):
    monkeypatch.setenv(keys.API_KEY, "old,new")
    cluster = Cluster(tiny)
    with contextlib.closing(cluster):
        (metrics,), (admin,) = keys.known_keys(keys.METRICS_KEY), keys.known_keys(keys.ADMIN_KEY)
        assert stat.S_IMODE(keys.key_file(keys.ADMIN_KEY).stat().st_mode) == 0o600
        opened = {
            "": "",
            "wrong": "",
            "old": "/v1/models",
            "new": "/v1/models",
            metrics: "/metrics",
            admin: "/v1/models /metrics /cluster_info",
        }
        for key, expected in opened.items():
            for headers in ({"Authorization": f"Bearer {key}"}, {"x-api-key": key}):
                paths = ("/live", "/v1/models", "/metrics", "/cluster_info")
                assert [path for path in paths if cluster.open(path, None, headers).status == 200] == [
                    "/live",
                    *expected.split(),
                ]
