"""The record: a request's whole state. KV blocks, grammar state, penalties and the random stream derive from it.

The orchestrator owns it and a worker advances a copy. Both change it by `commit` and `branch` alone, so they cannot
disagree.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from typing import Literal, Self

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
    prompt: list[int]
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

    def commit(self, sequence: Sequence, token: int) -> None:
        sequence.tokens.append(token)
        if token in self._stop_tokens:
            sequence.finish_reason = "stop"
        elif len(sequence.tokens) >= self.sampling.max_tokens:
            sequence.finish_reason = "length"

    def branch(self, moves: pb.Moves, scores: Iterable[pb.Score] = ()) -> list[int]:
        """Commits a step of a beam search. Returns the parent of each beam that lives on."""
        live, parents = [], []
        for parent, token, logprob, score in zip_longest(moves.parents, moves.tokens, moves.logprobs, scores):
            old = self.sequences[parent]
            beam = Sequence(0, old.tokens.copy(), None, logprob, [] if score is None else [*old.scores, score])
            self.commit(beam, token)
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
            prompt=self.prompt,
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
            prompt=list(wire.prompt),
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
