"""A leg: one stay of a sequence on one worker, as the orchestrator sees it."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, Protocol

from baton import worker_pb2 as pb
from baton.chain import Chain


class Traveller(Protocol):
    """Whose leg it is."""

    chain: Chain
    losses: int

    def on_start(self, started: pb.Started) -> None: ...

    def on_progress(self, computed: int) -> None: ...

    def on_token(self, token: int, scores: Iterable[pb.Score]) -> None: ...


class WorkerLost(Exception):
    """The worker died, froze or was cut off. If a request did it, it is among those with the most losses."""

    def __init__(self, worker: str, legs: Iterable["Leg"]) -> None:
        super().__init__(worker)
        losses = [leg.traveller.losses for leg in legs if not leg.over]
        self.worker = worker
        self.most_losses = max(losses, default=0)
        self.suspects = losses.count(self.most_losses)


@dataclass(eq=False)
class Leg:
    id: int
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
