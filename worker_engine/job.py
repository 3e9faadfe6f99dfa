"""One sequence's stay on a worker.

A job has `known` tokens, of which `computed` have KV here. Prefill, decode and recomputation all just close the gap.
"""

from array import array
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Protocol

from baton import worker_pb2 as pb
from baton.chain import Chain
from worker_engine.drafts import NgramDrafter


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


@dataclass(eq=False)
class Job(Chain):
    leg: int = 0
    owner: Any = None
    """Who is told what becomes of it."""
    lenders: list[pb.Lender] = field(default_factory=list)
    """Those that it has yet to ask."""
    awaits_prefill: bool = False
    """Whether its next token will come from a context worker."""
    constraint: Constraint | None = None
    asked: list[pb.Lender] = field(default_factory=list)
    """The lenders of its latest fetch."""
    drafter: NgramDrafter = field(default_factory=NgramDrafter)
    state: State = State.WAITING
    computed: int = 0
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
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
    def pending(self) -> int:
        return self.known - self.computed

    @property
    def longest(self) -> int:
        """How many tokens it may come to know."""
        return len(self.record.prompt) + self.record.sampling.max_tokens

    @property
    def rank(self) -> tuple[int, float]:
        return self.record.priority, self.record.arrived_s
