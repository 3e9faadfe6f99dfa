import itertools
import json

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, normalizers, processors
from tokenizers import models as pieces

from baton.checkpoint import Checkpoint
from baton.config.schema import Config
from orchestrator.prompts import Prompts
from orchestrator.schemas import Conversation
from orchestrator.text import tool_calls
from orchestrator.text.markers import MarkerScanner
from orchestrator.text.parts import Arguments, Call, PlainText, Reasoning, Text, join
from orchestrator.text.reasoning import ReasoningParser, Thinking
from orchestrator.text.tokenizer import Detokenizer, Tokenizer
from tests import models

FORMATS = [tool_calls.HERMES, tool_calls.LLAMA3, tool_calls.MISTRAL, tool_calls.MISTRAL_ARGS]


def cut(text, size):
    return [text[at : at + size] for at in range(0, len(text), size)]


def parse(parser, text, size):
    parts = join([part for piece in cut(text, size) for part in parser.feed(piece)] + parser.finish())
    return [part._replace(id="") if isinstance(part, Call) else part for part in parts]


@given(st.text("ab", max_size=20), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3), st.integers(1, 5))
def test_text_is_cut_at_the_first_marker_to_be_complete_however_it_arrives(text, markers, size):
    scanner, shown = MarkerScanner(markers), ""
    for piece in itertools.takewhile(lambda _: not scanner.found, cut(text, size)):
        shown += scanner.feed(piece)
    ends = [text[:end] for end in range(len(text) + 1) if text[:end].endswith(tuple(markers))]
    assert shown + (scanner.found or scanner.held) == (ends[0] if ends else text)


@pytest.mark.parametrize("size", [1, 3, 20, 1000])
@pytest.mark.parametrize("form", FORMATS)
def test_calls_parse_the_same_at_any_chunk_size(form, size):
    tricky = json.dumps({"code": 'if (x) { return "}\\"; } </tool_call>', "nested": {"name": "f", "list": [{}]}})
    preamble = "" if form.only_at_start else "Let me look. \n"
    text = preamble + tool_calls.write_calls(form, [("run.it", tricky), ("now", "{}")])
    expected = [Text("Let me look.")] * bool(preamble) + [
        Call("", "run.it"),
        Arguments(tricky),
        Call("", "now"),
        Arguments("{}"),
    ]
    assert parse(tool_calls.ToolCallParser(form, only_at_start=form.only_at_start), text, size) == expected


@pytest.mark.parametrize("text", ["a <tool_ca", "trailing space ", '{"na', 'It is {"name": "Ada"}', "[TOOL"])
@pytest.mark.parametrize("form", FORMATS)
def test_text_that_only_looks_like_a_call_stays_whole(form, text):
    assert parse(tool_calls.ToolCallParser(form, only_at_start=form.only_at_start), text, 1) == [Text(text)]


@pytest.mark.parametrize("size", [1, 4, 100])
@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        (Thinking.OPTIONAL, "<think>a < b</think>\n\nYes\n", [Reasoning("a < b"), Text("Yes\n")]),
        (Thinking.OPTIONAL, "<thin air <think>", [Text("<thin air <think>")]),
        (Thinking.OPTIONAL, "<thi", [Text("<thi")]),
        (Thinking.BEGUN, "cut short </thi", [Reasoning("cut short </thi")]),
    ],
)
def test_reasoning_is_taken_off_the_front(thinking, text, expected, size):
    assert parse(ReasoningParser(thinking, PlainText()), text, size) == expected


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """Like Llama 2's: spaces are `▁`, the first is dropped, rare characters are bytes, and BOS is added."""
    vocab = ["<s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Backend(pieces.BPE({piece: index for index, piece in enumerate(vocab)}, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    backend.add_special_tokens(["<s>"])
    folder = tmp_path_factory.mktemp("sentencepiece")
    backend.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"vocab_size": len(vocab)}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": {"content": "<s>"}}))
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    return Checkpoint(folder)


@pytest.fixture(scope="module", params=["byte level", "sentencepiece"])
def tokenizer(request, tiny, sentencepiece):
    return Tokenizer(sentencepiece if request.param == "sentencepiece" else Checkpoint(tiny))


def detokenize(tokenizer, tokens, context=()):
    detokenizer = Detokenizer(tokenizer, context, skip_special_tokens=True, shown={})
    return "".join(map(detokenizer.feed, tokens)) + detokenizer.finish()


@given(st.text("ab é你🙂\n", min_size=1), st.text("ab é你🙂\n"))
def test_a_completion_continues_its_prompt_with_no_character_lost(tokenizer, prompt, completion):
    context, whole = (
        tokenizer.encode(text, add_special_tokens=True) for text in (prompt + "b", prompt + "b" + completion)
    )
    assert detokenize(tokenizer, whole[len(context) :], context) == completion
    assert b"".join(map(tokenizer.token_bytes, whole[len(context) :])) == completion.encode()


@given(st.lists(st.integers(0, 258), max_size=200), st.lists(st.integers(0, 258), max_size=5))
def test_any_tokens_detokenise_and_the_end_is_never_half_a_character(tokenizer, tokens, context):
    ending = tokenizer.encode("b b🙂", add_special_tokens=False)[:-1]
    assert detokenize(tokenizer, tokens + ending, context).endswith(" b")


def test_a_template_and_a_tokenizer_that_both_add_bos_give_one(sentencepiece):
    prompts = Prompts(Config(), sentencepiece)
    conversation = Conversation.parse({"messages": [{"role": "user", "content": "a"}]})
    assert list(prompts.of_conversation(conversation, limit=100, block_size=16).tokens) == [0, 4]


@pytest.mark.parametrize("continues", [False, True])
def test_a_template_renders_as_in_transformers(tmp_path, continues):
    template = """{%- if tools %}{{ tools | tojson(indent=1) }}{% endif %}
    {% for m in messages %}
        {% if m.role == 'system' and quiet %}{% continue %}{% endif %}
    {{ m.role }}{{ m.name }}: {% generation %}{{ m.content }}{% endgeneration %}{{ bos_token }}
    {% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}
    {% endfor %}{% if add_generation_prompt %}Go{% endif %}"""
    models.build(tmp_path, template=template)
    tools = [
        {"type": "function", "function": {"name": "f", "description": "<é & ü>", "parameters": {"type": "object"}}}
    ]
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"city": "Zürich"}}}
    messages = [
        {"role": "system", "content": "{{ 7 * 7 }}"},
        {"role": "user", "name": "ada", "content": "{{ 7 * 7 }}"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "assistant", "content": "So"},
    ]
    expected = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path).apply_chat_template(
        messages,
        tools,
        tokenize=False,
        add_generation_prompt=not continues,
        continue_final_message=continues,
        quiet=True,
    )
    call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    fields = {
        "messages": messages,
        "tools": tools,
        "continue_final_message": continues,
        "chat_template_kwargs": {"quiet": True},
    }
    assert Prompts(Config(), Checkpoint(tmp_path)).render(Conversation.parse(fields)) == expected
