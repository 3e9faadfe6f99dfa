"""Carries one sequence to its end, through however many workers that takes.

Every attempt is the same: a context worker computes what the record knows and draws one token, then a generation
worker borrows the blocks and goes on. After a worker's death the record is merely longer.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field

from baton import worker_pb2 as pb
from baton.config.schema import Config
from baton.errors import Unavailable
from baton.record import Record, Sequence
from orchestrator.fleet import Fleet
from orchestrator.leg import Leg, WorkerLost
from orchestrator.metrics import Metrics

TRIAL_TOKENS = 2
"""One from a worker of each role. A request that kills workers resumes where it killed the last, and does it again."""


@dataclass
class Track:
    """What all relays share."""

    config: Config
    fleet: Fleet
    metrics: Metrics
    sequences: int = 0
    """How many are under way, waiting or running."""
    trial: asyncio.Lock = field(default_factory=asyncio.Lock)


class Relay:
    def __init__(self, track: Track, record: Record, sequence: Sequence, notify: Callable[[], None]) -> None:
        self.record = record
        self.sequence = sequence
        self.scores: list[pb.Score] = []
        """The prompt's from its second token, if they were asked for, and then the sequence's."""
        self.reuse: dict[str, int] = {}
        """How many tokens the first prefill found cached, by source."""
        self.losses = 0
        self._track = track
        self._notify = notify
        self._last_token_s = 0.0
        self._trial_ends_at: int | None = None

    async def run(self) -> None:
        while not self.sequence.finish_reason:
            try:
                async with self._on_trial_if_last_try():
                    await self._attempt()
            except WorkerLost:
                self._track.metrics.resumes.labels("worker_lost").inc()

    def on_start(self, started: pb.Started) -> None:
        self.reuse = self.reuse or {"device": started.device_tokens}

    def on_token(self, token: int, scores: Iterable[pb.Score]) -> None:
        self.record.commit(self.sequence, token)
        self.scores += scores
        before_s, self._last_token_s = self._last_token_s, time.monotonic()
        if before_s:
            self._track.metrics.inter_token_latency.observe(self._last_token_s - before_s)
        if len(self.sequence.tokens) == self._trial_ends_at:
            self._end_trial()
        self._notify()

    @property
    def known(self) -> int:
        return len(self.record.prompt) + len(self.sequence.tokens)

    async def _attempt(self) -> None:
        fleet, lenders = self._track.fleet, []
        with contextlib.ExitStack() as context_leg:
            if context := await fleet.choose_context(self):
                leg = context_leg.enter_context(context.leg(self, [], self.known))
                await self._until_started(leg)
                await leg.until_over()
                if self.sequence.finish_reason:
                    return
                lenders = [pb.Lender(address=context.address, tokens=self.known - 1)]
            generation = await fleet.choose_generation(self, context)
            with generation.leg(self, lenders, 0 if lenders else self.known) as leg:
                await self._until_started(leg)
                context_leg.close()
                await leg.until_over()

    async def _until_started(self, leg: Leg) -> None:
        limit_s = self._track.config.queue_wait_s
        try:
            async with asyncio.timeout(limit_s):
                await leg.until_started()
        except TimeoutError:
            raise Unavailable(f"the request waited {limit_s:g} s (queue_wait_s) for room on a worker") from None

    @contextlib.asynccontextmanager
    async def _on_trial_if_last_try(self) -> AsyncIterator[None]:
        """Requests on their last try start one at a time, so that one that kills workers fails alone."""
        max_retries = self._track.config.max_retries
        if self.losses == max_retries > 0:
            await self._track.trial.acquire()
            self._trial_ends_at = len(self.sequence.tokens) + TRIAL_TOKENS
        try:
            yield
        except WorkerLost as loss:
            singled_out = self._trial_ends_at is not None or loss.suspects == 1 or not max_retries
            if self.losses == max_retries and singled_out:
                message = (
                    f"the request lost its worker ({loss.worker}) once more than max_retries ({max_retries}) allows"
                )
                raise Unavailable(message) from None
            if self.losses == loss.most_losses < max_retries:
                self.losses += 1
            raise
        finally:
            self._end_trial()

    def _end_trial(self) -> None:
        if self._trial_ends_at is not None:
            self._trial_ends_at = None
            self._track.trial.release()
