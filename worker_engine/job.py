"""The stay on a worker of one sequence, or of a whole beam search.

A job has `known` tokens, of which `computed` have KV here. Prefill, decode and recomputation all just close the gap.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, Protocol, Self

from baton import worker_pb2 as pb
from baton.chain import Chain
from baton.groups import FULL_ATTENTION, first_needed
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

    def forced(self, tokens: list[int]) -> list[int]:
        """The usual tokens of whatever text must follow."""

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
    """One for each beam, if it has a grammar."""
    asked: list[pb.Lender] = field(default_factory=list)
    """The lenders of its latest fetch."""
    state: State = State.WAITING
    computed: int = 0
    windows: Sequence[int] = FULL_ATTENTION
    groups: list[Tables] = field(default_factory=list)
    """Its blocks for each of the `windows`, while it has any."""
    encoded: tuple[pb.Medium, Any] | None = None
    """The encoder's output for a medium that its last chunk ended within."""
    tally: Any = None
    """What steering has derived from its record, on the device."""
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
    def beams(self) -> int:
        """How many rows each position takes in a step."""
        return len(self.groups[0].rows)

    @property
    def room(self) -> int:
        """The position after the last that it has blocks for. A group with a window has the fewest."""
        return len(self.groups[-1].rows[0]) * self.block_size

    @property
    def has_room(self) -> bool:
        """Whether its next step surely needs no new block. Beams may have to copy one."""
        return self.known <= len(self.groups[-1].rows[0]) * self.block_size and not self.record.beam_width

    @property
    def pending(self) -> int:
        """How many positions it could compute in one step."""
        return (self.known if self.computed >= self.trunk else self.trunk) - self.computed

    @property
    def longest(self) -> int:
        """How many tokens it may come to know."""
        return len(self.record.prompt) + self.record.sampling.max_tokens

    @property
    def rank(self) -> tuple[int, float]:
        return self.record.priority, self.record.arrived_s

    @cached_property
    def is_steered(self) -> bool:
        """Whether more than the model's logits and the sampling filters goes into the choice of its tokens."""
        sampling = self.record.sampling
        penalised = sampling.HasField("repetition_penalty") or sampling.presence_penalty or sampling.frequency_penalty
        ruled = self.constraints or sampling.min_tokens or sampling.HasField("speech")
        return bool(penalised or ruled or sampling.logit_bias or self.record.beam_width)

    @cached_property
    def wants_scores(self) -> bool:
        return self.record.sampling.returns_logits or self.record.sampling.HasField("top_logprobs")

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
        return [block for tables in self.groups for block in tables.fork(parents)]

    def first_needed(self, tokens: int) -> list[int]:
        """For each group."""
        return [first_needed(tokens, window, self.block_size) for window in self.windows]

    def blocks_needed(self, length: int, ahead: int) -> int:
        """The most that it holds on its way to this length, if it computes at most `ahead` tokens in a step."""
        whole, beams = self.blocks_for(self.footprint(length)), self.record.beam_width or 1
        return sum(
            min(whole, beams * (self.blocks_for(window) + self.blocks_for(ahead) + 1)) if window else whole
            for window in self.windows
        )
