"""How long a worker takes to plan and admit a long next turn, in a pool that other sessions have filled."""

import random
import statistics
from collections.abc import Iterator

from baton import worker_pb2 as pb
from baton.record import Record
from gen_worker.role import GenerationRole
from worker_engine.batch import Sample, StepReport
from worker_engine.cache import Cache
from worker_engine.chunking import Limits
from worker_engine.job import Job
from worker_engine.pool import BlockPool
from worker_engine.scheduler import Scheduler

BLOCK_SIZE, HISTORY_TOKENS = 16, 130_000


def admit(scheduler: Scheduler, prompt: list[int], max_tokens: int) -> StepReport:
    job = Job(Record(prompt, pb.Sampling(max_tokens=max_tokens)), BLOCK_SIZE)
    job.keys(0, job.known)  # A worker hashes a prompt as it arrives, off the step loop.
    scheduler.add(job)
    report = scheduler.commit(scheduler.next_batch(), [Sample((0,))])
    scheduler.end(job)
    return report


def planning_ms(pool_tokens: int) -> Iterator[float]:
    pool = BlockPool(pool_tokens // BLOCK_SIZE)
    scheduler = Scheduler(Cache(pool), GenerationRole("GUARANTEED_NO_EVICT"), Limits(8, pool_tokens, pool_tokens))
    for session in range(pool_tokens // HISTORY_TOKENS + 1):
        admit(scheduler, history := random.Random(session).choices(range(50_000), k=HISTORY_TOKENS), 1)
    for turn in range(40):
        prompt = history + [turn] * 200
        ((_, started, _),) = admit(scheduler, prompt, pool_tokens - len(prompt)).started
        assert started.device_tokens == HISTORY_TOKENS
        yield started.planning_ns / 1e6


if __name__ == "__main__":
    pools = 262_144, 2_621_440
    turns = list(zip(*map(planning_ms, pools), strict=True))  # The pools take turns, and so share any noise.
    for tokens, times_ms in zip(pools, zip(*turns, strict=True), strict=True):
        print(f"{HISTORY_TOKENS:,} tokens in a pool of {tokens:,}: {statistics.median(times_ms):.2f} ms")
