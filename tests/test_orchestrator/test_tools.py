"""Tool calls and reasoning in each family's format, and agents' tool loops through each API's stock client."""

import json

import anthropic
import jsonschema
import openai
import pytest

from tests import models
from tests.cluster import Cluster

WEATHER = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
SCHEMAS = {"weather": WEATHER, "time": {"type": "object", "maxProperties": 0}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "The weather in a city", "parameters": WEATHER},
    },
    {"type": "function", "function": {"name": "time"}},
]
QUESTION = [{"role": "user", "content": "What is the weather in Oslo?"}]


def template(marker):
    turns = models.CHATML.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}")
    return "{{ tools | tojson }}{# " + marker + " #}" + turns + "{{ opening }}"


# The tokenizer's special and added tokens, what marks the template, what begins a call, and what begins a further one.
FAMILIES = {
    "hermes": ((), ("<tool_call>", "</tool_call>", "<think>", "</think>"), "<tool_call> </think>", "<tool_call>", "\n"),
    "llama3": (("<|python_tag|>",), (), "ipython", "<|python_tag|>", ";"),
    "mistral": (("[TOOL_CALLS]",), (), "[TOOL_CALLS]", "[TOOL_CALLS]", ","),
    "mistral with [ARGS]": (("[TOOL_CALLS]", "[ARGS]"), (), "[TOOL_CALLS] [ARGS]", "[TOOL_CALLS]", "[TOOL_CALLS]"),
}


def serve(folder, name):
    special, added, marker, *_ = FAMILIES[name]
    models.build(folder, tokenizer=models.byte_tokenizer(special, added), template=template(marker))
    return Cluster(folder)


def favour(cluster, text, amount=100):
    return dict.fromkeys(cluster.ok("/tokenize", {"prompt": text})["tokens"], amount)


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    with serve(tmp_path_factory.mktemp("family"), request.param) as cluster:
        cluster.begins, cluster.continues = FAMILIES[request.param][3:]
        yield cluster


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("thinker"), "hermes") as cluster:
        yield cluster


def ask(cluster, **fields):
    """The choice, which the stock client must put together from a stream just as it comes whole."""
    extra = {"chat_template_kwargs": fields.pop("template", {"opening": "</think>"})}
    options = {
        "model": "m",
        "messages": QUESTION,
        "tools": TOOLS,
        "max_tokens": 400,
        "seed": 0,
        "extra_body": extra,
    } | fields
    (whole,) = cluster.openai.chat.completions.create(**options).choices
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in cluster.openai.chat.completions.create(**options, stream=True):
        state.handle_chunk(chunk)
    (streamed,) = state.current_completion_snapshot.choices

    def essence(choice):
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
        assert len({call.id for call in choice.message.tool_calls or []}) == len(calls)
        return (
            choice.message.content or "",
            getattr(choice.message, "reasoning_content", None),
            calls,
            choice.finish_reason,
        )

    assert essence(streamed) == essence(whole)
    return essence(whole)


def test_required_calls_are_held_to_their_schemas(family):
    seen = []
    for seed in range(12):
        content, _, calls, reason = ask(family, tool_choice="required", temperature=10, seed=seed, max_tokens=1000)
        assert (content, reason) == ("", "tool_calls")
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), SCHEMAS[name])
        seen.append(calls)
    assert any(len(calls) > 1 for calls in seen)
    assert any(("time", "{}") in calls for calls in seen)


def test_a_named_or_lone_call_is_the_only_one(family):
    eager = favour(family, family.continues)
    assert ask(family, tool_choice=TOOLS[1], logit_bias=eager)[2:] == ([("time", "{}")], "tool_calls")
    assert len(ask(family, tool_choice="required", parallel_tool_calls=False, logit_bias=eager)[2]) == 1


def test_under_auto_the_model_decides_and_under_none_it_cannot_call(family):
    calling, talking = favour(family, family.begins), favour(family, "x")
    assert ask(family, logit_bias=calling, parallel_tool_calls=False)[3] == "tool_calls"
    assert ask(family, logit_bias=talking, max_tokens=5) == ("xxxxx", None, [], "length")
    assert ask(family, logit_bias=calling, tool_choice="none", max_tokens=5)[2:] == ([], "length")


def test_a_call_that_is_cut_short_ends_with_length(family):
    whole = family.chat(QUESTION, tools=TOOLS, tool_choice=TOOLS[0], chat_template_kwargs={"opening": "</think>"})
    *_, ((name, arguments),), reason = ask(
        family, tool_choice=TOOLS[0], temperature=0, max_tokens=whole["usage"]["completion_tokens"] - 8
    )
    assert (name, arguments.startswith('{"c'), arguments.endswith("}"), reason) == ("weather", True, False, "length")


def test_tools_and_a_response_format_allow_either(family):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": 7}}}
    assert ask(family, response_format=form, logit_bias=favour(family, "7")) == ("7", None, [], "stop")
    assert (
        ask(family, response_format=form, logit_bias=favour(family, family.begins), parallel_tool_calls=False)[3]
        == "tool_calls"
    )


def test_a_template_without_tools_gets_them_in_its_system_message(cluster):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
    results = [{"role": "tool", "tool_call_id": "1", "content": text} for text in ("Snow", "Wind")]
    messages = [
        {"role": "system", "content": "Be brief."},
        *QUESTION,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        *results,
    ]
    prompt = cluster.ok("/detokenize", cluster.ok("/tokenize", {"messages": messages, "tools": TOOLS}))["prompt"]
    system, _, assistant, results, _ = prompt.split("<|im_start|>")[1:]
    assert system.startswith("system\nBe brief.") and json.dumps(TOOLS[0]) in system
    assert (
        assistant
        == 'assistant\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>\n'
    )
    assert (
        results == "user\n<tool_response>\nSnow\n</tool_response>\n<tool_response>\nWind\n</tool_response><|im_end|>\n"
    )


def test_a_trigger_that_is_ordinary_text_starts_a_call_under_auto(tiny):
    from baton.checkpoint import Checkpoint
    from baton.grammar import GrammarCompiler
    from orchestrator.text.grammars import Calls, GrammarWriter
    from orchestrator.text.reasoning import Thinking
    from orchestrator.text.tool_calls import HERMES

    writer, compiler = GrammarWriter({}), GrammarCompiler(Checkpoint(tiny))
    source = writer.finish(
        writer.tool_calls(Calls(HERMES, SCHEMAS, required=False, parallel=True), None), Thinking.NEVER
    )

    def choices_after(text):
        return int.from_bytes(compiler.compile(source).allowed(compiler.tokenizer.tokenize_str(text))).bit_count()

    assert choices_after("Let me <tool_call") > 100
    assert choices_after("Let me <tool_call>") == 1
    assert choices_after('Let me <tool_call>\n{"name": "') == 2


def test_reasoning_is_free_and_the_grammar_starts_after_it(thinker):
    bias = favour(thinker, "<think>", 100) | favour(thinker, "x", 60) | favour(thinker, "</think>", 50)
    options = {"logit_bias": bias, "frequency_penalty": 2, "temperature": 0, "tools": None, "template": {}}
    content, reasoning, _, reason = ask(thinker, **options, response_format={"type": "regex", "regex": "yes|no"})
    assert (content in ("yes", "no"), set(reasoning), reason) == (True, {"x"}, "stop")
    _, reasoning, calls, _ = ask(
        thinker, **options | {"tools": TOOLS, "template": {"opening": "<think>\n"}}, tool_choice=TOOLS[1]
    )
    assert (set(reasoning), calls) == ({"x"}, [("time", "{}")])


def test_a_tool_loop_through_the_anthropic_client(smol):
    client = anthropic.Anthropic(base_url=smol.url, api_key="none", max_retries=0)
    tools = [
        {
            "name": "weather",
            "description": "The weather in a city",
            "input_schema": WEATHER,
            "cache_control": {"type": "ephemeral"},
        }
    ]
    shared = {
        "model": "m",
        "tools": tools,
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cch=1;"},
            {"type": "text", "text": "Be brief."},
        ],
    }
    options = shared | {"max_tokens": 16_000, "extra_body": {"temperature": 0}}
    with client.messages.stream(
        **options, messages=QUESTION, tool_choice={"type": "tool", "name": "weather"}
    ) as stream:
        first = stream.get_final_message()
    (use,) = first.content
    assert (use.type, use.name, use.input, first.stop_reason) == ("tool_use", "weather", {"city": "Oslo"}, "tool_use")

    result = {"type": "tool_result", "tool_use_id": use.id, "content": [{"type": "text", "text": "Snow"}]}
    messages = [*QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    options["system"][0]["text"] = "x-anthropic-billing-header: cch=2;"
    second = client.messages.create(**options | {"max_tokens": 12}, messages=messages, tool_choice={"type": "none"})
    call = {"id": use.id, "function": {"name": "weather", "arguments": json.dumps(use.input)}}
    as_chat = [
        {"role": "system", "content": "Be brief."},
        *QUESTION,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "Snow"},
    ]
    same = smol.chat(as_chat, tools=TOOLS[:1], tool_choice="none", max_tokens=12)
    assert second.content[0].text == same["choices"][0]["message"]["content"]
    counted = client.messages.count_tokens(**shared, messages=messages).input_tokens
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == counted == same["usage"]["prompt_tokens"]
    assert second.usage.cache_read_input_tokens > 64


def test_messages_has_prefill_stop_sequences_and_its_own_errors(smol):
    client = anthropic.Anthropic(base_url=smol.url, api_key="none", max_retries=0)
    messages = [{"role": "user", "content": "Count to ten."}, {"role": "assistant", "content": "1, 2, 3,"}]
    reply = client.messages.create(
        model="m", max_tokens=30, messages=messages, stop_sequences=["6"], extra_body={"temperature": 0}
    )
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (" 4, 5, ", "stop_sequence", "6")
    with pytest.raises(anthropic.BadRequestError, match="max_tokens") as refusal:
        client.messages.create(model="m", max_tokens=0, messages=messages)
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_a_tool_loop_through_the_responses_client(smol):
    tools = [{"type": "function", **TOOLS[0]["function"], "strict": False}]
    options = {"model": "m", "tools": tools, "instructions": "Be brief.", "temperature": 0, "store": False}
    with smol.openai.responses.stream(
        **options, input=QUESTION, tool_choice={"type": "function", "name": "weather"}
    ) as stream:
        events = list(stream)
        (call,) = stream.get_final_response().output
    assert (call.type, call.name, json.loads(call.arguments)) == ("function_call", "weather", {"city": "Oslo"})
    assert "".join(event.delta for event in events if event.type.endswith("arguments.delta")) == call.arguments
    assert [event.sequence_number for event in events] == list(range(len(events)))

    items = [
        *QUESTION,
        call.model_dump(exclude={"parsed_arguments"}),
        {"type": "function_call_output", "call_id": call.call_id, "output": "Snow"},
    ]
    options |= {"input": items, "tool_choice": "none", "max_output_tokens": 5}
    whole, events = smol.openai.responses.create(**options), list(smol.openai.responses.create(**options, stream=True))
    assert (
        "".join(event.delta for event in events if event.type == "response.output_text.delta")
        == whole.output_text
        != ""
    )
    assert (events[-1].type, whole.incomplete_details.reason, whole.usage.output_tokens) == (
        "response.incomplete",
        "max_output_tokens",
        5,
    )
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        smol.openai.responses.create(model="m", input="Hi", previous_response_id=whole.id)


def test_reasoning_has_its_own_block_and_item(thinker):
    extra = {"chat_template_kwargs": {"opening": "<think>"}, "seed": 0, "temperature": 100}
    form = {"format": {"type": "json_schema", "name": "x", "schema": {"const": 7}}}
    with thinker.openai.responses.stream(model="m", input="Hi", text=form, extra_body=extra) as stream:
        response = stream.get_final_response()
    assert ([item.type for item in response.output], response.output_text) == (["reasoning", "message"], "7")
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens

    client = anthropic.Anthropic(base_url=thinker.url, api_key="none", max_retries=0)
    with client.messages.stream(
        model="m", max_tokens=2000, messages=[{"role": "user", "content": "Hi"}], output_config=form, extra_body=extra
    ) as stream:
        thought, text = stream.get_final_message().content
    assert (thought.thinking, text.text) == (response.output[0].content[0].text, "7")
