"""The stay on a worker of one sequence, or of a whole beam search.

A job has `known` tokens, of which `computed` have KV here. Prefill, decode and recomputation all just close the gap.
"""

from array import array
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, Protocol, Self

from baton import worker_pb2 as pb
from baton.chain import Chain
from worker_engine.drafts import NgramDrafter
from worker_engine.tables import Tables


class State(Enum):
    WAITING = auto()
    RESERVED = auto()  # It has its blocks, and a context worker is computing what goes in them.
    FETCHING = auto()
    RUNNING = auto()
    PARKED = auto()  # Handed off; it holds its blocks for the borrower.
    ENDED = auto()


class Constraint(Protocol):
    def allowed(self, tokens: list[int]) -> bytes:
        """A bit for each token that may follow `tokens`."""

    def fork(self) -> Self: ...


@dataclass(eq=False)
class Job(Chain):
    leg: int = 0
    owner: Any = None
    """Who is told what becomes of it."""
    lenders: list[pb.Lender] = field(default_factory=list)
    """Those that it has yet to ask."""
    awaits_prefill: bool = False
    """Whether its next token will come from a context worker."""
    history: bytes = b""
    constraints: list[Constraint] = field(default_factory=list)
    """One for each table, if it has a grammar."""
    asked: list[pb.Lender] = field(default_factory=list)
    """The lenders of its latest fetch."""
    drafter: NgramDrafter = field(default_factory=NgramDrafter)
    state: State = State.WAITING
    computed: int = 0
    tables: Tables = field(default_factory=Tables)
    encoded: tuple[pb.Medium, Any] | None = None
    """The encoder's output for a medium that its last chunk ended within."""
    overtaken: int = 0
    """How many later arrivals have been admitted while it waited."""
    scores: list[pb.Score] = field(default_factory=list)
    """Those that will be reported with its next token."""
    started: pb.Started = field(default_factory=pb.Started)
    """Where its blocks have come from, since it was last admitted."""

    @property
    def needs_room_for(self) -> int:
        return self.known + self.awaits_prefill

    @property
    def blocks(self) -> "array[int]":
        return self.tables.rows[0]

    @property
    def pending(self) -> int:
        """How many positions it could compute in one step. Each takes a row for each table."""
        return (self.known if self.computed >= self.trunk else self.trunk) - self.computed

    @property
    def longest(self) -> int:
        """How many tokens it may come to know."""
        return len(self.record.prompt) + self.record.sampling.max_tokens

    @property
    def rank(self) -> tuple[int, float]:
        return self.record.priority, self.record.arrived_s

    @cached_property
    def files(self) -> dict[bytes, bytes]:
        return {file.digest: file.data for file in pb.History.FromString(self.history).files}

    @property
    def lacks_files(self) -> bool:
        return any(medium.digest not in self.files for medium in self.media(self.computed, self.known))

    def fork(self, parents: list[int]) -> list[int]:
        """Gives each beam its parent's table and grammar state. Returns the blocks that none has any more."""
        if old := self.constraints:
            self.constraints = [
                old[each].fork() if each in parents[:at] else old[each] for at, each in enumerate(parents)
            ]
        return self.tables.fork(parents)
