"""Anthropic's Messages API, as a translation to and from a chat request."""

import json
import re
import secrets
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import pydantic_core
from pydantic import BeforeValidator, Field

from baton.errors import ApiError
from orchestrator.answer import Answer
from orchestrator.api import tokens
from orchestrator.api.wire import error_type, event
from orchestrator.choice import Delta
from orchestrator.content import Content, text_of
from orchestrator.fleet import Capacity
from orchestrator.intake import Intake
from orchestrator.prompts import Prompts
from orchestrator.schemas import MAX_MESSAGES, MAX_TOOLS, Body, ChatRequest, Items, StopStrings, ToolName
from orchestrator.text.parts import Arguments, Call, Part, Reasoning, Text, join
from orchestrator.text.template import Json

# Some clients put a line that differs in every request at the head of the system prompt, which would defeat all reuse.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
SAID = "text", "image"
SAME_FIELDS = (
    "stream",
    "temperature",
    "top_p",
    "top_k",
    "seed",
    "ignore_eos",
    "cache_salt",
    "prompt_cache_key",
    "priority",
)


class Block(Body):
    type: Literal["text", "image", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str = ""
    source: Json = {}
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: Content = ""


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        Items[Block],
        BeforeValidator(lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value),
    ]


class Tool(Body):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Json


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: str


class OutputConfig(Body):
    format: Json | None = None


class Conversation(Body):
    system: Content = ""
    messages: Annotated[Items[Turn], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] = []
    thinking: Thinking | None = None
    chat_template_kwargs: Json = {}

    def as_chat(self) -> Json:
        system = BILLING_LINE.sub("", text_of(self.system))
        messages = [{"role": "system", "content": system}] if system else []
        messages += [message for turn in self.messages for message in _as_messages(turn)]
        functions = [
            {"name": tool.name, "description": tool.description, "parameters": tool.input_schema} for tool in self.tools
        ]
        thinking = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        return {
            "messages": messages,
            "tools": [{"function": function} for function in functions],
            "continue_final_message": messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"],
            "chat_template_kwargs": thinking | self.chat_template_kwargs,
        }


class MessagesRequest(Conversation):
    max_tokens: Annotated[int, Field(ge=1)]
    stop_sequences: StopStrings = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    output_config: OutputConfig = OutputConfig()
    output_format: Json | None = None

    def as_chat(self) -> Json:
        choice = self.tool_choice
        kind = {"any": "required", "tool": "function"}.get(choice.type, choice.type)
        return super().as_chat() | {
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tool_choice": {"type": kind, "function": choice.name and {"name": choice.name}},
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "response_format": self.output_config.format or self.output_format,
        }


def _as_messages(turn: Turn) -> Iterator[Json]:
    def blocks(kind: str) -> list[Block]:
        return [block for block in turn.content if block.type == kind]

    for result in blocks("tool_result"):
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": result.content}
    said = [block.model_dump(include={"type", "text", "source"}) for block in turn.content if block.type in SAID]
    if said or not blocks("tool_result"):
        yield {
            "role": turn.role,
            "content": said,
            "reasoning_content": "".join(block.thinking for block in blocks("thinking")) or None,
            "tool_calls": [
                {"id": use.id, "function": {"name": use.name, "arguments": json.dumps(use.input)}}
                for use in blocks("tool_use")
            ],
        }


def count_tokens(fields: Json, prompts: Prompts, max_seq_len: int) -> Json:
    return {"input_tokens": tokens.tokenize(Conversation.parse(fields).as_chat(), prompts, max_seq_len)["count"]}


def anthropic_error(error: ApiError) -> Json:
    return {"type": "error", "error": {"type": error_type(error), "message": str(error)}}


class Messages:
    def __init__(self, fields: Json, model: str, intake: Intake, capacity: Capacity) -> None:
        request = ChatRequest.parse(
            {name: fields.get(name) for name in SAME_FIELDS} | MessagesRequest.parse(fields).as_chat()
        )
        self.id = f"msg_{secrets.token_hex(16)}"
        self.question = intake.chat(request, capacity, trim_max_tokens=True)
        self.streams = request.stream
        self._model = model
        self._begun = False
        self._index = -1
        self._open: type[Part] | None = None

    def events(self, answer: Answer, delta: Delta) -> Iterator[bytes]:
        if not self._begun:
            self._begun = True
            yield _event("message_start", message=self.whole(answer, [Delta(0)]))
        for part in join(delta.parts):
            if isinstance(part, Call) or type(part) is not self._open:
                yield from self._close_block()
                self._index, self._open = self._index + 1, Arguments if isinstance(part, Call) else type(part)
                yield _event("content_block_start", index=self._index, content_block=_empty_block(part))
            if not isinstance(part, Call):
                kind, field = _DELTAS[type(part)]
                yield _event("content_block_delta", index=self._index, delta={"type": kind, field: part.text})
        if delta.finish_reason:
            yield from self._close_block()
            yield _event("message_delta", delta=_ending(delta), usage=_usage(answer))

    def last_events(self, answer: Answer) -> Iterator[bytes]:
        yield _event("message_stop")

    def error_event(self, error: ApiError) -> bytes:
        return event(anthropic_error(error), "error")

    def whole(self, answer: Answer, choices: list[Delta]) -> Json:
        blocks: list[Json] = []
        for part in join(choices[0].parts):
            if isinstance(part, Arguments):  # They are partial if max_tokens cut them short.
                blocks[-1]["input"] = pydantic_core.from_json(part.text, allow_partial=True)
            else:
                blocks.append(
                    _empty_block(part) | ({} if isinstance(part, Call) else {_DELTAS[type(part)][1]: part.text})
                )
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self._model}
        return head | {"content": blocks, **_ending(choices[0]), "usage": _usage(answer)}

    def _close_block(self) -> Iterator[bytes]:
        if self._open:
            yield _event("content_block_stop", index=self._index)


_DELTAS: dict[type[Part], tuple[str, str]] = {
    Text: ("text_delta", "text"),
    Reasoning: ("thinking_delta", "thinking"),
    Arguments: ("input_json_delta", "partial_json"),
}


def _empty_block(part: Part) -> Json:
    if isinstance(part, Call):
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": {}}
    return (
        {"type": "text", "text": ""}
        if isinstance(part, Text)
        else {"type": "thinking", "thinking": "", "signature": ""}
    )


def _ending(delta: Delta) -> Json:
    reason = "stop_sequence" if delta.stop_string else STOP_REASONS.get(delta.finish_reason or "")
    return {"stop_reason": reason, "stop_sequence": delta.stop_string}


def _usage(answer: Answer) -> Json:
    """Here, unlike in OpenAI's, the input tokens do not include the cached ones."""
    prompt_tokens, cached_tokens, completion_tokens = answer.usage
    return {
        "input_tokens": prompt_tokens - cached_tokens,
        "cache_read_input_tokens": cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": completion_tokens,
    }


def _event(kind: str, **fields: Any) -> bytes:
    return event({"type": kind, **fields}, kind)
