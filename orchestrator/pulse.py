"""The last few minutes, second by second, for those who have no Prometheus: the status page and the autoscaler."""

import asyncio
from collections import Counter, deque
from collections.abc import Iterable

from orchestrator.metrics import SECONDS, Metrics

KEPT_S = 300

Beat = Counter[str]
"""What was added in one second: to each token counter by its name, and to each histogram's buckets as `name bound`."""


class Pulse:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._beats: deque[Beat] = deque(maxlen=KEPT_S)

    def latest(self, seconds: int) -> list[Beat]:
        """The newest first, so that orchestrators' beats line up with no clock in common."""
        return list(reversed(self._beats))[:seconds]

    async def keep(self) -> None:
        loop, before = asyncio.get_running_loop(), self._totals()
        due_s = loop.time()
        while True:
            due_s += 1
            await asyncio.sleep(due_s - loop.time())
            now = self._totals()
            self._beats.append(now - before)
            before = now

    def _totals(self) -> Beat:
        metrics, totals = self._metrics, Beat()
        for name, counter in {"prompt": metrics.prompt_tokens, "generation": metrics.generation_tokens}.items():
            totals[name] = sum(int(sample.value) for family in counter.collect() for sample in family.samples)
        for name, histogram in {"ttft": metrics.time_to_first_token, "gap": metrics.inter_token_latency}.items():
            at_most = [int(sample.value) for family in histogram.collect() for sample in family.samples]
            for bound, count, below in zip(SECONDS, at_most, [0, *at_most], strict=False):
                totals[f"{name} {bound}"] = count - below
        return totals


def total(beats: Iterable[dict[str, int]]) -> Beat:
    summed = Beat()
    for beat in beats:
        summed.update(beat)
    return summed


def quantile_s(beat: Beat, histogram: str, share: float) -> float | None:
    """Interpolated within its bucket, as Prometheus does. None if nothing was observed."""
    counts = [beat[f"{histogram} {bound}"] for bound in SECONDS]
    rank = share * sum(counts)
    for low, high, count in zip([0, *SECONDS], SECONDS, counts, strict=False):
        if count and rank <= count:
            return low + (high - low) * rank / count
        rank -= count
    return None
