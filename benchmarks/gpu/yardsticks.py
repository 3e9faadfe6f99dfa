"""What Baton is measured against: this device's own limits, and transformers."""

import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

from baton.config.schema import Config
from benchmarks.gpu.subject import DEVICE, ON_GPU, SHAPES, SHRINK, Load, Row, finish
from worker_engine.models.families import read_spec
from worker_engine.timing import Timing


def least_s(work: Callable[[], object], tries: int = 5) -> float:
    times_s = []
    for _ in range(tries):
        finish()
        started_s = time.perf_counter()
        work()
        finish()
        times_s.append(time.perf_counter() - started_s)
    return min(times_s)


def limits() -> dict[str, float]:
    """A copy's bytes count twice, as read and as written."""
    source, target = torch.zeros(2, (2 << 30) // SHRINK, dtype=torch.uint8, device=DEVICE)
    matrix = torch.randn(side := 8192 // SHRINK, side, dtype=torch.bfloat16 if ON_GPU else None, device=DEVICE)
    return {
        "memory_bytes_per_s": 2 * source.nbytes / least_s(lambda: target.copy_(source)),
        "flops": 2 * side**3 / least_s(lambda: matrix @ matrix),
    }


def roofline(row: Row, measured: dict[str, float]) -> float:
    config, (users, tokens_in, tokens_out) = Config(simulation=measured, quantization=row.quantization), row.load
    timing = Timing.of(read_spec(SHAPES), config, config.generation_servers)
    prefill_s = max(timing.weights_s, users * tokens_in * (timing.token_s + tokens_in / 2 * timing.pair_s))
    step_s = max(timing.weights_s, users * timing.token_s) + users * (tokens_in + tokens_out / 2) * timing.key_s
    return row.load.figure(prefill_s, prefill_s + (tokens_out - 1) * step_s)


class Transformers:
    """`generate` on one batch, in this process, with its default attention and cache."""

    def __init__(self, folder: Path) -> None:
        with DEVICE:
            config = transformers.AutoConfig.from_pretrained(folder)
            self._model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def measure(self, load: Load) -> float:
        prompts = torch.randint(1, 256, (load.users, load.tokens_in), device=DEVICE)

        def generate(count: int) -> None:
            lengths = {"min_new_tokens": count, "max_new_tokens": count}
            self._model.generate(prompts, attention_mask=torch.ones_like(prompts), do_sample=False, **lengths)

        ttft_s = least_s(lambda: generate(1), tries=2)
        return load.figure(ttft_s, least_s(lambda: generate(load.tokens_out), tries=1))
