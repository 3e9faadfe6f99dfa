"""A decode step of the engine alone, and how much of it is Python, with short contexts and with a long shared one."""

import random
import statistics
import time
from collections.abc import Callable
from typing import Any

from baton import worker_pb2 as pb
from baton.checkpoint import Checkpoint
from baton.config.schema import Config
from baton.record import Record
from gen_worker.role import GenerationRole
from tests.models import SMOL
from worker_engine.cache import Cache
from worker_engine.drafts.speculation import Speculation
from worker_engine.engine import Engine
from worker_engine.job import Job
from worker_engine.ops.cpu.team import Team
from worker_engine.pool import BlockPool
from worker_engine.runner import Runner
from worker_engine.scheduler import Scheduler

STEPS = 40


def lone_engine(config: Config) -> Engine:
    """Of a generation worker that makes no drafts."""
    runner = Runner(config, config.generation_servers, Checkpoint.fetch(config, weights=True))
    scheduler = Scheduler(Cache(BlockPool(runner.blocks)), GenerationRole("MAX_UTILIZATION"), runner.limits(0))
    return Engine(scheduler, runner, Speculation([]))


def prefill(engine: Engine, prompts: list[list[int]], max_tokens: int = 1000) -> list[Job]:
    block_size = engine.runner.fingerprint.tokens_per_block
    jobs = [Job(Record(prompt, pb.Sampling(max_tokens=max_tokens)), block_size) for prompt in prompts]
    with engine.scheduling() as scheduler:
        for job in jobs:
            scheduler.add(job)
    while not all(job.sequence.tokens for job in jobs):
        step(engine)
    return jobs


def step(engine: Engine) -> None:
    engine.step(start_copies=print)  # There are none.


def end(engine: Engine, jobs: list[Job]) -> None:
    with engine.scheduling() as scheduler:
        for job in jobs:
            scheduler.end(job)


def tokens(count: int) -> list[int]:
    return random.choices(range(256), k=count)


def timed(function: Callable[..., None], times_ms: list[float]) -> Callable[..., None]:
    def call(*args: Any) -> None:
        started_s = time.perf_counter()
        function(*args)
        times_ms.append((time.perf_counter() - started_s) * 1e3)

    return call


if __name__ == "__main__":
    engine, long = lone_engine(Config(model=SMOL, device="cpu")), tokens(7900)
    Team.play = timed(Team.play, kernels_ms := [])
    for count, shared, own in ((1, [], 130), (1, long, 20), (16, [], 130), (16, long, 20)):
        jobs, steps_ms = prefill(engine, [shared + tokens(own) for _ in range(count)], max_tokens=200), []
        for _ in range(STEPS):
            timed(step, steps_ms)(engine)
        python_ms = statistics.median(a - b for a, b in zip(steps_ms, kernels_ms[-STEPS:], strict=True))
        print(f"| {count} | {len(shared) + own:,} | {statistics.median(steps_ms):.1f} ms | {python_ms:.1f} ms |")
        end(engine, jobs)
