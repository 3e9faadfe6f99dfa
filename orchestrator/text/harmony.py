"""Harmony, the format of gpt-oss: messages with a channel and a recipient, between special tokens.

Baton writes it itself, so that calls and results come out as the model was trained on them whatever template a
checkpoint carries. The vocabulary is the checkpoint's own `tokenizer.json`, so nothing is downloaded.
"""

import json
import re
import secrets
from collections.abc import Iterator
from datetime import date

from baton.errors import BadRequest
from orchestrator.text.markers import MarkerScanner
from orchestrator.text.parts import Arguments, Call, Part, Reasoning, Text
from orchestrator.text.template import Json
from orchestrator.text.tool_calls import NAME
from orchestrator.text.typescript import declare

START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL = MARKERS = [
    f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call")
]
EFFORTS = {"none": "low", "minimal": "low", "low": "low", "medium": "medium", "high": "high", "xhigh": "high"}
IDENTITY = "You are ChatGPT, a large language model trained by OpenAI."


class HarmonyTemplate:
    source = " ".join(MARKERS)
    takes_tools = True

    def __init__(self) -> None:
        self.special_tokens: dict[str, str] = {}

    def render(
        self, messages: list[Json], tools: list[Json] | None, options: Json, *, add_generation_prompt: bool
    ) -> str:
        """System messages are the developer's: harmony's own system message is not the client's to write."""
        leading = next((index for index, each in enumerate(messages) if each["role"] != "system"), len(messages))
        sections = ["# Instructions", *(each["content"] for each in messages[:leading])] if leading else []
        if tools:
            declarations = (declare(tool["function"]) for tool in tools)
            sections += ["# Tools", "## functions", "namespace functions {", *declarations, "} // namespace functions"]
        developer = _message("developer", "\n\n".join(sections)) if sections else ""
        text = _message("system", _system(options, bool(tools))) + developer + "".join(_turns(messages[leading:]))
        return text + f"{START}assistant" if add_generation_prompt else text


def _system(options: Json, has_tools: bool) -> str:
    if not (effort := EFFORTS.get(str(options.get("reasoning_effort", "medium")))):
        raise BadRequest("reasoning_effort must be low, medium or high", param="reasoning_effort")
    return (
        f"{options.get('model_identity', IDENTITY)}\nKnowledge cutoff: 2024-06\nCurrent date: {date.today()}\n\n"
        f"Reasoning: {effort}\n\n"
        "# Valid channels: analysis, commentary, final. Channel must be included for every message."
    ) + "\nCalls to these tools must go to the commentary channel: 'functions'." * has_tools


def _turns(messages: list[Json]) -> Iterator[str]:
    """Reasoning is kept only since the last final answer, while the model is still at work with its tools."""
    answers = [index for index, each in enumerate(messages) if each["role"] == "assistant" and "tool_calls" not in each]
    names: dict[str | None, str] = {}
    for index, message in enumerate(messages):
        role, content = message["role"], message["content"]
        if role == "tool":
            if not (name := names.get(message.get("tool_call_id")) or names.get(None)):
                raise BadRequest("messages has a tool result that follows no tool call", param="messages")
            yield _message(f"functions.{name} to=assistant{CHANNEL}commentary", content)
        elif role != "assistant":
            yield _message("user" if role == "user" else "developer", content)
        elif "tool_calls" not in message:
            yield _message(f"assistant{CHANNEL}final", content)
        else:
            if message.get("reasoning_content") and not (answers and index < answers[-1]):
                yield _message(f"assistant{CHANNEL}analysis", message["reasoning_content"])
            if content:
                yield _message(f"assistant{CHANNEL}commentary", content)
            for call in message["tool_calls"]:
                name = names[call["id"]] = names[None] = _as_text(call["function"]["name"])
                arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
                yield _message(f"assistant to=functions.{name}{CHANNEL}commentary {CONSTRAIN}json", arguments, CALL)


def _message(header: str, content: str, end: str = END) -> str:
    return f"{START}{header}{MESSAGE}{_as_text(content)}{end}"


def _as_text(text: str) -> str:
    """A special token's spelling is broken up, so that no client's text can begin or end a message."""
    return re.sub(r"<(?=\|\w+\|>)", "<\u200b", text)


class HarmonyParser:
    """The analysis channel is reasoning, a message to a function is a call, and any other is text."""

    def __init__(self, *, within_answer: bool) -> None:
        self._header = ""
        self._kind: type[Text | Reasoning | Arguments] | None = Text if within_answer else None
        self._scanner = MarkerScanner([END, CALL])

    def feed(self, text: str) -> list[Part]:
        if not self._kind:
            return self._read_header(text)
        body = self._scanner.feed(text)
        parts: list[Part] = [self._kind(body)] if body else []
        if self._scanner.found:
            rest, self._kind, self._scanner = self._scanner.held, None, MarkerScanner([END, CALL])
            parts += self.feed(rest)
        return parts

    def finish(self) -> list[Part]:
        return [self._kind(self._scanner.held)] if self._kind and self._scanner.held else []

    def _read_header(self, text: str) -> list[Part]:
        self._header += text
        header, complete, rest = self._header.partition(MESSAGE)
        if not complete:
            if any(start.startswith(header[: len(start)]) for start in (START, CHANNEL, " to=")):
                return []
            header, rest = "", header  # The model has left the format, and what it says is not to be lost.
        call, self._header = re.search(rf"to=functions\.({NAME})", header), ""
        self._kind = Arguments if call else Reasoning if f"{CHANNEL}analysis" in header or "to=" in header else Text
        return [*([Call(f"call_{secrets.token_hex(12)}", call[1])] if call else []), *self.feed(rest)]
