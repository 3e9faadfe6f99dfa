"""The whole cluster's Prometheus metrics. No label's value comes from a client.

Several orchestrators' counts are labelled and never summed here: a sum would drop when one of them restarts, and
Prometheus would read all that is left of it as new.
"""

import itertools
import math
import time
from bisect import bisect_left
from collections import Counter as Tally
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from baton import worker_pb2 as pb
from baton.config.schema import ROLES

SECONDS = [round(digit * 10.0**power, 4) for power in range(-3, 3) for digit in (1, 1.5, 2, 3, 5, 7.5)]
STATES = "connecting", "ready", "draining", "drained", "lost", "refused"

Counts = dict[str, list[Any]]
"""One orchestrator's counters and histograms, as JSON: its `own`, and those `of_workers`, which all of them see."""


class Level(NamedTuple):
    worker: str
    role: str
    state: str
    load: pb.Load | None
    """None unless it is connected."""


class Gaps(Collector):
    """The one histogram that counts every token, for which the library's is too slow."""

    def __init__(self) -> None:
        self._counts = [0] * (len(SECONDS) + 1)
        self._sum_s = 0.0

    def observe(self, gap_s: float, count: int) -> None:
        self._counts[bisect_left(SECONDS, gap_s)] += count
        self._sum_s += gap_s * count

    def collect(self) -> Iterator[Metric]:
        buckets = list(zip(map(floatToGoString, [*SECONDS, math.inf]), itertools.accumulate(self._counts), strict=True))
        name, meaning = "baton_inter_token_latency_seconds", "Between two tokens of a sequence"
        yield HistogramMetricFamily(name, meaning, buckets, self._sum_s)


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()
        self._began_s = time.monotonic()
        self._own, self._of_workers = CollectorRegistry(), CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            registry = self._of_workers if "worker" in labels else self._own
            return Counter(f"baton_{name}_total", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(f"baton_{name}_seconds", meaning, labels, registry=self._own, buckets=SECONDS)

        self.time_to_first_token = seconds("time_to_first_token", "From a request's arrival to its first token")
        self.inter_token_latency = Gaps()
        self._own.register(self.inter_token_latency)
        self.request_duration = seconds("request_duration", "From a request's arrival to its end")
        self.stages = seconds("request_stage", "The time that a successful request spent in each stage", "stage")
        self.requests = counter("requests", "Inference requests that have ended", "outcome")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, as in usage")
        self.generation_tokens = counter("generation_tokens", "Completion tokens, as in usage")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens reused before the first prefill", "source")
        self.resumes = counter("resumes", "Sequences resumed on another worker, hand-offs aside", "reason")
        self.gen_request_bytes = counter("gen_request_bytes", "Bytes of requests sent to generation workers")
        self.restarts = counter("worker_restarts", "New processes in a worker's place, for any reason", "worker")
        self._prefill_tokens = counter("prefill_tokens", "Prompt tokens really computed", "role", "worker")
        self._preemptions = counter("preemptions", "Sequences that gave up their blocks", "worker")
        self._transfer_bytes = counter("kv_transfer_bytes", "KV bytes pulled", "transport")
        self._transfer_seconds = seconds("kv_transfer", "From asking for blocks to having them", "transport")

        # A series that appears with its first event would hide that event from rate().
        for metric, values in {
            self.requests: ("success", "cancelled", "rejected", "error"),
            self.stages: ("intake", "queue", "prefill", "hand_off", "decode"),
            self.cached_tokens: ("device", "host", "peer"),
            self.resumes: ("worker_lost", "handed_back", "drained"),
            self._transfer_bytes: ("shared_memory", "cuda_ipc", "tcp", "host"),
        }.items():
            for value in values:
                metric.labels(value)

    @property
    def age_s(self) -> float:
        return time.monotonic() - self._began_s

    def greet(self, worker: str, role: str, *, restarted: bool) -> None:
        self.restarts.labels(worker).inc(restarted)
        self._prefill_tokens.labels(role, worker)
        self._preemptions.labels(worker)

    def count_work(self, worker: str, role: str, before: pb.Load, now: pb.Load) -> None:
        if now.prefill_tokens > before.prefill_tokens:
            self._prefill_tokens.labels(role, worker).inc(now.prefill_tokens - before.prefill_tokens)
        if now.preemptions > before.preemptions:
            self._preemptions.labels(worker).inc(now.preemptions - before.preemptions)

    def count_transfers(self, started: pb.Started) -> None:
        for transfer in started.transfers:
            self._transfer_bytes.labels(transfer.transport).inc(transfer.bytes)
            self._transfer_seconds.labels(transfer.transport).observe(transfer.seconds)

    def counts(self) -> Counts:
        return {
            part: [
                (family.name, family.documentation, family.type, [sample[:3] for sample in family.samples])
                for family in registry.collect()
            ]
            for part, registry in {"own": self._own, "of_workers": self._of_workers}.items()
        }


def render(counts: dict[str, Counts], levels: Iterable[Level], sequences: int, *, healthy: bool) -> bytes:
    """`counts` is by orchestrator, or under "" if there is only one. `sequences` is how many are under way."""
    registry = _gauges(list(levels), sequences, healthy, len(counts))
    registry.register(_Merged(counts))
    return generate_latest(registry)


@dataclass(eq=False)
class _Merged(Collector):
    counts: dict[str, Counts]

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for place, (orchestrator, counts) in enumerate(self.counts.items()):
            whose = {"orchestrator": orchestrator} if orchestrator else {}
            for name, meaning, kind, samples in counts["own"] + (counts["of_workers"] if place == 0 else []):
                family = families.setdefault(name, Metric(name, meaning, kind))
                for sample, labels, value in samples:
                    family.add_sample(sample, labels | whose, value)
        yield from families.values()


def _gauges(levels: list[Level], sequences: int, healthy: bool, orchestrators: int) -> CollectorRegistry:
    registry = CollectorRegistry()

    def gauge(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(name, meaning, labels, registry=registry)

    gauge("baton_healthy", "1 while /health is 200").set(healthy)
    gauge("baton_orchestrators", "Orchestrators whose counts are in this scrape").set(orchestrators)
    workers = gauge("baton_workers", "Workers", "role", "state")
    tally = Tally((level.role, level.state) for level in levels)
    for labels in itertools.product(ROLES, STATES):
        workers.labels(*labels).set(tally[labels])

    device = gauge("baton_kv_blocks", "KV blocks; pinned ones are active", "role", "worker", "state")
    host = gauge("baton_kv_host_blocks", "KV blocks of the host tier", "role", "worker", "state")
    queues = gauge("baton_worker_sequences", "Sequences on a worker", "role", "worker", "state")
    running = active = blocks = 0
    for worker, role, _, load in levels:
        if load is None:
            continue
        for state in ("free", "cached", "active"):
            device.labels(role, worker, state).set(getattr(load, f"{state}_blocks"))
            host.labels(role, worker, state).set(getattr(load, f"host_{state}_blocks"))
        for state in ("waiting", "running"):
            queues.labels(role, worker, state).set(getattr(load, state))
        running += load.running
        if role == "generation":
            active += load.active_blocks
            blocks += load.free_blocks + load.cached_blocks + load.active_blocks
    gauge("vllm:num_requests_running", "Sequences that a worker is running").set(running)
    gauge("vllm:num_requests_waiting", "Sequences that no worker is running").set(max(0, sequences - running))
    usage = gauge("vllm:kv_cache_usage_perc", "Share of the generation workers' blocks that is active, 0 to 1")
    usage.set(active / blocks if blocks else 0)
    return registry
