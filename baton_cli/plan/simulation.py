"""A cluster in virtual time. Routing, scheduling and caching are the real code; a step is only its duration."""

import functools
import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from baton import worker_pb2 as pb
from baton.block_keys import BlockKey
from baton.chain import Chain
from baton.config.schema import ROLES, Config, RoleName
from baton.groups import count_held
from baton.record import Record, Sequence
from baton_cli.bench.arrivals import Served
from baton_cli.bench.traces import Arrival
from ctx_worker.role import ContextRole
from gen_worker.role import GenerationRole
from orchestrator.routers import ROUTERS, Fare, Pin
from worker_engine.batch import Batch, Fetch, Sample, StepReport
from worker_engine.cache import Cache
from worker_engine.chunking import Limits
from worker_engine.job import Job, State
from worker_engine.pool import BlockPool
from worker_engine.scheduler import Scheduler
from worker_engine.timing import Timing


@dataclass(frozen=True)
class Machine:
    """What one worker of a role runs on."""

    timing: Timing
    pool_blocks: int
    limits: Limits
    block_transfer_s: float
    windows: tuple[int, ...]


@dataclass(eq=False)
class Trip:
    arrival: Arrival
    fare: Fare
    prompt_tokens: int
    first_token_s: float = 0.0
    cached_tokens: int = 0
    parked: "tuple[Worker, Job] | None" = None


@dataclass(eq=False)
class Worker:
    name: str
    role: RoleName
    machine: Machine
    scheduler: Scheduler
    hello: pb.Hello
    legs: dict[Job, int] = field(default_factory=dict)
    """With the tokens that each has left to compute before it draws one."""
    keys: set[BlockKey] = field(default_factory=set)
    is_busy: bool = False

    @property
    def prefill_tokens(self) -> int:
        return sum(self.legs.values())

    def held_tokens(self, keys: list[BlockKey]) -> int:
        return count_held(keys, self.keys, self.hello.fingerprint)


class Simulation:
    def __init__(self, config: Config, machines: dict[RoleName, Machine], *, shared_cores: bool) -> None:
        """With `shared_cores`, the workers that are busy each get an equal part of one machine."""
        self._config, self._shared_cores = config, shared_cores
        self._block_size = config.generation_servers.kv_cache_config.tokens_per_block
        self._routers = {role: ROUTERS[config.servers(role).router.type]() for role in ROLES}
        self._workers = {
            role: [self._hire(role, index, machines[role]) for index in range(config.servers(role).num_instances)]
            for role in ROLES
        }
        self._by_name = {worker.name: worker for workers in self._workers.values() for worker in workers}
        self._now_s = self._work_s = 0.0  # The second clock runs only as fast as each busy worker does.
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._steps: list[tuple[float, int, Worker, Batch]] = []
        self._serials = itertools.count()
        self._served: list[Served] = []

    def run(self, arrivals: list[Arrival], template_tokens: int = 0) -> list[Served]:
        """Every prompt starts with the same `template_tokens`."""
        for arrival in arrivals:
            self._after(arrival.at_s, functools.partial(self._arrive, arrival, template_tokens))
        while self._events or self._steps:
            slowness = max(1, len(self._steps)) if self._shared_cores else 1
            step_s = self._now_s + (self._steps[0][0] - self._work_s) * slowness if self._steps else float("inf")
            next_s = min(step_s, self._events[0][0]) if self._events else step_s
            self._now_s, self._work_s = next_s, self._work_s + (next_s - self._now_s) / slowness
            if next_s == step_s:
                self._finish_step(*heapq.heappop(self._steps)[2:])
            else:
                heapq.heappop(self._events)[2]()
        return self._served

    def _hire(self, role: RoleName, index: int, machine: Machine) -> Worker:
        servers = self._config.servers(role)
        policy = (
            ContextRole() if role == "context" else GenerationRole(servers.scheduler_config.capacity_scheduler_policy)
        )
        cache = Cache(BlockPool(machine.pool_blocks, reuse=servers.kv_cache_config.enable_block_reuse))
        hello = pb.Hello(fingerprint=pb.Fingerprint(tokens_per_block=self._block_size, windows=machine.windows))
        return Worker(f"{role}-{index}", role, machine, Scheduler(cache, policy, machine.limits), hello)

    def _after(self, delay_s: float, happen: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self._now_s + delay_s, next(self._serials), happen))

    def _arrive(self, arrival: Arrival, template_tokens: int) -> None:
        prompt = [token for name, tokens in arrival.blocks for token in [name % 2**32] * tokens]
        prompt[:template_tokens] = [0] * min(template_tokens, len(prompt))
        record = Record(prompt, pb.Sampling(max_tokens=arrival.output_tokens), arrived_s=self._now_s)
        keys = Chain(record, self._block_size).reusable_keys()
        trip = Trip(arrival, Fare(keys, repr(arrival.blocks[:2]).encode(), Pin(request=None)), len(prompt))
        holder = max(self._by_name.values(), key=lambda worker: worker.held_tokens(keys))
        lender, conditional = (
            pb.Lender(address=holder.name, tokens=holder.held_tokens(keys)),
            self._config.conditional_disagg_config,
        )
        stays_local = conditional and len(prompt) - lender.tokens <= conditional.max_local_prefill_length
        self._send(trip, "generation" if stays_local or not self._workers["context"] else "context", record, lender)

    def _send(self, trip: Trip, role: RoleName, record: Record, lender: pb.Lender) -> None:
        worker = self._routers[role].choose(self._workers[role], trip.fare)
        job = Job(record, self._block_size, owner=trip, lenders=[lender], windows=worker.machine.windows)
        job.hashed, worker.legs[job] = list(trip.fare.keys), 0 if trip.parked else job.known - lender.tokens
        worker.scheduler.add(job)
        self._start_step(worker)

    def _start_step(self, worker: Worker) -> None:
        if worker.is_busy:
            return
        batch = worker.scheduler.next_batch()
        for fetch in batch.copies:
            assert isinstance(fetch, Fetch)
            self._after(len(fetch.keys) * worker.machine.block_transfer_s, functools.partial(self._land, worker, fetch))
        if batch.chunks:
            worker.is_busy, shares_cores = True, self._shared_cores and bool(self._steps)
            due_s = self._work_s + worker.machine.timing.step_s(batch.chunks, shares_cores=shares_cores)
            heapq.heappush(self._steps, (due_s, next(self._serials), worker, batch))
        else:
            self._hear(worker, worker.scheduler.commit(batch, []))

    def _finish_step(self, worker: Worker, batch: Batch) -> None:
        worker.is_busy = False
        self._hear(worker, worker.scheduler.commit(batch, [Sample((0,) * chunk.picks) for chunk in batch.chunks]))
        self._start_step(worker)

    def _land(self, worker: Worker, fetch: Fetch) -> None:
        lent = self._by_name[fetch.lenders[0].address].scheduler.pool.match(fetch.keys)
        worker.scheduler.finish_fetch(fetch, [pb.Transfer(tokens=fetch.tokens_in(len(lent)))])
        self._start_step(worker)

    def _hear(self, worker: Worker, report: StepReport) -> None:
        if report.cache:
            worker.keys.update(report.cache.stored)
            worker.keys.difference_update(report.cache.evicted)
        for job, started, _ in report.started:
            self._let_lender_go(job.owner)
            if not job.owner.first_token_s:
                job.owner.cached_tokens = started.device_tokens + sum(each.tokens for each in started.transfers)
        for job, computed in report.progress:
            worker.legs[job] = job.known - computed
        for job, _ in report.failures:
            self._let_lender_go(job.owner)
            del worker.legs[job]
        for job, _ in report.drawn:
            trip, worker.legs[job] = job.owner, 0
            trip.first_token_s = trip.first_token_s or self._now_s
            if job.state is State.ENDED:
                del worker.legs[job]
                ttft_s, gap_s = (
                    trip.first_token_s - trip.arrival.at_s,
                    (self._now_s - trip.first_token_s) / max(1, len(job.sequence.tokens) - 1),
                )
                self._served.append(Served(self._now_s, ttft_s, gap_s, trip.prompt_tokens, trip.cached_tokens))
        for job in report.parked:
            job.owner.parked, record = (
                (worker, job),
                replace(job.record, sequences=[Sequence(0, job.sequence.tokens.copy())]),
            )
            lender = pb.Lender(address=worker.name, tokens=job.reusable)
            self._after(0, functools.partial(self._send, job.owner, "generation", record, lender))

    def _let_lender_go(self, trip: Trip) -> None:
        if trip.parked:
            (worker, job), trip.parked = trip.parked, None
            worker.scheduler.end(job)
            del worker.legs[job]
            self._after(0, functools.partial(self._start_step, worker))
