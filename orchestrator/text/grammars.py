"""Writes the one llguidance grammar that holds a whole answer to its reasoning, tools and response format.

A grammar here is a list of named sub-grammars, of which the first is the entry.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from baton.errors import BadRequest
from orchestrator.text import reasoning
from orchestrator.text.harmony import CHANNEL, CONSTRAIN, END, MESSAGE, START
from orchestrator.text.reasoning import Thinking
from orchestrator.text.template import Json
from orchestrator.text.tool_calls import ToolFormat

MAX_GRAMMAR_BYTES = 256 << 10

# JSON is written as `json.dumps` would: a model cannot pad it for ever, and templates render it back unchanged.
JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
MAPS_OF_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
HOLDERS_OF_SCHEMAS = {"items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf"}
VACUOUS = (("uniqueItems", False), ("propertyNames", {"type": "string"}))


@dataclass(frozen=True)
class Calls:
    form: ToolFormat
    schemas: Mapping[str, Json]
    """Each callable tool's parameters, by name."""
    required: bool
    parallel: bool


class GrammarWriter:
    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._added_tokens = added_tokens
        self._rules: list[str] = []
        self._parts: list[Json] = []

    def finish(self, body: str, thinking: Thinking) -> str:
        """`body` is an expression that the other methods returned."""
        if thinking is not Thinking.NEVER:
            thought = f"{self._text_through(reasoning.CLOSE)} /\\n{{0,2}}/"
            body = (
                f"{thought} {body}"
                if thinking is Thinking.BEGUN
                else f"({self._literal(reasoning.OPEN)} {thought})? {body}"
            )
        main = {"lark_grammar": "\n".join([f"start: {body}", *self._rules])}
        source = json.dumps({"grammars": [main, *self._parts]}, ensure_ascii=False)
        _check_size(source)
        return source

    def json_schema(self, schema: Json | bool) -> str:
        root = {"allOf": [schema]} if isinstance(schema, bool) else _without_vacuous_keywords(schema)
        return self._part({"json_schema": root | {"x-guidance": JSON_OPTIONS}})

    def regex(self, pattern: str) -> str:
        return self._part(json.loads(llguidance.grammar_from("regex", pattern))["grammars"][0])

    def ebnf(self, text: str) -> str:
        _check_size(text)
        try:
            return self._part({"lark_grammar": any_to_lark(text)})
        except Exception as error:  # The converter raises nothing narrower.
            raise BadRequest(f"ebnf is neither GBNF nor Lark: {error}", param="response_format") from None

    def structural_tags(self, triggers: list[str], structures: list[tuple[str, Json | bool, str]]) -> str:
        """Free text in which each trigger starts a structure: a beginning, JSON to a schema, and an end."""
        options: dict[str, list[str]] = {trigger: [] for trigger in triggers}
        for begin, schema, end in structures:
            if not (trigger := next(filter(begin.startswith, triggers), None)):
                raise BadRequest(f"the structure that begins {begin!r} starts with no trigger", param="response_format")
            rest = self._literal(begin.removeprefix(trigger))
            options[trigger].append(f"{rest} {self.json_schema(schema)} {self._literal(end)}")
        used = [trigger for trigger in triggers if options[trigger]]
        tags = " | ".join(f"{self._text_through(trigger, *used)} ({' | '.join(options[trigger])})" for trigger in used)
        return f"({tags})* {self._text_without(*used)}"

    def tool_calls(self, calls: Calls, otherwise: str | None) -> str:
        """Unless calls are required, the answer may instead be `otherwise`, or else any text."""
        form, spell = calls.form, self._literal
        options = (f"{spell(name + form.middle)} {self.json_schema(schema)}" for name, schema in calls.schemas.items())
        call = self._rule(f"({' | '.join(options)}) {spell(form.tail)}")
        more = f"({spell(form.separator)} {call})*" if calls.parallel else ""
        after_trigger = f"{spell(form.head)} {call} {more} {spell(form.end)}"
        preface = f"{spell(form.preface)}?" if form.preface in self._added_tokens else ""
        at_once = f"{preface} {spell(form.trigger)} {after_trigger}"
        if calls.required:
            return at_once
        if otherwise:
            return f"({at_once} | {otherwise})"
        if form.only_at_start:
            return f"({at_once} | {self._terminal(f'/(?s:.*)/ & ~/{_escape(form.trigger)}(?s:.*)/')})"
        return f"({self._text_through(form.trigger)} {after_trigger} | {self._text_without(form.trigger)})"

    def harmony(self, calls: Calls | None, body: str | None) -> str:
        """Any reasoning, and then a call, which ends the answer, or else the final message."""
        spell, text = self._literal, self._terminal("/(?s:.*)/")

        def aside(channel: str) -> str:
            return f"({spell(CHANNEL + channel + MESSAGE)} {text} {spell(f'{END}{START}assistant')})?"

        def call(name: str, schema: Json) -> str:
            channel, recipient = f"{CHANNEL}commentary", f" to=functions.{name}"
            kind = f"({spell(f' {CONSTRAIN}json')} | {spell(' json')})?"
            header = f"({spell(channel + recipient)} | {spell(recipient + channel)}) {kind}"
            return f"{header} {spell(MESSAGE)} {self.json_schema(schema)}"

        endings = [] if calls and calls.required else [f"{spell(f'{CHANNEL}final{MESSAGE}')} {body or text}"]
        if calls:
            endings.append(f"{aside('commentary')} ({' | '.join(call(*each) for each in calls.schemas.items())})")
        return f"{aside('analysis')} ({' | '.join(endings)})"

    def _text_without(self, *markers: str) -> str:
        return self._terminal(f"/(?s:.*)/ & ~/(?s:.*)({'|'.join(map(_escape, markers))})(?s:.*)/")

    def _text_through(self, marker: str, *others: str) -> str:
        """Any text that ends with the first marker in it."""
        if self._split(marker) != [marker] or marker in self._added_tokens:
            return f"{self._text_without(marker, *others)} {self._literal(marker)}"
        return self._rule(f"/(?s:.*){_escape(marker)}/", "[lazy]")

    def _literal(self, text: str) -> str:
        """A token that the tokenizer added is special, so its spelling alone would not allow it."""
        tokens = self._added_tokens
        return " ".join(f"<[{tokens[piece]}]>" if piece in tokens else json.dumps(piece) for piece in self._split(text))

    def _split(self, text: str) -> list[str]:
        present = sorted(
            (token for token in self._added_tokens if token.strip() and token in text), key=len, reverse=True
        )
        return list(filter(None, re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]))

    def _rule(self, expression: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {expression}")
        return name

    def _terminal(self, expression: str) -> str:
        name = f"TEXT_{len(self._rules)}"
        self._rules.append(f"{name}: {expression}")
        return name

    def _part(self, grammar: Json) -> str:
        name = f"part_{len(self._parts)}"
        self._parts.append(grammar | {"name": name})
        return f"@{name}"


def _escape(text: str) -> str:
    return "".join(char if char.isalnum() else f"\\x{{{ord(char):x}}}" for char in text)


def _without_vacuous_keywords(schema: Any) -> Any:
    """Schema generators write these, and llguidance refuses them though they constrain nothing."""
    if isinstance(schema, list):
        return [_without_vacuous_keywords(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if (key, value) not in VACUOUS}
    for key, value in kept.items():
        if key in HOLDERS_OF_SCHEMAS:
            kept[key] = _without_vacuous_keywords(value)
        elif key in MAPS_OF_SCHEMAS and isinstance(value, dict):
            kept[key] = {name: _without_vacuous_keywords(each) for name, each in value.items()}
    return kept


def _check_size(source: str) -> None:
    if (size := len(source.encode())) > MAX_GRAMMAR_BYTES:
        raise BadRequest(f"the schemas and grammars take {size:,} bytes; the limit is {MAX_GRAMMAR_BYTES:,}")
