"""Where a step's time goes: the engine alone, under torch's profiler."""

from pathlib import Path

from torch import profiler

from baton.config.reader import read_config
from benchmarks.gpu.subject import ON_GPU, Row
from benchmarks.gpu.yardsticks import least_s
from benchmarks.steps import end, lone_engine, prefill, step, tokens


def profile(config_path: Path, rows: list[Row]) -> None:
    """For each row: the whole prefill if that is all it has, or else one step from the middle of its answers."""
    engine = lone_engine(read_config(config_path)[0])
    for name, (users, tokens_in, tokens_out), *_ in rows:
        jobs = prefill(engine, [tokens(tokens_in + tokens_out // 2) for _ in range(users)] if tokens_out > 1 else [])

        def work(decodes: bool = bool(jobs), count: int = tokens_in) -> object:
            return step(engine) if decodes else prefill(engine, [tokens(count)], max_tokens=1)

        print(f"\n{name}: {least_s(work) * 1e3:.2f} ms without the profiler")
        with profiler.profile() as profiled:
            work()
        order = "self_device_time_total" if ON_GPU else "self_cpu_time_total"
        print(profiled.key_averages().table(order, row_limit=12, max_name_column_width=50))
        end(engine, jobs)
