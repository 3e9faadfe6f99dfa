"""Truncation end to end. The evidence is the next request's `cached_tokens`."""

import asyncio
import secrets

import openai
import pytest
import transformers

from baton.client import drop_kv_cache_scope
from tests import models
from tests.cluster import Cluster, free_port, held, prompt_of, wait_until
from tests.test_cluster.test_reuse import HOST_TIER, cached, turns
from tests.test_orchestrator.test_tools import TOOLS, template

TRUNCATE = "/_control/kv_cache/truncate"
SYSTEM = [{"role": "system", "content": "You are careful, brief and kind, and you never guess. " * 3}]
STORY = turns("Tell me about relay races. " * 4, "Four runners share one baton. " * 4, "And who runs last? " * 6)
CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
TOOL_USE = [
    STORY[0],
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "Snow. " * 20},
    STORY[2],
]


@pytest.fixture(scope="module")
def _with_tools(tmp_path_factory):
    models.build(folder := tmp_path_factory.mktemp("tools"), template=template("<tool_call>"))
    with Cluster(folder, both={"num_instances": 2, "kv_cache_config": HOST_TIER}) as cluster:
        yield cluster


@pytest.fixture(params=["smol", "_with_tools"])
def served(request):
    cluster = request.getfixturevalue(request.param)
    yield cluster
    cluster.audit()


def tokens_of(cluster, messages, **fields):
    return cluster.ok("/tokenize", {"messages": messages, "add_generation_prompt": False} | fields)["tokens"]


def truncated(cluster, messages, retained, **fields):
    """The reply to the truncation, and what the conversation then finds cached."""
    fields |= {"cache_salt": secrets.token_hex()}
    options = fields | {"max_tokens": 2, "ignore_eos": True}
    first = cluster.chat(messages, **options)
    assert cached(cluster.chat(messages, **options)) == (first["usage"]["prompt_tokens"] - 1) // 16 * 16
    cluster.audit()
    reply = cluster.ok(TRUNCATE, {"model": "m", "messages": messages, "messages_to_retain": retained} | fields)
    again = cluster.chat(messages, **options)
    assert again["choices"] == first["choices"]
    return reply, cached(again)


@pytest.mark.parametrize(
    ("messages", "retained", "kept", "fields"),
    [
        (SYSTEM + STORY[:1], SYSTEM, 1, {}),
        (SYSTEM + STORY, SYSTEM + STORY[:1], 2, {}),
        (SYSTEM + STORY, SYSTEM + STORY[::2], 2, {}),
        (STORY, STORY[:1], 1, {}),
        (SYSTEM + TOOL_USE, SYSTEM + TOOL_USE[:2], 3, {"tools": TOOLS}),
        (SYSTEM + TOOL_USE, [*SYSTEM, TOOL_USE[0], TOOL_USE[3]], 2, {"tools": TOOLS}),
        (SYSTEM + STORY, STORY, 0, {}),
    ],
    ids=[
        "single turn",
        "multi-turn",
        "skips a turn",
        "template adds tokens",
        "null content",
        "skips tool use",
        "nothing shared",
    ],
)
def test_the_shared_run_of_messages_is_kept_and_no_more(served, messages, retained, kept, fields):
    reply, found = truncated(served, messages, retained, **fields)
    boundary = len(tokens_of(served, messages[:kept], **fields)) if kept else 0
    assert (reply["boundary_tokens"], found) == (boundary, -(-boundary // 16) * 16)
    assert (reply["freed_blocks"] > 0, "note" in reply) == (True, len(retained) > kept)


@pytest.mark.parametrize("past_edge", [-1, 0, 1])
def test_a_block_that_holds_any_kept_token_stays(served, past_edge):
    retained = next(each for count in range(99) if len(tokens_of(served, each := turns("7" * count))) == 48 + past_edge)
    reply, found = truncated(served, retained + STORY[1:], retained)
    assert (reply["boundary_tokens"], found) == (48 + past_edge, 64 if past_edge > 0 else 48)


def test_the_boundary_is_the_real_common_prefix_when_a_template_rewrites_the_last_message(tmp_path):
    models.build(tmp_path, template="{% for m in messages %}{{ '!' if loop.last }}{{ m.content }}|{% endfor %}")
    rendered = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path).apply_chat_template(
        STORY[:2], tokenize=False
    )
    with Cluster(tmp_path) as cluster:
        assert truncated(cluster, STORY, STORY[:2])[0]["boundary_tokens"] == rendered.index("!")


def test_other_conversations_and_tenants_keep_their_blocks(cluster):
    salt, other = secrets.token_hex(), SYSTEM + turns("A quite different question. " * 5)
    bystanders = [(other, salt), (SYSTEM + STORY, salt + "2")]
    for messages, cache_salt in [(SYSTEM + STORY, salt), *bystanders]:
        cluster.chat(messages, cache_salt=cache_salt, max_tokens=3)
    cluster.ok(
        "/_resource_governor/truncate", {"messages": SYSTEM + STORY, "messages_to_retain": SYSTEM, "cache_salt": salt}
    )
    for messages, cache_salt in bystanders:
        reply = cluster.chat(messages, cache_salt=cache_salt, max_tokens=3)
        assert reply["usage"]["prompt_tokens"] - cached(reply) <= 16


@pytest.mark.parametrize(
    ("length", "keep", "found"), [(100, 33, 48), (100, 0, 0), (100, 100, 112), (96, 96, 96), (100, 90, 96)]
)
def test_tokens_are_truncated_with_the_answer_that_followed_them(cluster, length, keep, found):
    prompt = prompt_of(length)
    history = prompt + cluster.tokens(prompt, max_tokens=60)
    reply = cluster.ok(f"{TRUNCATE}_tokens", {"prefixes": [prompt], "num_tokens_to_keep": [keep]})
    wait_until(lambda: not cluster.metric("baton_kv_blocks", state="active"))
    assert (reply["freed_blocks"] > 0, cached(cluster.complete(history))) == (True, found)


@pytest.mark.parametrize("role", ["context", "generation"])
def test_blocks_in_use_go_when_their_request_ends(cluster, role):
    prompt = prompt_of(100)
    expected, fields = cluster.tokens(prompt, max_tokens=60, cache_salt="apart"), {"max_tokens": 60, "temperature": 0}
    with held(cluster.hosted[f"{role}-0"].engine.runner, "forward") as running:
        stream = cluster.open("/v1/completions", {"prompt": prompt, "stream": True, "ignore_eos": True} | fields)
        assert running.wait(30)
        truncating = cluster.start(f"{TRUNCATE}_tokens", {"prefixes": [prompt], "num_tokens_to_keep": 20})
        wait_until(lambda: any(leg.traveller.cuts for leg in list(cluster.fleet.links[f"{role}-0"].legs.values())))
    with stream:
        stream.read()
    assert truncating.result()[0] == 200
    wait_until(lambda: not any(link._truncations for link in cluster.fleet.links.values()))
    cluster.audit()
    assert cached(cluster.complete(prompt + expected)) == 32


@pytest.mark.parametrize(
    ("suffix", "body", "field"),
    [
        ("", {"messages": STORY}, "messages_to_retain"),
        ("_tokens", {"prefixes": [[5]], "num_tokens_to_keep": [1, 1]}, "num_tokens_to_keep"),
        ("_tokens", {"prefixes": [[5]], "num_tokens_to_keep": [2]}, "num_tokens_to_keep"),
        ("_tokens", {"prefixes": [[2**40]], "num_tokens_to_keep": 0}, "prefixes"),
    ],
)
def test_a_bad_truncation_names_its_field(cluster, suffix, body, field):
    status, reply = cluster.call(TRUNCATE + suffix, body)
    assert (status, reply["error"]["param"]) == (400, field)


@pytest.mark.parametrize("way", ["with", "decorator", "async with", "async decorator", "named", "disabled"])
def test_the_scope_truncates_an_agents_conversation_as_it_exits(cluster, way):
    salt, sync_client = secrets.token_hex(), cluster.openai.copy()
    async_client = openai.AsyncOpenAI(base_url=f"{cluster.url}/v1", api_key="none")
    first, second = (
        {"model": "m", "messages": SYSTEM + STORY[:count], "max_tokens": 2, "extra_body": {"cache_salt": salt}}
        for count in (1, 3)
    )
    second["messages"][2] = openai.types.chat.ChatCompletionMessage(**STORY[1])

    def agent():
        return [sync_client.chat.completions.create(**request) for request in (first, second)]

    async def async_agent():
        return [await async_client.chat.completions.create(**request) for request in (first, second)]

    async def async_with():
        async with drop_kv_cache_scope(async_client):
            await async_agent()

    options = {"named": {"messages_to_retain": SYSTEM}, "disabled": {"kv_cache_hint_enabled": False}}.get(way, {})
    if way == "decorator":
        assert len(drop_kv_cache_scope(sync_client)(agent)()) == 2
    elif way.startswith("async"):
        asyncio.run(async_with() if way == "async with" else drop_kv_cache_scope(async_client)(async_agent)())
    else:
        with drop_kv_cache_scope(sync_client, **options):
            agent()
    cluster.audit()
    reply = cluster.chat(SYSTEM + STORY, cache_salt=salt, max_tokens=1)
    boundary = len(tokens_of(cluster, SYSTEM if way == "named" else SYSTEM + STORY[:1]))
    assert cached(reply) == (reply["usage"]["prompt_tokens"] - 1 if way == "disabled" else boundary + 15) // 16 * 16


def test_a_failed_hint_never_fails_the_agent_nor_hides_its_own_error(cluster, caplog):
    client = cluster.openai.copy()
    with pytest.raises(ZeroDivisionError), drop_kv_cache_scope(client):
        client.chat.completions.create(model="m", messages=STORY, max_tokens=1)
        client.base_url = f"http://127.0.0.1:{free_port()}/v1"
        raise ZeroDivisionError
    assert "hint was not delivered" in caplog.text
