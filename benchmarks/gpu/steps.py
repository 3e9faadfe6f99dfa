"""Where a step's time goes: the engine alone, under torch's profiler."""

import random
from pathlib import Path

from torch import profiler

from baton import worker_pb2 as pb
from baton.checkpoint import Checkpoint
from baton.config.reader import read_config
from baton.record import Record
from benchmarks.gpu.subject import ON_GPU, Row
from benchmarks.gpu.yardsticks import least_s
from gen_worker.role import GenerationRole
from worker_engine.cache import Cache
from worker_engine.drafts.speculation import Speculation
from worker_engine.engine import Engine
from worker_engine.job import Job
from worker_engine.pool import BlockPool
from worker_engine.runner import Runner
from worker_engine.scheduler import Scheduler


def profile(config_path: Path, rows: list[Row]) -> None:
    """For each row: the whole prefill if that is all it has, or else one step from the middle of its answers."""
    config, _ = read_config(config_path)
    runner = Runner(config, config.generation_servers, Checkpoint.fetch(config, weights=True))
    scheduler = Scheduler(Cache(BlockPool(runner.blocks)), GenerationRole("MAX_UTILIZATION"), runner.limits(0))
    engine = Engine(scheduler, runner, Speculation([]))

    def prefill(users: int, tokens: int, max_tokens: int) -> list[Job]:
        prompts = [random.choices(range(256), k=tokens) for _ in range(users)]
        jobs = [
            Job(Record(prompt, pb.Sampling(max_tokens=max_tokens)), runner.ops.sizes.block_size) for prompt in prompts
        ]
        for job in jobs:
            scheduler.add(job)
        while not all(job.sequence.tokens for job in jobs):
            engine.step(print)
        return jobs

    for name, (users, tokens_in, tokens_out), *_ in rows:
        jobs = prefill(users, tokens_in + tokens_out // 2, 1000) if tokens_out > 1 else []

        def work(decodes: bool = bool(jobs), tokens: int = tokens_in) -> object:
            return engine.step(print) if decodes else prefill(1, tokens, 1)

        print(f"\n{name}: {least_s(work) * 1e3:.2f} ms without the profiler")
        with profiler.profile() as profiled:
            work()
        order = "self_device_time_total" if ON_GPU else "self_cpu_time_total"
        print(profiled.key_averages().table(order, row_limit=12, max_name_column_width=50))
        for job in jobs:
            scheduler.end(job)
