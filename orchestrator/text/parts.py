"""What an answer's text is made of, once reasoning and tool calls have been told apart from the rest."""

from typing import NamedTuple, Protocol


class Text(NamedTuple):
    text: str


class Reasoning(NamedTuple):
    text: str


class Call(NamedTuple):
    """Begins a tool call."""

    id: str
    name: str


class Arguments(NamedTuple):
    """More of the latest call's JSON."""

    text: str


Part = Text | Reasoning | Call | Arguments


class Parser(Protocol):
    def feed(self, text: str) -> list[Part]: ...

    def finish(self) -> list[Part]:
        """Whatever was held back."""


class PlainText:
    def feed(self, text: str) -> list[Part]:
        return [Text(text)] if text else []

    def finish(self) -> list[Part]:
        return []


def join(parts: list[Part]) -> list[Part]:
    """Each run of text, reasoning or arguments as one part."""
    runs: list[list[Part]] = []
    for part in parts:
        if runs and type(part) is type(runs[-1][0]) is not Call:
            runs[-1].append(part)
        else:
            runs.append([part])
    return [run[0] if len(run) == 1 else type(run[0])._make(["".join(part[0] for part in run)]) for run in runs]
