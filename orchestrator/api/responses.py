"""OpenAI's Responses API, without stored state, as a translation to and from a chat request."""

import itertools
import secrets
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from baton.errors import ApiError, BadRequest
from orchestrator.answer import Answer
from orchestrator.api.wire import error_type, event
from orchestrator.choice import Delta
from orchestrator.content import Content, text_of
from orchestrator.fleet import Capacity
from orchestrator.intake import Intake
from orchestrator.schemas import MAX_MESSAGES, MAX_TOOLS, Body, ChatRequest, Function, Items
from orchestrator.text.parts import Arguments, Call, Part, Reasoning, Text, join
from orchestrator.text.template import Json

TEXT_EVENTS: dict[type[Part], str] = {
    Text: "output_text",
    Reasoning: "reasoning_text",
    Arguments: "function_call_arguments",
}
STATEFUL_FIELDS = "previous_response_id", "conversation", "prompt", "background"
SAME_FIELDS = (
    *("stream", "temperature", "top_p", "parallel_tool_calls"),
    *("top_k", "min_p", "seed", "ignore_eos", "cache_salt", "prompt_cache_key", "priority", "chat_template_kwargs"),
)


class Item(Body):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Content = ""
    call_id: str = ""
    name: str = ""
    arguments: str = "{}"
    output: Content = ""


class Tool(Function):
    type: Literal["function"]


class TextOptions(Body):
    format: Json = {"type": "text"}


class ResponsesRequest(Body):
    instructions: str | None = None
    input: Annotated[
        Items[Item],
        Field(min_length=1, max_length=MAX_MESSAGES),
        BeforeValidator(lambda value: [{"content": value}] if isinstance(value, str) else value),
    ]
    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: str | Json = "auto"
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    text: TextOptions = TextOptions()
    reasoning: Json = {}

    def as_chat(self) -> Json:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for from_model, run in itertools.groupby(self.input, _from_model):
            items = list(run)
            messages += [_assistant_message(items)] if from_model else map(_other_message, items)
        choice = self.tool_choice
        return {
            "messages": messages,
            "tools": [{"function": tool.model_dump()} for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else {"type": choice.get("type"), "function": choice},
            "max_tokens": self.max_output_tokens,
            "response_format": self.text.format,
            "reasoning_effort": self.reasoning.get("effort"),
        }


def _from_model(item: Item) -> bool:
    return item.type in ("reasoning", "function_call") or item.role == "assistant"


def _assistant_message(items: list[Item]) -> Json:
    """One turn's reasoning, text and calls are separate items here, and one message in a chat."""
    calls = [item for item in items if item.type == "function_call"]
    return {
        "role": "assistant",
        "content": [item.content for item in items if item.type == "message"],
        "reasoning_content": "".join(text_of(item.content) for item in items if item.type == "reasoning") or None,
        "tool_calls": [
            {"id": call.call_id, "function": {"name": call.name, "arguments": call.arguments}} for call in calls
        ],
    }


def _other_message(item: Item) -> Json:
    if item.type == "function_call_output":
        return {"role": "tool", "tool_call_id": item.call_id, "content": item.output}
    return {"role": item.role, "content": item.content}


class Response:
    """Builds its output items as it words their events, and words a whole answer by dropping the events."""

    def __init__(self, fields: Json, model: str, intake: Intake, capacity: Capacity) -> None:
        for name in filter(fields.get, STATEFUL_FIELDS):
            raise BadRequest(f"{name} is not supported: nothing is stored, so send the whole conversation", param=name)
        own = ResponsesRequest.parse(fields)
        request = ChatRequest.parse({name: fields.get(name) for name in SAME_FIELDS} | own.as_chat())
        self.id = f"resp_{secrets.token_hex(16)}"
        self.question = intake.chat(request, capacity, trim_max_tokens=True)
        self.streams = request.stream
        self._output: list[Json] = []
        self._response: Json = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self._output,
            "instructions": own.instructions,
            "max_output_tokens": own.max_output_tokens,
            "parallel_tool_calls": request.parallel_tool_calls,
            "tool_choice": own.tool_choice,
            "tools": [tool.model_dump() for tool in own.tools],
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
        }
        self._sent = 0
        self._open: type[Part] | None = None
        self._texts: list[str] = []

    def events(self, answer: Answer, delta: Delta) -> Iterator[bytes]:
        if not self._sent:
            yield self._event("created", response=self._response)
            yield self._event("in_progress", response=self._response)
        for part in join(delta.parts):
            if isinstance(part, Call) or type(part) is not self._open:
                yield from self._close_item("completed")
                yield from self._open_item(part)
            if not isinstance(part, Call):
                self._texts.append(part.text)
                yield self._text_event("delta", delta=part.text)
        if delta.finish_reason:
            status = "incomplete" if delta.finish_reason == "length" else "completed"
            yield from self._close_item(status)
            details = {"reason": "max_output_tokens"} if status == "incomplete" else None
            self._response |= {"status": status, "incomplete_details": details, "usage": _usage(answer)}

    def last_events(self, answer: Answer) -> Iterator[bytes]:
        yield self._event(self._response["status"], response=self._response)

    def error_event(self, error: ApiError) -> bytes:
        self._response |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        details = {"code": error_type(error), "message": str(error), "param": error.param}
        failed = self._event("failed", response=self._response)
        return failed + event({"type": "error", "sequence_number": self._sent, **details, "error": details}, "error")

    def whole(self, answer: Answer, choices: list[Delta]) -> Json:
        list(self.events(answer, choices[0]))
        return self._response

    def _open_item(self, part: Part) -> Iterator[bytes]:
        self._open, self._texts = Arguments if isinstance(part, Call) else type(part), []
        item: Json
        if isinstance(part, Call):
            item = {"type": "function_call", "call_id": part.id, "name": part.name, "arguments": ""}
        else:
            item = (
                {"type": "message", "role": "assistant"}
                if isinstance(part, Text)
                else {"type": "reasoning", "summary": []}
            )
            item["content"] = []
        self._output.append({"id": f"item_{secrets.token_hex(12)}", **item, "status": "in_progress"})
        yield self._event("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])
        if not isinstance(part, Call):
            yield self._event("content_part.added", **self._place(), part=self._content(""))

    def _close_item(self, status: str) -> Iterator[bytes]:
        if not self._open:
            return
        item, text = self._output[-1], "".join(self._texts)
        if self._open is Arguments:
            item["arguments"] = text
            yield self._text_event("done", name=item["name"], arguments=text)
        else:
            item["content"] = [self._content(text)]
            yield self._text_event("done", text=text)
            yield self._event("content_part.done", **self._place(), part=self._content(text))
        item["status"] = status
        yield self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _content(self, text: str) -> Json:
        if self._open is Text:
            return {"type": "output_text", "text": text, "annotations": []}
        return {"type": "reasoning_text", "text": text}

    def _place(self) -> Json:
        return {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1, "content_index": 0}

    def _text_event(self, stage: str, **fields: Any) -> bytes:
        kind = TEXT_EVENTS[self._open or Text]
        return self._event(
            f"{kind}.{stage}", **self._place(), **fields, **({"logprobs": []} if self._open is Text else {})
        )

    def _event(self, kind: str, **fields: Any) -> bytes:
        self._sent += 1
        return event({"type": f"response.{kind}", "sequence_number": self._sent - 1, **fields}, f"response.{kind}")


def _usage(answer: Answer) -> Json:
    prompt_tokens, cached_tokens, completion_tokens = answer.usage
    return {
        "input_tokens": prompt_tokens,
        "input_tokens_details": {"cached_tokens": cached_tokens},
        "output_tokens": completion_tokens,
        "output_tokens_details": {"reasoning_tokens": answer.choices[0].reasoning_tokens},
        "total_tokens": prompt_tokens + completion_tokens,
    }
