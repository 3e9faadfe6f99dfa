"""Decides which tokens each step computes, and which jobs hold blocks. Plain Python over integers.

A new request, a hand-off, a preempted job and one whose worker died all start the same way: as a waiting job with
nothing computed, admitted by `_start`.
"""

import math
import time
from bisect import bisect_right, insort

from baton import worker_pb2 as pb
from baton.block_keys import BlockKey
from baton.errors import ApiError, BadRequest
from worker_engine.batch import Batch, Fetch, HandedBack, Sample, StepReport
from worker_engine.cache import Cache
from worker_engine.chunking import Limits, cut
from worker_engine.holdings import Holdings
from worker_engine.job import Job, State
from worker_engine.planner import Plan, plan
from worker_engine.role import Role

MAX_OVERTAKES = 32
"""After this many later arrivals have gone first, by priority or by fitting sooner, a job lets no more by."""
MAX_MISFITS = 64
"""How many jobs that cannot start are passed over in one step, to find one that can."""


class Scheduler:
    def __init__(self, cache: Cache, role: Role, limits: Limits) -> None:
        self.cache = cache
        self.pool = cache.device
        self.role = role
        self.limits = limits
        self._holdings = Holdings(cache, limits.step_tokens)
        self._waiting: list[Job] = []  # By `_queue_order`.
        self._running: dict[Job, None] = {}  # Those that are reserved or fetching too.
        self._parked: set[Job] = set()
        self._fetches: list[Fetch] = []  # For the next batch to start.
        self._prefill_tokens = self._preemptions = 0
        self._report = StepReport()

    # Between steps, or during one

    def add(self, job: Job) -> None:
        if job.state is State.ENDED:
            return
        length = job.known + 1 if self.role.hands_off else job.longest
        needed, rows = (
            self._holdings.count_most(job, length - 1),
            self.limits.step_tokens,
        )
        if length > self.limits.max_seq_len or needed > self.pool.size:
            problem = f"it may reach {length:,} tokens in {needed:,} blocks, and this worker holds at most"
            self.fail(job, BadRequest(f"{problem} {self.limits.max_seq_len:,} tokens and {self.pool.size:,} blocks"))
        elif job.record.beam_width > rows:
            self.fail(job, BadRequest(f"it has {job.record.beam_width} beams, and max_num_tokens is {rows}"))
        else:
            insort(self._waiting, job, key=_queue_order)

    def end(self, job: Job) -> None:
        """For whatever reason, in whatever state."""
        if job.state is State.PARKED:
            self._holdings.withdraw_last(job)
        if job.state is State.WAITING and job in self._waiting:
            self._waiting.remove(job)
        self._parked.discard(job)
        self._release(job, State.ENDED)

    def fail(self, job: Job, error: ApiError) -> None:
        self.end(job)
        self._report.failures.append((job, error))

    def offer(self, job: Job, offer: pb.Offer) -> None:
        if offer.HasField("token"):
            job.commit([offer.token])
        elif offer.HasField("moves"):
            job.branch(offer.moves)
        job.awaits_prefill = not (offer.HasField("token") or offer.HasField("moves"))
        if not job.awaits_prefill or not any(job.windows):  # A window would have moved on by the end.
            job.lenders = [offer.lender]

    def truncate(self, owner: object, truncation: pb.Truncation) -> None:
        self._report.freed.append((owner, truncation.id, sum(map(self.cache.truncate, truncation.cuts))))

    def finish_fetch(self, fetch: Fetch, transfers: list[pb.Transfer]) -> None:
        """Whatever did not arrive is computed."""
        self.cache.take_back(fetch.targets, fetch.on_host)
        if (job := fetch.job).state is not State.FETCHING:
            return
        if not (tokens := sum(transfer.tokens for transfer in transfers)) and any(job.windows):
            self._requeue(job)  # It holds the window at the fetch's end, and must plan again for an earlier one.
            return
        job.started.transfers.extend(transfers)
        self._holdings.advance(job, job.computed + tokens)
        self._settle(job)

    # A step

    def next_batch(self) -> Batch:
        self._grow()
        for job in [job for job in self._running if job.lenders and job.state is State.RESERVED]:
            self._fetch(job, job.lenders[0].tokens)
        self._admit()
        running = State.RUNNING  # An enum's member is slow to look up.
        runnable = [job for job in self._running if job.state is running and self._holdings.furnish(job)]
        shares = self.role.share_out(runnable, self.limits.step_tokens) if runnable else {}
        fetches, self._fetches = self._fetches, []
        return Batch(list(cut(shares, self.limits)), [*fetches, *self.cache.start_offloads()])

    def commit(self, batch: Batch, samples: list[Sample]) -> StepReport:
        running = State.RUNNING
        for chunk, sample in zip(batch.chunks, samples, strict=True):
            job = chunk.job
            if chunk.start < len(job.record.prompt):
                self._prefill_tokens += min(chunk.stop, len(job.record.prompt)) - chunk.start
            if job.state is not running:  # It was cancelled while the step ran.
                continue
            if sample.error:
                self.fail(job, sample.error)
                continue
            for tables in job.groups if chunk.clones else ():
                tables.clones.clear()
            if sample.tokens or sample.moves:
                self._commit_draw(job, sample)
            else:
                job.scores += sample.scores
                self._holdings.advance(job, chunk.stop)
                self._report.progress.append((job, job.computed))
        report, self._report = self._report, StepReport()
        report.cache, report.load, report.idle = self.cache.events(), self.load(), not batch.chunks
        return report

    def load(self) -> pb.Load:
        return pb.Load(
            waiting=len(self._waiting),
            running=len(self._running),
            free_blocks=self.pool.free,
            cached_blocks=self.pool.cached,
            active_blocks=self.pool.active,
            prefill_tokens=self._prefill_tokens,
            preemptions=self._preemptions,
            host_free_blocks=self.cache.host.free,
            host_cached_blocks=self.cache.host.cached,
            host_active_blocks=self.cache.host.active,
        )

    def audit(self) -> None:
        groups = [tables for job in [*self._running, *self._parked] for tables in job.groups]
        self.cache.audit(block for each in groups for block in {b for row in each.rows for b in row[each.first :]})

    def _grow(self) -> None:
        """Preempts for each job that has filled its blocks. Blocks that are being offloaded are waited for."""
        for job in [job for job in self._running if not job.has_room]:
            while job.state is State.RUNNING and not self._holdings.furnish(job) and not self.cache.offloading:
                if not (victim := self.role.victim([job for job in self._running if job.state is State.RUNNING])):
                    break
                self._preempt(victim)

    def _admit(self) -> None:
        if not self._waiting or len(self._running) >= self.limits.max_batch_size:
            return
        promised, misfits = sum(map(self._unmet, self._running)), 0
        coming = {key for job in self._running if job.computed < job.known - 1 for key in _about_to_fill(job)}
        while misfits < min(len(self._waiting), MAX_MISFITS) and len(self._running) < self.limits.max_batch_size:
            job, began_ns = self._waiting[misfits], time.perf_counter_ns()  # Reported, and never consulted.
            chosen = plan(job, self.cache)
            needed = self._holdings.count_needed(job, self.role.reserved_tokens(job), chosen.goal)
            needed += sum(self.pool.count_cached(blocks) - len(blocks) for blocks in chosen.held)
            if self._awaits_twin(job, chosen, coming):
                misfits += 1
            elif needed + promised <= self.pool.available:
                if self._dequeue(misfits):
                    misfits = 0
                self._start(job, chosen)
                job.started.planning_ns = time.perf_counter_ns() - began_ns
                if job in self._running:
                    promised += self._unmet(job)
                    coming.update(_about_to_fill(job))
            elif job.overtaken >= MAX_OVERTAKES:
                return
            else:
                misfits += 1

    def _unmet(self, job: Job) -> int:
        """How many blocks it is promised, beyond those that it has."""
        length = self.role.reserved_tokens(job)
        if length <= job.room and not job.record.beam_width and not job.windows[-1]:
            return 0
        needed = self._holdings.count_needed(job, length, job.computed)
        return max(0, needed - sum(tables.count_blocks() for tables in job.groups))

    def _awaits_twin(self, job: Job, chosen: Plan, coming: set[BlockKey]) -> bool:
        """Whether another job is about to fill the next block that this one needs."""
        block = chosen.held_blocks
        return self.pool.reuse and (block + 1) * job.block_size <= job.reusable and job.key(block) in coming

    def _dequeue(self, place: int) -> bool:
        """Returns whether that changed the order of those left."""
        job, waiting = self._waiting.pop(place), self._waiting
        less_urgent = bisect_right(waiting, (_queue_order(job)[0], math.inf), key=_queue_order)
        passed = [
            other for other in waiting[:place] + waiting[less_urgent:] if other.record.arrived_s < job.record.arrived_s
        ]
        for other in passed:
            other.overtaken += 1
        if reordered := any(other.overtaken == MAX_OVERTAKES for other in passed):
            waiting.sort(key=_queue_order)
        return reordered

    def _start(self, job: Job, chosen: Plan) -> None:
        self._holdings.start(job, chosen)
        job.started = pb.Started(leg=job.leg, device_tokens=job.computed)
        self._running[job] = None
        if job.awaits_prefill:
            self._report.reserved.append(job)
        self._fetch(job, 0 if job.awaits_prefill and any(job.windows) else chosen.reach)

    def _fetch(self, job: Job, reach: int) -> None:
        job.asked, job.lenders = job.lenders, []
        if reach <= job.computed:
            self._settle(job)
        else:
            job.state = State.FETCHING
            self._fetches.append(self._holdings.fetch(job, reach))

    def _settle(self, job: Job) -> None:
        """It has all that it was offered so far."""
        job.state = State.RESERVED if job.awaits_prefill or job.lenders else State.RUNNING
        if job.state is State.RUNNING and job.lacks_files:
            self.fail(job, HandedBack("it must compute media whose files it was not sent"))
        elif job.state is State.RUNNING:
            self._report.started.append((job, job.started, time.monotonic()))

    def _commit_draw(self, job: Job, sample: Sample) -> None:
        if sample.moves:
            self._holdings.advance(job, job.known)
            if parents := job.branch(sample.moves):
                self.pool.unpin(job.fork(parents))
        else:
            job.commit(sample.tokens)
            self._holdings.advance(job, job.known - 1)
        if job.scores:
            sample, job.scores = sample._replace(scores=(*job.scores, *sample.scores)), []
        self._report.drawn.append((job, sample))
        if job.sequence.finish_reason:
            self.end(job)
        elif self.role.hands_off:
            self._park(job)

    def _park(self, job: Job) -> None:
        self._holdings.lend_last(job)
        del self._running[job]
        self._parked.add(job)
        job.state = State.PARKED
        self._report.parked.append(job)

    def _preempt(self, job: Job) -> None:
        # Its lenders may still have cached the full blocks that they lent.
        job.lenders = [
            pb.Lender(address=each.address, tokens=each.tokens - each.tokens % job.block_size) for each in job.asked
        ]
        self._preemptions += 1
        self._requeue(job)

    def _requeue(self, job: Job) -> None:
        self._release(job, State.WAITING)
        insort(self._waiting, job, key=_queue_order)

    def _release(self, job: Job, state: State) -> None:
        self._running.pop(job, None)
        self._holdings.release(job)
        job.state, job.scores, job.encoded, job.tally = state, [], None, None


def _about_to_fill(job: Job) -> list[BlockKey]:
    stop = min(job.known - 1, job.trunk)
    return job.keys(job.computed // job.block_size, stop - stop % job.block_size)


def _queue_order(job: Job) -> tuple[float, float]:
    return (-math.inf, job.record.arrived_s) if job.overtaken >= MAX_OVERTAKES else job.rank
