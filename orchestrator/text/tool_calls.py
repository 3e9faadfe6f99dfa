"""How each family of models writes a tool call, and a parser for all of them.

Whenever tools are offered, a grammar holds the model to the format. So the parser meets only well-formed calls.
"""

import hashlib
import json
import re
import secrets
from dataclasses import dataclass

from baton.config.schema import ToolParser
from orchestrator.text.markers import MarkerScanner
from orchestrator.text.parts import Arguments, Call, Part, Text
from orchestrator.text.template import Json, Template

NAME = r"[A-Za-z0-9_.:-]{1,128}"


@dataclass(frozen=True)
class ToolFormat:
    """Calls read: trigger, head, NAME, middle, ARGUMENTS, tail; then separator, NAME and so on; then end."""

    trigger: str
    head: str
    middle: str
    tail: str
    separator: str
    end: str = ""
    preface: str = ""
    """A special token that may come before the trigger."""
    only_at_start: bool = False
    """Whether the trigger is so ordinary that it counts only at the very start of an answer."""
    short_ids: bool = False
    """Whether the template insists on call ids of nine letters and digits."""


HERMES = ToolFormat("<tool_call>", '\n{"name": "', '", "arguments": ', "}\n</tool_call>", '\n<tool_call>\n{"name": "')
LLAMA3 = ToolFormat(
    '{"name": "', "", '", "parameters": ', "}", '; {"name": "', preface="<|python_tag|>", only_at_start=True
)
MISTRAL = ToolFormat("[TOOL_CALLS]", '[{"name": "', '", "arguments": ', "}", ', {"name": "', "]", short_ids=True)
MISTRAL_ARGS = ToolFormat("[TOOL_CALLS]", "", "[ARGS]", "", "[TOOL_CALLS]", short_ids=True)


def choose_format(asked: ToolParser, template: Template) -> ToolFormat:
    source = template.source if template.takes_tools else ""
    if asked == "mistral" or (asked == "auto" and "[TOOL_CALLS]" in source):
        return MISTRAL_ARGS if "[ARGS]" in source else MISTRAL
    if asked == "llama3" or (asked == "auto" and "ipython" in source and HERMES.trigger not in source):
        return LLAMA3
    return HERMES


def write_calls(form: ToolFormat, calls: list[tuple[str, str]]) -> str:
    """`calls` has names and JSON arguments."""
    bodies = (name + form.middle + arguments + form.tail for name, arguments in calls)
    return form.trigger + form.head + form.separator.join(bodies) + form.end


def spell_out_tools(messages: list[Json], tools: list[Json] | None, form: ToolFormat) -> list[Json]:
    """For a template that knows nothing of tools: the same conversation as plain system, user and assistant text."""
    plain: list[Json] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if calls := [call["function"] for call in message.get("tool_calls", [])]:
            text = write_calls(
                form, [(call["name"], json.dumps(call["arguments"], ensure_ascii=False)) for call in calls]
            )
            plain.append({"role": "assistant", "content": "\n".join(filter(None, [message["content"], text]))})
        elif message["role"] == "tool":
            earlier = plain.pop()["content"] + "\n" if before.get("role") == "tool" else ""
            plain.append(
                {"role": "user", "content": f"{earlier}<tool_response>\n{message['content']}\n</tool_response>"}
            )
        else:
            plain.append(message)
    if not tools:
        return plain
    system = plain.pop(0)["content"] + "\n\n" if plain and plain[0]["role"] == "system" else ""
    listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    example = write_calls(form, [("NAME", "{ARGUMENTS}")])
    system += f"You can call these tools:\n<tools>\n{listing}\n</tools>\n\nTo call one, write:\n{example}"
    return [{"role": "system", "content": system}, *plain]


def short_id(call_id: str) -> str:
    return call_id if re.fullmatch("[A-Za-z0-9]{9}", call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]


class ToolCallParser:
    def __init__(self, form: ToolFormat, *, only_at_start: bool) -> None:
        self._form = form
        self._scanner = MarkerScanner([form.trigger])
        self._buffer = ""
        self._state = self._start if only_at_start else self._text
        self._depth, self._in_string, self._escaped = 0, False, False

    def feed(self, text: str) -> list[Part]:
        return self._state(text)

    def finish(self) -> list[Part]:
        held = self._buffer + self._scanner.held if self._state in (self._start, self._text) else ""
        return [Text(held)] if held else []

    def _start(self, text: str) -> list[Part]:
        text, self._buffer = self._buffer + text, ""
        if text.startswith(self._form.trigger):
            return self._text(text)
        if self._form.trigger.startswith(text):
            self._buffer = text
            return []
        self._scanner, self._state = MarkerScanner([]), self._text
        return self._text(text)

    def _text(self, text: str) -> list[Part]:
        """Holds back trailing whitespace, which belongs to the format if a call follows."""
        text = self._buffer + self._scanner.feed(text)
        shown = text.rstrip()
        parts: list[Part] = [Text(shown)] if shown else []
        self._buffer = text[len(shown) :]
        if self._scanner.found:
            self._buffer, self._state = "", self._name
            parts += self._name(self._scanner.held)
        return parts

    def _name(self, text: str) -> list[Part]:
        self._buffer += text
        if not (found := re.search(f"({NAME}){re.escape(self._form.middle)}", self._buffer)):
            return []
        rest, self._buffer, self._state = self._buffer[found.end() :], "", self._arguments
        return [Call(f"call_{secrets.token_hex(12)}", found[1]), *self._arguments(rest)]

    def _arguments(self, text: str) -> list[Part]:
        for at, char in enumerate(text):
            if self._in_string:
                self._in_string, self._escaped = self._escaped or char != '"', not self._escaped and char == "\\"
            elif char == '"':
                self._in_string = True
            elif char in "{}":
                self._depth += 1 if char == "{" else -1
                if not self._depth:
                    self._state = self._name
                    return [Arguments(text[: at + 1]), *self._name(text[at + 1 :])]
        return [Arguments(text)] if text else []
