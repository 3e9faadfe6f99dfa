"""The record: a request's whole state. KV blocks, grammar state, penalties and the random stream derive from it.

The orchestrator owns it and a worker advances a copy. Both change it by `commit` alone, so they cannot disagree.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, Self

from baton import worker_pb2 as pb

FinishReason = Literal["stop", "length"]


@dataclass(eq=False)
class Sequence:
    index: int = 0
    tokens: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None


@dataclass(eq=False)
class Record:
    prompt: list[int]
    sampling: pb.Sampling
    sequences: list[Sequence] = field(default_factory=lambda: [Sequence()])
    grammar: str = ""
    cache_salt: str = ""
    priority: int = 0
    arrived_s: float = 0.0

    def commit(self, sequence: Sequence, token: int) -> None:
        sequence.tokens.append(token)
        if token in self._stop_tokens:
            sequence.finish_reason = "stop"
        elif len(sequence.tokens) >= self.sampling.max_tokens:
            sequence.finish_reason = "length"

    def to_wire(self, sequence: Sequence) -> pb.Record:
        """What a worker needs to advance `sequence`."""
        return pb.Record(
            prompt=self.prompt,
            sampling=self.sampling,
            sequences=[pb.Sequence(index=sequence.index, tokens=sequence.tokens)],
            grammar=self.grammar,
            cache_salt=self.cache_salt,
            priority=self.priority,
            arrived_s=self.arrived_s,
        )

    @classmethod
    def from_wire(cls, wire: pb.Record) -> Self:
        sequences = [Sequence(sequence.index, list(sequence.tokens)) for sequence in wire.sequences]
        return cls(
            list(wire.prompt), wire.sampling, sequences, wire.grammar, wire.cache_salt, wire.priority, wire.arrived_s
        )

    @cached_property
    def _stop_tokens(self) -> frozenset[int]:
        return frozenset(self.sampling.stop_tokens)
