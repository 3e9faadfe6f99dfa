"""Reasoning between `<think>` and `</think>`, at the head of an answer."""

from enum import Enum, auto

from orchestrator.text.markers import MarkerScanner
from orchestrator.text.parts import Parser, Part, Reasoning

OPEN, CLOSE = "<think>", "</think>"


class Thinking(Enum):
    NEVER = auto()
    OPTIONAL = auto()
    BEGUN = auto()  # The prompt has opened it.


def thinking_after(prompt: str) -> Thinking:
    """For a model that reasons. Its template may open the reasoning itself, or close an empty one to switch it off."""
    tail = prompt[-64:].rstrip()
    return Thinking.BEGUN if tail.endswith(OPEN) else Thinking.NEVER if tail.endswith(CLOSE) else Thinking.OPTIONAL


class ReasoningParser:
    """Takes the reasoning off the front, and leaves the rest to another parser."""

    def __init__(self, thinking: Thinking, rest: Parser) -> None:
        self._rest = rest
        self._head = ""
        self._scanner = MarkerScanner([CLOSE])
        self._state = self._inside if thinking is Thinking.BEGUN else self._undecided

    def feed(self, text: str) -> list[Part]:
        return self._state(text)

    def finish(self) -> list[Part]:
        if self._state == self._inside:
            return [Reasoning(self._scanner.held)] if self._scanner.held else []
        return self._rest.feed(self._head) + self._rest.finish()

    def _undecided(self, text: str) -> list[Part]:
        text, self._head = self._head + text, ""
        if text.startswith(OPEN):
            self._state = self._inside
            return self._inside(text.removeprefix(OPEN))
        if OPEN.startswith(text):
            self._head = text
            return []
        self._state = self._rest.feed
        return self._state(text)

    def _inside(self, text: str) -> list[Part]:
        thought = self._scanner.feed(text)
        parts: list[Part] = [Reasoning(thought)] if thought else []
        if self._scanner.found:
            self._state = self._after
            parts += self._after(self._scanner.held)
        return parts

    def _after(self, text: str) -> list[Part]:
        if text := text.lstrip("\n"):
            self._state = self._rest.feed
        return self._rest.feed(text)
