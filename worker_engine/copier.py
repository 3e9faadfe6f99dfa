"""Carries out the copies that the scheduler asks for, beside the step loop.

Each source has a lane. Fetches that join it while a copy is under way go together in the next, so that a crowd of
hand-offs shares a few leases and one thread, and a lender that hangs holds up no other.
"""

import functools
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from baton import worker_pb2 as pb
from baton.protocol import HOST_TRANSPORT
from worker_engine.batch import Fetch
from worker_engine.cache import Offload
from worker_engine.engine import Engine
from worker_engine.loans import Delivery, Loans, Want

log = logging.getLogger(__name__)

HOST = ""
"""The source that is this worker's own host tier. Any other is a peer's address."""
SMOOTHING = 0.25
MAX_THREADS = 256
SHARED_COPY_BYTES = 256 << 20
"""No further fetch joins a copy of this size, since the first would wait for it."""


@dataclass(eq=False)
class Errand:
    """A fetch on its way through its sources."""

    fetch: Fetch
    sources: list[str]
    """Those that may yet have more, the fastest so far first."""
    done: int = 0
    transfers: list[pb.Transfer] = field(default_factory=list)

    @property
    def want(self) -> Want:
        return Want(self.fetch.keys[self.done :], self.fetch.targets.blocks[self.done :])


class Copier:
    def __init__(self, engine: Engine, loans: Loans) -> None:
        self._engine = engine
        self._runner = engine.runner
        self._loans = loans
        self._seconds_per_block = {HOST: 0.0}
        self._lanes: dict[str, deque[Errand]] = {}  # Each has a thread for as long as it is listed.
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(MAX_THREADS, "copy")

    def start(self, copies: list[Fetch | Offload]) -> None:
        if offloads := [each for each in copies if isinstance(each, Offload)]:
            self._spawn(lambda: self._offload(offloads))
        self._move_on([Errand(each, self._sources(each)) for each in copies if isinstance(each, Fetch)])

    def _spawn(self, work: Callable[[], None]) -> None:
        self._threads.submit(work).add_done_callback(Future.result)  # Which logs a bug that the pool would keep.

    def _offload(self, offloads: list[Offload]) -> None:
        for offload in offloads:
            runner, copied = self._runner, False
            try:
                runner.device_tier.copy_to(runner.host_tier, offload.sources.blocks, offload.targets.blocks)
                copied = True
            except Exception:
                log.exception("blocks could not be copied to the host tier")
            with self._engine.scheduling() as scheduler:
                scheduler.cache.finish_offload(offload, copied=copied)

    def _sources(self, fetch: Fetch) -> list[str]:
        sources = [HOST] * bool(fetch.on_host.blocks) + [lender.address for lender in fetch.lenders]
        return sorted(sources, key=lambda source: self._seconds_per_block.get(source, math.inf))

    def _move_on(self, errands: list[Errand]) -> None:
        """Each to the lane of its next source, or else back to the scheduler."""
        finished = []
        with self._lock:
            for errand in errands:
                if not errand.sources or errand.done == len(errand.fetch.keys):
                    finished.append(errand)
                    continue
                if (source := errand.sources[0]) not in self._lanes:
                    self._lanes[source] = deque()
                    self._spawn(functools.partial(self._serve, source))
                self._lanes[source].append(errand)
        if finished:
            with self._engine.scheduling() as scheduler:
                for errand in finished:
                    scheduler.finish_fetch(errand.fetch, errand.transfers)

    def _serve(self, source: str) -> None:
        while errands := self._take_turn(source, SHARED_COPY_BYTES):
            try:
                delivered = self._deliver(source, errands)
            except Exception:
                log.exception("blocks could not be copied, and will be computed")
                delivered = False
            if not delivered:  # Those that have queued meanwhile would each wait for it as long again.
                with self._lock:
                    errands += self._lanes[source]
                    self._lanes[source].clear()
                for errand in errands:
                    errand.sources.remove(source)
            self._move_on(errands)

    def _take_turn(self, source: str, room_bytes: int) -> list[Errand]:
        """The errands that go next. With none, the lane is closed."""
        with self._lock:
            lane, errands = self._lanes[source], list[Errand]()
            while lane and room_bytes > 0:
                errands.append(errand := lane.popleft())
                room_bytes -= (len(errand.fetch.keys) - errand.done) * self._runner.block_bytes
            if not errands:
                del self._lanes[source]
            return errands

    def _deliver(self, source: str, errands: list[Errand]) -> bool:
        started_s = time.perf_counter()
        wants = [errand.want for errand in errands]
        if not (delivery := self._restore(errands) if source == HOST else self._loans.borrow(source, wants)):
            return False
        self._runner.wait_for_transfer(blocks := sum(delivery.counts))
        seconds = time.perf_counter() - started_s
        for index, (errand, count) in enumerate(zip(errands, delivery.counts, strict=True)):
            if count:
                tokens = errand.fetch.tokens_in(errand.done + count) - errand.fetch.tokens_in(errand.done)
                size = count * self._runner.block_bytes
                errand.transfers.append(
                    pb.Transfer(transport=delivery.transport, tokens=tokens, bytes=size, seconds=seconds)
                )
                errand.done += count
            elif index not in delivery.deferred:
                errand.sources.remove(source)
        if blocks:
            usual = self._seconds_per_block.get(source, seconds / blocks)
            self._seconds_per_block[source] = usual + SMOOTHING * (seconds / blocks - usual)
        return True

    def _restore(self, errands: list[Errand]) -> Delivery:
        held = [errand.fetch.on_host.blocks[errand.done :] for errand in errands]
        for errand, blocks in zip(errands, held, strict=True):
            self._runner.host_tier.copy_to(self._runner.device_tier, blocks, errand.want.targets)
        return Delivery(list(map(len, held)), HOST_TRANSPORT)
