"""Reads one sequence's tokens as they are committed, and turns them into what the client sees.

The result does not depend on how many tokens had arrived at each reading.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal

from baton import worker_pb2 as pb
from baton.record import Sequence
from orchestrator.relay import Relay
from orchestrator.text.markers import MarkerScanner
from orchestrator.text.parts import Call, Parser, Part, PlainText, Reasoning
from orchestrator.text.tokenizer import Detokenizer, Tokenizer


@dataclass(frozen=True)
class Reading:
    """How a request wants its tokens read."""

    tokenizer: Tokenizer
    parser: Callable[[], Parser] = PlainText
    stop: list[str] = field(default_factory=list)
    include_stop: bool = False
    skip_special_tokens: bool = True
    shown: Mapping[int, str] = field(default_factory=dict)
    """Special tokens that are part of a format, and so are never skipped."""
    continues_prompt: bool = False
    silent: bool = False
    """For `max_tokens: 0`: the one token that was drawn is dropped."""


@dataclass
class Delta:
    """What a choice has gained since its last."""

    index: int
    parts: list[Part] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    scores: list[pb.Score] = field(default_factory=list)
    """One for each token, if logprobs or logits were asked for."""
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None
    stop_string: str | None = None

    def extend(self, later: "Delta") -> None:
        self.parts += later.parts
        self.tokens += later.tokens
        self.scores += later.scores
        self.finish_reason, self.stop_string = later.finish_reason, later.stop_string


class Choice:
    def __init__(self, index: int, relay: Relay, place: int, reading: Reading) -> None:
        self.index = index
        self.relay = relay
        self._place = place
        self.tokens_read = self.reasoning_tokens = 0
        self._reading = reading
        context = relay.record.prompt if reading.continues_prompt else []
        skip = reading.skip_special_tokens
        self._detokenizer = Detokenizer(reading.tokenizer, context, skip_special_tokens=skip, shown=reading.shown)
        self._stops = MarkerScanner(reading.stop)
        self._parser = reading.parser()
        self._called = False

    @property
    def exists(self) -> bool:
        """A beam search can find fewer answers than were asked for, if a grammar allows no more."""
        return self._place < len(self.relay.record.sequences)

    @property
    def sequence(self) -> Sequence:
        return self.relay.record.sequences[self._place]

    @property
    def prompt_scores(self) -> list[pb.Score]:
        return self.sequence.scores[: -len(self.sequence.tokens)]

    def read(self) -> Delta:
        sequence, delta = self.sequence, Delta(self.index)
        if self._reading.silent:
            delta.finish_reason = "length"
            return delta
        first = self.tokens_read
        ending = [""] * (sequence.finish_reason == "stop")  # A stop token has no text.
        texts = chain(map(self._detokenizer.feed, sequence.tokens[first : len(sequence.tokens) - len(ending)]), ending)
        if isinstance(self._parser, PlainText) and not self._reading.stop:
            self.tokens_read, delta.parts = len(sequence.tokens), self._parser.feed("".join(texts))
        else:
            delta.parts = self._parse(texts)
        if sequence.finish_reason and not self._stops.found:
            rest = self._until_stop(self._detokenizer.finish())
            delta.parts += self._parser.feed(rest if self._stops.found else rest + self._stops.held)

        delta.tokens = sequence.tokens[first : self.tokens_read]
        if scores := sequence.scores:
            delta.scores = scores[first - len(sequence.tokens) :][: len(delta.tokens)]
        self._called = self._called or Call in map(type, delta.parts)
        if reason := "stop" if self._stops.found else sequence.finish_reason:
            delta.stop_string = self._stops.found
            delta.finish_reason = (
                "tool_calls" if reason == "stop" and self._called and not delta.stop_string else reason
            )
            delta.parts += self._parser.finish()
        return delta

    def _parse(self, texts: Iterable[str]) -> list[Part]:
        """One token's at a time, as far as a stop string."""
        found = []
        for text in texts:
            self.tokens_read += 1
            found += (parts := self._parser.feed(self._until_stop(text)))
            self.reasoning_tokens += Reasoning in map(type, parts)
            if self._stops.found:
                break
        return found

    def _until_stop(self, text: str) -> str:
        if not self._reading.stop or self.tokens_read <= self.relay.record.sampling.min_tokens:
            return text
        text = self._stops.feed(text)
        return text + self._stops.found if self._stops.found and self._reading.include_stop else text
