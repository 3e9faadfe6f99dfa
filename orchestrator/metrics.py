"""The whole cluster's Prometheus metrics. No label's value comes from a client."""

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics, generate_latest

from baton import worker_pb2 as pb

SECONDS = [round(digit * 10.0**power, 4) for power in range(-3, 3) for digit in (1, 1.5, 2, 3, 5, 7.5)]


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()
        self._registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"baton_{name}_total", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(f"baton_{name}_seconds", meaning, labels, registry=registry, buckets=SECONDS)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(name, meaning, labels, registry=registry)

        self.time_to_first_token = seconds("time_to_first_token", "From a request's arrival to its first token")
        self.inter_token_latency = seconds("inter_token_latency", "Between two tokens of a sequence")
        self.request_duration = seconds("request_duration", "From a request's arrival to its end")
        self.requests = counter("requests", "Inference requests that have ended", "outcome")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, as in usage")
        self.generation_tokens = counter("generation_tokens", "Completion tokens, as in usage")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens reused before the first prefill", "source")
        self.resumes = counter("resumes", "Sequences resumed on another worker, hand-offs aside", "reason")
        self.gen_request_bytes = counter("gen_request_bytes", "Bytes of requests sent to generation workers")
        self._prefill_tokens = counter("prefill_tokens", "Prompt tokens really computed", "role", "worker")
        self._preemptions = counter("preemptions", "Sequences that gave up their blocks", "worker")
        self._transfer_bytes = counter("kv_transfer_bytes", "KV bytes pulled", "transport")
        self._transfer_seconds = seconds("kv_transfer", "From asking for blocks to having them", "transport")
        self._blocks = gauge("baton_kv_blocks", "KV blocks; pinned ones are active", "role", "worker", "state")
        self._waiting = gauge("vllm:num_requests_waiting", "Sequences that no worker is running")
        self._running = gauge("vllm:num_requests_running", "Sequences that a worker is running")
        self._usage = gauge(
            "vllm:kv_cache_usage_perc", "Share of the generation workers' blocks that is active, 0 to 1"
        )

        # A series that appears with its first event would hide that event from rate().
        for outcome in ("success", "cancelled", "rejected", "error"):
            self.requests.labels(outcome)
        for source in ("device", "host", "peer"):
            self.cached_tokens.labels(source)
        for reason in ("worker_lost", "handed_back"):
            self.resumes.labels(reason)

    def count_work(self, worker: str, role: str, before: pb.Load, now: pb.Load) -> None:
        if now.prefill_tokens > before.prefill_tokens:
            self._prefill_tokens.labels(role, worker).inc(now.prefill_tokens - before.prefill_tokens)
        if now.preemptions > before.preemptions:
            self._preemptions.labels(worker).inc(now.preemptions - before.preemptions)

    def count_transfers(self, started: pb.Started) -> None:
        for transfer in started.transfers:
            self._transfer_bytes.labels(transfer.transport).inc(transfer.bytes)
            self._transfer_seconds.labels(transfer.transport).observe(transfer.seconds)

    def render(self, loads: Iterable[tuple[str, str, pb.Load]], sequences: int) -> bytes:
        """`loads` has the name, role and load of each ready worker; `sequences` is how many are under way."""
        self._blocks.clear()
        running = active = blocks = 0
        for worker, role, load in loads:
            states = {"free": load.free_blocks, "cached": load.cached_blocks, "active": load.active_blocks}
            for state, count in states.items():
                self._blocks.labels(role, worker, state).set(count)
            self._prefill_tokens.labels(role, worker)
            self._preemptions.labels(worker)
            running += load.running
            if role == "generation":
                active, blocks = active + load.active_blocks, blocks + sum(states.values())
        self._running.set(running)
        self._waiting.set(max(0, sequences - running))
        self._usage.set(active / blocks if blocks else 0)
        return generate_latest(self._registry)
