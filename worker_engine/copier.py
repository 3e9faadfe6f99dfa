"""Carries out the copies that the scheduler asks for, each on a thread beside the step loop."""

import math
import threading
import time

from baton import worker_pb2 as pb
from baton.protocol import HOST_TRANSPORT
from worker_engine.batch import Fetch
from worker_engine.cache import Offload
from worker_engine.engine import Engine
from worker_engine.loans import Loans

HOST = ""
"""The source that is this worker's own host tier. Any other is a peer's address."""
SMOOTHING = 0.25


class Copier:
    def __init__(self, engine: Engine, loans: Loans) -> None:
        self._engine = engine
        self._runner = engine.runner
        self._loans = loans
        self._seconds_per_block = {HOST: 0.0}

    def start(self, work: Fetch | Offload) -> None:
        target = self._fetch if isinstance(work, Fetch) else self._offload
        threading.Thread(target=target, args=(work,), name="copy", daemon=True).start()

    def _offload(self, offload: Offload) -> None:
        runner, copied = self._runner, False
        try:
            runner.device_tier.copy_to(runner.host_tier, offload.sources.blocks, offload.targets.blocks)
            copied = True
        finally:
            with self._engine.scheduling() as scheduler:
                scheduler.cache.finish_offload(offload, copied=copied)

    def _fetch(self, fetch: Fetch) -> None:
        """Asks each source, the fastest so far first, for what is still missing, until it has no more to give."""
        transfers, done = [], 0
        sources = [HOST, *(lender.address for lender in fetch.lenders)]
        try:
            for source in sorted(sources, key=lambda source: self._seconds_per_block.get(source, math.inf)):
                while done < len(fetch.keys):
                    started_s = time.perf_counter()
                    count, transport = self._take(source, fetch, done)
                    if not count:
                        break
                    self._runner.wait_for_transfer(count)
                    seconds, tokens = (
                        time.perf_counter() - started_s,
                        fetch.tokens_in(done + count) - fetch.tokens_in(done),
                    )
                    size = count * self._runner.block_bytes
                    transfers.append(pb.Transfer(transport=transport, tokens=tokens, bytes=size, seconds=seconds))
                    usual = self._seconds_per_block.get(source, seconds / count)
                    self._seconds_per_block[source] = usual + SMOOTHING * (seconds / count - usual)
                    done += count
        finally:
            with self._engine.scheduling() as scheduler:
                scheduler.finish_fetch(fetch, transfers)

    def _take(self, source: str, fetch: Fetch, done: int) -> tuple[int, str]:
        runner, targets = self._runner, fetch.targets.blocks[done:]
        if source != HOST:
            return self._loans.borrow(source, fetch.keys[done:], targets)
        if blocks := fetch.on_host.blocks[done:]:
            runner.host_tier.copy_to(runner.device_tier, blocks, targets)
        return len(blocks), HOST_TRANSPORT
