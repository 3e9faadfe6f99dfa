"""The plain data that passes between the scheduler and the rest of the engine."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from baton import worker_pb2 as pb
from baton.block_keys import BlockKey
from baton.errors import ApiError
from worker_engine.cache import Lease, Offload
from worker_engine.job import Job


class Stretch(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: list[int]
    start: int
    tables: Sequence[Sequence[int]]
    """Its blocks in each group of layers."""
    picks: int


class Chunk(NamedTuple):
    """The consecutive tokens that one job computes in a step."""

    job: Job
    tokens: list[int]
    start: int
    tables: Sequence[Sequence[int]]
    picks: int
    """How many of its last tokens need logits."""
    drafted: int = 0
    """How many of its last tokens are guesses."""
    beams: Sequence[Stretch] = ()
    """The same positions of the job's other beams."""
    clones: Sequence[tuple[int, int]] = ()
    """Blocks to copy first, each with its target."""

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    @property
    def stretches(self) -> list[Stretch]:
        return [Stretch(self.tokens, self.start, self.tables, self.picks), *self.beams]


class Sample(NamedTuple):
    """What came of a chunk. At the end of what its job knows: a token and one for each right guess, or moves."""

    tokens: tuple[int, ...] = ()
    scores: tuple[pb.Score, ...] = ()
    moves: pb.Moves | None = None
    error: ApiError | None = None


class HandedBack(ApiError):
    """The job can go on only where it is sent with its files."""


@dataclass(eq=False)
class Fetch:
    """Blocks to fill from elsewhere. It has its own pin on them, so no late write can land in a reused block."""

    job: Job
    keys: list[BlockKey]
    targets: Lease
    tokens: int
    on_host: Lease
    """The host tier's blocks for the leading keys."""
    lenders: list[pb.Lender]

    def tokens_in(self, blocks: int) -> int:
        """How many tokens the leading blocks spare. A part of a window spares none."""
        if blocks == len(self.keys):
            return self.tokens
        return 0 if any(self.job.windows) else blocks * self.job.block_size


class Batch(NamedTuple):
    chunks: list[Chunk]
    copies: list[Fetch | Offload]
    """To be started beside the step."""


@dataclass
class StepReport:
    """What has happened since the last one."""

    reserved: list[Job] = field(default_factory=list)
    started: list[tuple[Job, pb.Started, float]] = field(default_factory=list)
    """With the monotonic time of each."""
    progress: list[tuple[Job, int]] = field(default_factory=list)
    drawn: list[tuple[Job, Sample]] = field(default_factory=list)
    parked: list[Job] = field(default_factory=list)
    failures: list[tuple[Job, ApiError]] = field(default_factory=list)
    freed: list[tuple[Any, int, int]] = field(default_factory=list)
    """For each truncation: who asked, its id, and how many blocks it freed."""
    cache: pb.CacheEvents | None = None
    load: pb.Load = field(default_factory=pb.Load)
    idle: bool = True

    @property
    def has_news(self) -> bool:
        """For some job's owner."""
        return any((self.reserved, self.started, self.progress, self.drawn, self.parked, self.failures, self.freed))

    def of(self, owner: object) -> "StepReport":
        """Without what concerns only others."""
        return StepReport(
            [job for job in self.reserved if job.owner is owner],
            [each for each in self.started if each[0].owner is owner],
            [each for each in self.progress if each[0].owner is owner],
            [each for each in self.drawn if each[0].owner is owner],
            [job for job in self.parked if job.owner is owner],
            [each for each in self.failures if each[0].owner is owner],
            [each for each in self.freed if each[0] is owner],
            self.cache,
            self.load,
            self.idle,
        )
