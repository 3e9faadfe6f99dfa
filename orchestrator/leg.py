"""A leg: one stay of a sequence, or of a whole beam search, on one worker, as the orchestrator sees it."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from baton import worker_pb2 as pb
from baton.chain import Chain
from baton.errors import ApiError, BadRequest


class Traveller(Protocol):
    """Whose leg it is."""

    chain: Chain
    losses: int

    def on_start(self, started: pb.Started) -> None: ...

    def on_progress(self, computed: int) -> None: ...

    def on_tokens(self, tokens: list[int], scores: Iterable[pb.Score]) -> None: ...

    def on_moves(self, moves: pb.Moves, scores: Sequence[pb.Score]) -> None: ...


class WorkerLost(Exception):
    """The worker died, froze or was cut off. If a request did it, it is among those with the most losses."""

    reason = "worker_lost"

    def __init__(self, worker: str, legs: Iterable["Leg"]) -> None:
        super().__init__(worker)
        losses = [leg.traveller.losses for leg in legs if not leg.over]
        self.worker = worker
        self.most_losses = max(losses, default=0)
        self.suspects = losses.count(self.most_losses)


class Moved(Exception):
    """The sequence must go on elsewhere, through nobody's fault. `reason` is a metric's label."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


@dataclass(eq=False)
class Leg:
    id: int
    worker: str
    traveller: Traveller
    prefill_tokens: int
    """What the worker is thought to have left to compute before the leg's first token."""
    admitted: bool = False
    started: bool = False
    over: bool = False
    """The worker will draw no more tokens: the sequence has finished, or is parked there."""
    error: Exception | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    async def until(self, stage: Literal["admitted", "started", "over"]) -> None:
        while not getattr(self, stage):
            if self.error:
                raise self.error
            self.changed.clear()
            await self.changed.wait()


def deliver(report: pb.Report, legs: dict[int, Leg]) -> None:
    """Tells each leg what the report says of it, and removes those that the worker has let go of."""
    for leg_id in report.reserved:
        if leg := legs.get(leg_id):
            leg.admitted = True
            leg.changed.set()
    for started in report.started:
        if leg := legs.get(started.leg):
            leg.admitted = leg.started = True
            leg.traveller.on_start(started)
            leg.changed.set()
    for leg_id, computed in report.progress.items():
        if leg := legs.get(leg_id):
            leg.prefill_tokens = leg.traveller.chain.known - computed
            leg.traveller.on_progress(computed)
    drawn: defaultdict[int, list[int]] = defaultdict(list)
    scores: defaultdict[int, list[pb.Score]] = defaultdict(list)
    for leg_id, token in zip(report.token_legs[:], report.tokens[:], strict=True):
        drawn[leg_id].append(token)
    for entry in report.scores:
        scores[entry.leg] += entry.scores
    for leg_id, tokens in drawn.items():
        if leg := legs.get(leg_id):
            leg.traveller.on_tokens(tokens, scores.get(leg_id, ()))
            _note_draw(leg, legs)
    for branching in report.branchings:
        if leg := legs.get(branching.leg):
            leg.traveller.on_moves(branching.moves, branching.scores)
            _note_draw(leg, legs)
    for leg_id in report.parked:
        if leg := legs.get(leg_id):
            leg.over = True
            leg.changed.set()
    for failure in report.failures:
        if leg := legs.pop(failure.leg, None):
            kind = BadRequest if failure.kind == failure.BAD_REQUEST else ApiError
            error = kind(f"{leg.worker} failed the request: {failure.message}")
            leg.error = Moved("handed_back") if failure.kind == failure.HANDED_BACK else error
            leg.changed.set()


def _note_draw(leg: Leg, legs: dict[int, Leg]) -> None:
    leg.prefill_tokens = 0
    if leg.traveller.chain.sequence.finish_reason:
        del legs[leg.id]
        leg.over = True
        leg.changed.set()
