"""The record: a request's whole state. KV blocks, grammar state, penalties and the random stream derive from it.

The orchestrator owns it and a worker advances a copy. Both change it by `commit` and `branch` alone, so they cannot
disagree.
"""

from array import array
from collections import abc
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from typing import Literal, Self

import numpy as np

from baton import worker_pb2 as pb

FinishReason = Literal["stop", "length"]


@dataclass(eq=False)
class Sequence:
    index: int = 0
    tokens: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    logprob: float = 0.0
    """Of a beam."""
    scores: list[pb.Score] = field(default_factory=list)
    """If they were asked for: the prompt's, and then its own. Only the orchestrator keeps them."""

    def to_wire(self) -> pb.Sequence:
        return pb.Sequence(index=self.index, tokens=self.tokens, logprob=self.logprob)

    @classmethod
    def from_wire(cls, wire: pb.Sequence, finish_reason: FinishReason | None = None) -> Self:
        return cls(wire.index, list(wire.tokens), finish_reason, wire.logprob)


@dataclass(eq=False)
class Record:
    prompt: abc.Sequence[int]
    sampling: pb.Sampling
    sequences: list[Sequence] = field(default_factory=lambda: [Sequence()])
    """Its choices. Or its live beams, which are equally long, and in the end the finished ones; the best first."""
    grammar: str = ""
    cache_salt: str = ""
    priority: int = 0
    arrived_s: float = 0.0
    media: list[pb.Medium] = field(default_factory=list)
    finished: list[Sequence] = field(default_factory=list)
    """The best beams that have finished so far."""

    @cached_property
    def beam_width(self) -> int:
        """0 unless it is a beam search."""
        return self.sampling.beams.width

    def commit(self, sequence: Sequence, tokens: Iterable[int]) -> None:
        """Only the last of them may end it."""
        sequence.tokens += tokens
        if sequence.tokens[-1] in self._stop_tokens:
            sequence.finish_reason = "stop"
        elif len(sequence.tokens) >= self._max_tokens:
            sequence.finish_reason = "length"

    def branch(self, moves: pb.Moves, scores: Iterable[pb.Score] = ()) -> list[int]:
        """Commits a step of a beam search. Returns the parent of each beam that lives on."""
        live, parents = [], []
        for parent, token, logprob, score in zip_longest(moves.parents, moves.tokens, moves.logprobs, scores):
            old = self.sequences[parent]
            beam = Sequence(0, old.tokens.copy(), None, logprob, [] if score is None else [*old.scores, score])
            self.commit(beam, [token])
            if beam.finish_reason:
                self.finished.append(beam)
            else:
                live.append(beam)
                parents.append(parent)
        self.finished.sort(key=lambda beam: -self._merit(beam, len(beam.tokens)))
        del self.finished[self.beam_width :]
        goes_on = live and self._may_improve(live[0])
        self.sequences = live if goes_on else self.finished
        return parents if goes_on else []

    def to_wire(self, sequence: Sequence) -> pb.Record:
        """What a worker needs to advance `sequence`. Beams advance together."""
        return pb.Record(
            prompt=_pack(self.prompt),
            sampling=self.sampling,
            sequences=map(Sequence.to_wire, self.sequences if self.beam_width else [sequence]),
            grammar=self.grammar,
            cache_salt=self.cache_salt,
            priority=self.priority,
            arrived_s=self.arrived_s,
            media=self.media,
            finished=map(Sequence.to_wire, self.finished),
        )

    @classmethod
    def from_wire(cls, wire: pb.Record) -> Self:
        return cls(
            prompt=_unpack(wire.prompt),
            sampling=wire.sampling,
            sequences=list(map(Sequence.from_wire, wire.sequences)),
            grammar=wire.grammar,
            cache_salt=wire.cache_salt,
            priority=wire.priority,
            arrived_s=wire.arrived_s,
            media=list(wire.media),
            finished=[Sequence.from_wire(beam, "stop") for beam in wire.finished],  # Length ends all at once.
        )

    def _merit(self, beam: Sequence, length: int) -> float:
        return float(beam.logprob / length**self.sampling.beams.length_penalty)

    def _may_improve(self, best: Sequence) -> bool:
        if len(self.finished) < self.beam_width:
            return True
        beams, worst = self.sampling.beams, self.finished[-1]
        gains_by_length = beams.stopping == beams.NO_BETTER_EVER and beams.length_penalty > 0
        hope = self._merit(best, self.sampling.max_tokens if gains_by_length else len(best.tokens))
        return beams.stopping != beams.ENOUGH_FINISHED and hope > self._merit(worst, len(worst.tokens))

    @cached_property
    def _stop_tokens(self) -> frozenset[int]:
        return frozenset(self.sampling.stop_tokens)

    @cached_property
    def _max_tokens(self) -> int:
        return self.sampling.max_tokens


def _pack(tokens: abc.Sequence[int]) -> pb.Tokens:
    """As bytes, a long prompt crosses the wire without an object being made for each token."""
    numbers = np.asarray(tokens, "<u4")
    width = max(1, -(-int(numbers.max(initial=0)).bit_length() // 8))
    return pb.Tokens(width=width, data=np.ndarray(len(numbers), f"V{width}", numbers, strides=4).tobytes())


def _unpack(wire: pb.Tokens) -> "array[int]":
    overlapping = np.ndarray(len(wire.data) // wire.width, "<u4", wire.data + bytes(4), strides=wire.width)
    return array("I", (overlapping & (256**wire.width - 1)).tobytes())
