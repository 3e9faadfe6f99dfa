"""The step loop.

Other threads reach the scheduler through `scheduling`, which is never held while the model runs. They can cancel a
job in mid-step: its blocks are then free, but only the loop allocates, so nothing reuses them until the step is over.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

import torch

from baton.errors import ApiError, BadRequest
from baton.grammar import GrammarError
from worker_engine.batch import Chunk, Fetch, Sample, StepReport
from worker_engine.cache import Offload
from worker_engine.device import Device
from worker_engine.drafts.speculation import Speculation
from worker_engine.parallel.sharded import RankLost
from worker_engine.scheduler import Scheduler

log = logging.getLogger(__name__)

LULL_S = 0.1
"""A worker that has been idle for less may have just handed off, and its neighbour needs the cores."""

StartCopies = Callable[[list[Fetch | Offload]], None]


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Device, speculation: Speculation) -> None:
        self.runner = runner
        self.step_started_s: float | None = None
        """None while the engine sleeps."""
        self._scheduler = scheduler
        self._speculation = speculation
        self._lock = threading.Lock()
        self._changed = threading.Event()
        self._stopped = False

    @contextlib.contextmanager
    def scheduling(self) -> Iterator[Scheduler]:
        with self._lock:
            yield self._scheduler
        self._changed.set()

    def run(self, start_copies: StartCopies, publish: Callable[[StepReport], None]) -> None:
        while not self._stopped:
            self._changed.clear()
            self.step_started_s = time.monotonic()
            report = self.step(start_copies)
            publish(report)
            if report.idle:
                self.step_started_s = None
                self._sleep()

    def _sleep(self) -> None:
        self.runner.rest()
        if not self._stopped and not self._changed.wait(LULL_S):
            for _ in self.runner.device_tier.warm(self._scheduler.pool.ever_used):
                if self._changed.is_set():
                    break
            self._changed.wait()

    def stop(self) -> None:
        self._stopped = True
        self._changed.set()

    def step(self, start_copies: StartCopies) -> StepReport:
        with self._lock:
            batch = self._scheduler.next_batch()
        if batch.copies:
            start_copies(batch.copies)
        chunks = self._speculation.extend(batch.chunks, self._scheduler.limits)
        samples = self._compute(chunks) if chunks else []
        self._speculation.learn(chunks, samples)
        with self._lock:
            return self._scheduler.commit(batch, samples)

    def _compute(self, chunks: list[Chunk]) -> list[Sample]:
        """A step changes nothing until it is committed, so one that raises is halved until the failure is one job's."""
        try:
            return self.runner.run(chunks)
        except (torch.AcceleratorError, RankLost):
            raise  # Only new processes get the device or the rank back.
        except Exception as error:
            if len(chunks) == 1 and isinstance(error, GrammarError):
                return [Sample(error=BadRequest(f"its grammar could not be followed: {error}"))]
            if len(chunks) == 1:
                log.exception("a request failed")
                return [Sample(error=ApiError(f"it raised {type(error).__name__}; its log has the details"))]
        half = len(chunks) // 2
        return self._compute(chunks[:half]) + self._compute(chunks[half:])
