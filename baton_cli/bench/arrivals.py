"""Requests that arrive whatever the server is doing: from a trace, or at random. And how well they were served."""

import random
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from baton_cli.bench.traces import Arrival, read_trace
from baton_cli.bench.workloads import percentile


@dataclass(frozen=True)
class Demand:
    trace: Path | None = None
    rate: float | None = None
    """Requests a second. A trace is sped up or slowed down to it."""
    requests: int = 1000
    input_tokens: int = 1000
    output_tokens: int = 200
    shrink: int = 1
    """Divides a trace's lengths."""

    def arrivals(self, seed: int) -> list[Arrival]:
        if not self.trace:
            chance = random.Random(seed)
            times_s = accumulate((chance.expovariate(self.rate or 1) for _ in range(self.requests - 1)), initial=0.0)
            return [
                Arrival(at_s, [(index, self.input_tokens)], self.output_tokens) for index, at_s in enumerate(times_s)
            ]
        read = sorted(read_trace(self.trace, self.requests))
        span_s = read[-1].at_s - read[0].at_s
        stretch = len(read) / self.rate / span_s if self.rate and span_s else 1
        return [
            Arrival(
                (at_s - read[0].at_s) * stretch,
                [(name, max(1, tokens // self.shrink)) for name, tokens in blocks],
                max(1, output_tokens // self.shrink),
            )
            for at_s, blocks, output_tokens in read
        ]


class Served(NamedTuple):
    ended_s: float
    ttft_s: float
    gap_s: float
    """The mean, between its tokens."""
    prompt_tokens: int
    cached_tokens: int


class Targets(NamedTuple):
    ttft_s: float
    gap_s: float


def summarise(served: list[Served], requests: int, targets: Targets) -> dict[str, float]:
    """Goodput is the requests a second that met both targets. One that failed met neither."""
    good = sum(each.ttft_s <= targets.ttft_s and each.gap_s <= targets.gap_s for each in served)
    seconds = max((each.ended_s for each in served), default=1)
    return {
        "goodput": good / seconds,
        "good_share": good / requests,
        "throughput": len(served) / seconds,
        "failed": requests - len(served),
        "ttft_p50_s": percentile([each.ttft_s for each in served], 0.5),
        "ttft_p90_s": percentile([each.ttft_s for each in served], 0.9),
        "gap_p50_s": percentile([each.gap_s for each in served], 0.5),
        "gap_p90_s": percentile([each.gap_s for each in served], 0.9),
        "reused_share": sum(each.cached_tokens for each in served) / (sum(each.prompt_tokens for each in served) or 1),
    }
