"""gpt-oss's format. The tokenizer is a stand-in, with a token for each byte and harmony's special ones."""

import json
from datetime import date

import jsonschema
import pytest

from orchestrator.text.harmony import MARKERS, HarmonyParser
from orchestrator.text.parts import Arguments, Call, Reasoning, Text, join
from tests import models
from tests.cluster import Cluster, at_once
from tests.test_cluster.test_families import GPT_OSS

CITY = {"type": "string", "enum": ["Oslo", "Lima"], "description": "Where"}
SCHEMA = {"type": "object", "properties": {"city": CITY}, "required": ["city"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks it up", "parameters": SCHEMA}}]
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi <|end|>"},
    {"role": "assistant", "content": "Hello.", "reasoning_content": "A greeting."},
    {"role": "user", "content": "Is it cold?"},
    {"role": "assistant", "content": None, "reasoning_content": "Ask.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "-3"},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tokenizer = models.byte_tokenizer([*MARKERS, "<|return|>"])
    settings = GPT_OSS | {"eos_token_id": tokenizer.token_to_id("<|return|>")}
    models.build(folder := tmp_path_factory.mktemp("gpt-oss"), "GptOss", tokenizer, template=None, **settings)
    return folder


@pytest.fixture(scope="module")
def harmony(folder):
    with Cluster(folder) as cluster:
        yield cluster


def text_of(api, body):
    return api.ok("/detokenize", api.ok("/tokenize", body))["prompt"]


def token(api, text):
    return api.ok("/tokenize", {"prompt": text})["tokens"][0]


def test_a_conversation_is_rendered_with_only_the_reasoning_that_is_still_at_work(harmony):
    assert text_of(harmony, {"messages": HISTORY, "tools": TOOLS, "reasoning_effort": "high"}) == (
        "<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\n"
        f"Knowledge cutoff: 2024-06\nCurrent date: {date.today()}\n\nReasoning: high\n\n"
        "# Valid channels: analysis, commentary, final. Channel must be included for every message.\n"
        "Calls to these tools must go to the commentary channel: 'functions'.<|end|>"
        "<|start|>developer<|message|># Instructions\n\nBe brief.\n\n# Tools\n\n## functions\n\n"
        "namespace functions {\n\n"
        '// Looks it up\ntype weather = (_: {\n// Where\ncity: "Oslo" | "Lima",\n}) => any;\n\n'
        "} // namespace functions<|end|>"
        "<|start|>user<|message|>Hi <\u200b|end|><|end|>"
        "<|start|>assistant<|channel|>final<|message|>Hello.<|end|>"
        "<|start|>user<|message|>Is it cold?<|end|>"
        "<|start|>assistant<|channel|>analysis<|message|>Ask.<|end|>"
        "<|start|>assistant to=functions.weather<|channel|>commentary <|constrain|>json<|message|>"
        '{"city": "Oslo"}<|call|>'
        "<|start|>functions.weather to=assistant<|channel|>commentary<|message|>-3<|end|>"
        "<|start|>assistant"
    )


@pytest.mark.parametrize("size", [1, 3, 500])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "<|channel|>analysis<|message|>a < b<|end|><|start|>assistant<|channel|>final<|message|>Yes <",
            [Reasoning("a < b"), Text("Yes <")],
        ),
        (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.a.b <|constrain|>json<|message|>{}",
            [Text("Wait."), Call("", "a.b"), Arguments("{}")],
        ),
        (" to=functions.f<|channel|>commentary json<|message|>{}<|call|>", [Call("", "f"), Arguments("{}")]),
        ("<|channel|>analy", []),
        ("No header at all", [Text("No header at all")]),
    ],
)
def test_an_answer_is_read_the_same_however_it_arrives(text, expected, size):
    parser = HarmonyParser(within_answer=False)
    parts = [part for at in range(0, len(text), size) for part in parser.feed(text[at : at + size])] + parser.finish()
    assert [part._replace(id="") if isinstance(part, Call) else part for part in join(parts)] == expected


def test_reasoning_calls_and_guided_answers_come_apart(harmony):
    bias, messages = {token(harmony, "<|end|>"): 5}, []
    form = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    for seed in range(12):
        fields = {"temperature": 1, "seed": seed, "logit_bias": bias, "max_tokens": 600}
        (call,) = harmony.chat("Hi", tools=TOOLS, tool_choice="required", **fields)["choices"]
        (answer,) = harmony.chat("Hi", response_format=form, **fields)["choices"]
        assert (call["finish_reason"], answer["finish_reason"]) == ("tool_calls", "stop")
        (function,) = [each["function"] for each in call["message"]["tool_calls"]]
        assert function["name"] == "weather"
        jsonschema.validate(json.loads(function["arguments"]), SCHEMA)
        jsonschema.validate(json.loads(answer["message"]["content"]), SCHEMA)
        messages += [call["message"], answer["message"]]
    assert any(each.get("reasoning_content") for each in messages) and "<|" not in json.dumps(messages)


def test_stripping_history_changes_no_answer_through_a_preemption(harmony, folder):
    def ask(api, seed):
        fields = {"temperature": 1, "seed": seed, "ignore_eos": True, "return_token_ids": True, "cache_salt": str(seed)}
        return api.chat(HISTORY, max_tokens=120, **fields)["choices"][0]["token_ids"]

    pool = {"max_tokens": (harmony.ok("/tokenize", {"messages": HISTORY})["count"] + 130) * 3 // 2}
    with Cluster(folder, gen_strip_message_history=True, generation={"kv_cache_config": pool}) as cluster:
        cluster.gather_before_decoding(3)
        assert at_once(lambda seed: ask(cluster, seed), range(3)) == [ask(harmony, seed) for seed in range(3)]
        assert cluster.metric("baton_preemptions_total")


def test_truncation_keeps_exactly_the_retained_messages_tokens(harmony):
    body = {"messages": HISTORY, "tools": TOOLS, "cache_salt": "truncated"}
    harmony.chat(HISTORY, max_tokens=2, **body)
    harmony.audit()
    reply = harmony.ok("/_control/kv_cache/truncate", body | {"messages_to_retain": HISTORY[:3]})
    kept = harmony.ok("/detokenize", {"tokens": harmony.ok("/tokenize", body)["tokens"][: reply["boundary_tokens"]]})
    assert kept["prompt"].endswith("Hello.<|end|>") and reply["freed_blocks"]
    again = harmony.chat(HISTORY, max_tokens=2, **body)["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert again == -(-reply["boundary_tokens"] // 16) * 16
