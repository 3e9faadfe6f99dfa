"""The scheduler and the pool, over a make-believe model whose KV is the token prefix that a slot stands for."""

import itertools
import zlib

import pytest
from hypothesis import settings, stateful
from hypothesis import strategies as st

from baton import worker_pb2 as pb
from baton.block_keys import count_shared
from baton.errors import ApiError
from baton.record import Record
from ctx_worker.role import ContextRole
from gen_worker.role import GenerationRole
from worker_engine.batch import Sample
from worker_engine.cache import Cache, Offload
from worker_engine.chunking import Limits
from worker_engine.job import Job, State
from worker_engine.pool import BlockPool
from worker_engine.scheduler import MAX_OVERTAKES, Scheduler

BLOCK = 4
ROLES = [ContextRole(), GenerationRole("MAX_UTILIZATION"), GenerationRole("GUARANTEED_NO_EVICT")]


def next_token(prefix):
    return zlib.crc32(bytes(prefix)) % 2


def next_moves(prefixes, width):
    """Beams fork and die out at random, and are as likely as their tokens make them."""
    options = [
        (-zlib.crc32(bytes([*seen, token])), parent, token) for parent, seen in enumerate(prefixes) for token in (0, 1)
    ]
    logprobs, parents, tokens = zip(*sorted(options, reverse=True)[:width], strict=True)
    return pb.Moves(parents=parents, tokens=tokens, logprobs=logprobs)


def searched_alone(record):
    alone = Record(record.prompt, record.sampling)
    while not alone.sequences[0].finish_reason:
        alone.branch(next_moves([alone.prompt + beam.tokens for beam in alone.sequences], alone.beam_width))
    return alone


def copy_blocks(source, sources, target, targets):
    for (start, to), offset in itertools.product(zip(sources, targets, strict=False), range(BLOCK)):
        target[to, offset] = source[start, offset]


class Rig:
    def __init__(self, role=ROLES[1], blocks=16, reuse=True, max_batch_size=8, step_tokens=16, host_blocks=0, drafts=0):
        self.scheduler = Scheduler(
            Cache(BlockPool(blocks, reuse=reuse), host_blocks),
            role,
            Limits(max_batch_size, step_tokens, 10_000, drafts, 8),
        )
        self.slots, self.host_slots = {}, {}
        self.fetches = []
        self.clock = itertools.count()

    def add(self, prompt, max_tokens=1, priority=0, lent=0, salt="", reserve=False, width=0, media=()):
        record = Record(
            list(prompt),
            pb.Sampling(max_tokens=max_tokens, beams=pb.BeamSearch(width=width)),
            media=[pb.Medium(digest=b"file", start=start, stop=start + 2) for start in media],
            cache_salt=salt,
            priority=priority,
            arrived_s=next(self.clock),
        )
        job = Job(record, BLOCK, lenders=[pb.Lender(tokens=lent)] if lent else [], awaits_prefill=reserve)
        job.files = {b"file": b""}
        self.scheduler.add(job)
        return job

    def write(self, tokens, blocks, start, stop):
        for position in range(start, stop):
            self.slots[blocks[position // BLOCK], position % BLOCK] = tokens[: position + 1]

    def begin(self):
        batch = self.scheduler.next_batch()
        self.fetches += [
            each if isinstance(each, Offload) else (each, each.job.blocks, each.job.computed) for each in batch.copies
        ]
        rows = sum(len(stretch.tokens) for chunk in batch.chunks for stretch in chunk.stretches)
        media = [
            each
            for chunk in batch.chunks
            for each in chunk.job.media(chunk.start, chunk.stop)
            if each.start >= chunk.start
        ]
        assert rows <= self.scheduler.limits.step_tokens and len(media) <= 1
        return batch

    def compute(self, chunk):
        """Returns what each of its sequences has seen."""
        for (source, target), offset in itertools.product(chunk.clones, range(BLOCK)):
            self.slots[target, offset] = self.slots.get((source, offset))
        beams = list(zip(chunk.job.record.sequences, chunk.stretches, strict=False))
        prefixes = [chunk.job.tokens(0, chunk.start, beam) + stretch.tokens for beam, stretch in beams]
        for seen, stretch in zip(prefixes, chunk.stretches, strict=True):
            self.write(seen, stretch.blocks, chunk.start, chunk.stop)
        for seen, stretch in zip(prefixes, chunk.stretches, strict=True):
            for position in range(chunk.stop):
                assert self.slots[stretch.blocks[position // BLOCK], position % BLOCK] == seen[: position + 1]
        return prefixes

    def finish(self, batch, failing=None):
        samples = []
        for chunk in batch.chunks:
            seen = (prefixes := self.compute(chunk))[0]
            if chunk.job.record.beam_width and chunk.picks and chunk.job is not failing:
                samples.append(Sample(moves=next_moves(prefixes, chunk.job.record.beam_width)))
                continue
            first = chunk.stop - chunk.drafted - chunk.start
            tokens = [next_token(seen[: chunk.start + first + index]) for index in range(chunk.picks)]
            tokens = tokens[: 1 + count_shared(tokens, chunk.tokens[first:])]
            samples.append(Sample(error=ApiError("injected")) if chunk.job is failing else Sample(tuple(tokens)))
        report = self.scheduler.commit(batch, samples)
        self.scheduler.audit()
        return report

    def step(self):
        return self.finish(self.begin())

    def land(self, blocks=10_000):
        """Ends the oldest copy, of which only so many blocks arrive."""
        if isinstance(copy := self.fetches.pop(0), Offload):
            copy_blocks(self.slots, copy.sources.blocks, self.host_slots, copy.targets.blocks)
            self.scheduler.cache.finish_offload(copy, copied=blocks > 0)
            return
        fetch, table, start = copy
        tokens = min(fetch.tokens, blocks * BLOCK)
        self.write(fetch.job.tokens(0, start + tokens), table, start, start + tokens)
        copy_blocks(self.host_slots, fetch.on_host.blocks[:blocks], self.slots, fetch.targets.blocks)
        self.scheduler.finish_fetch(fetch, [pb.Transfer(tokens=tokens)])

    def drain(self):
        for _ in range(5000):
            if (report := self.step()).idle:
                return report.load
        raise AssertionError("it never ends")


class Machine(stateful.RuleBasedStateMachine):
    @stateful.initialize(
        role=st.sampled_from(ROLES),
        blocks=st.integers(3, 12),
        reuse=st.booleans(),
        step_tokens=st.integers(1, 12),
        host_blocks=st.sampled_from([0, 3, 30]),
    )
    def start(self, role, blocks, reuse, step_tokens, host_blocks):
        self.rig = Rig(role, blocks, reuse, 4, step_tokens, host_blocks, drafts=0 if role.hands_off else 3)
        self.scheduler, self.jobs, self.leases = self.rig.scheduler, [], []

    def live(self, *states):
        return [job for job in self.jobs if job.state in (states or set(State) - {State.ENDED})]

    @stateful.rule(
        shared=st.integers(0, 12), own=st.lists(st.integers(0, 1), min_size=1, max_size=8),
        max_tokens=st.integers(1, 20), priority=st.integers(-1, 1),
        way=st.sampled_from(["new", "handed off", "reserved"]),
        width=st.sampled_from([0, 0, 2, 3]), pictured=st.booleans(),
    )  # fmt: skip
    def arrive(self, shared, own, max_tokens, priority, way, width, pictured):
        prompt, reserve = [0] * shared + own, way == "reserved" and max_tokens > 1 and not self.scheduler.role.hands_off
        lent, media = (len(prompt) - 1) * (way == "handed off"), range(1, shared - 2, 3) if pictured else ()
        self.jobs.append(self.rig.add(prompt, max_tokens, priority, lent, "", reserve, width, media))

    @stateful.rule(blocks=st.integers(0, 6))
    def offer(self, blocks):
        for job in [job for job in self.live(State.RESERVED, State.FETCHING) if job.awaits_prefill]:
            prompt, width = job.record.prompt, job.record.beam_width
            drawn = {"moves": next_moves([prompt], width)} if width else {"token": next_token(prompt)}
            lender = pb.Lender(tokens=min(job.known, blocks * BLOCK))
            self.scheduler.offer(job, pb.Offer(lender=lender, **drawn if blocks * BLOCK >= job.known else {}))

    @stateful.precondition(lambda self: self.jobs)
    @stateful.rule(index=st.integers(0, 20), block=st.integers(0, 3))
    def truncate(self, index, block):
        job = self.jobs[index % len(self.jobs)]
        self.scheduler.cache.truncate(pb.Cut(parent=job.parent_key(min(block, job.trunk // BLOCK))))

    @stateful.rule(
        index=st.integers(0, 20), mishap=st.sampled_from([None, None, None, "cancel", "fail"]), steps=st.integers(1, 6)
    )
    def step(self, index, mishap, steps):
        for _ in range(steps):
            running = self.live(State.RUNNING)
            held_up = self.leases or self.rig.fetches or self.live(State.PARKED, State.RESERVED)
            batch = self.rig.begin()
            if self.live() and not held_up:
                assert batch.chunks or batch.copies or self.live(State.RESERVED), (
                    "there is work, and nothing in its way"
                )
            assert not running or running[0].state is State.RUNNING, "the oldest was preempted"
            assert self.scheduler.role is ROLES[1] or not self.scheduler.load().preemptions
            target = self.live()[index % len(self.live())] if self.live() and mishap else None
            if mishap == "cancel" and target:
                self.scheduler.end(target)
            self.rig.finish(batch, target if mishap == "fail" else None)
            mishap = None

    @stateful.precondition(lambda self: self.rig.fetches)
    @stateful.rule(blocks=st.integers(0, 6))
    def land(self, blocks):
        self.rig.land(blocks)

    @stateful.precondition(lambda self: self.jobs)
    @stateful.rule(index=st.integers(0, 20))
    def lend(self, index):
        job = self.jobs[index % len(self.jobs)]
        self.leases.append(lease := self.scheduler.cache.lend(job.keys(0, job.reusable)))
        if job.state is State.PARKED:
            assert len(lease.blocks) == len(job.blocks)
        for index, block in enumerate(lease.blocks):
            assert (self.rig.slots if lease.pool is self.scheduler.pool else self.rig.host_slots)[
                block, 0
            ] == job.tokens(0, index * BLOCK + 1)

    @stateful.precondition(lambda self: self.leases)
    @stateful.rule()
    def take_back(self):
        self.scheduler.cache.take_back(self.leases.pop())

    @stateful.invariant()
    def audit(self):
        self.scheduler.audit()

    def teardown(self):
        if not hasattr(self, "rig"):
            return
        while self.leases:
            self.take_back()
        for _ in range(200):
            self.offer(100)
            while self.rig.fetches:
                self.rig.land()
            for job in self.live(State.PARKED):
                self.scheduler.end(job)
            self.rig.drain()
            if not self.live() and not self.rig.fetches:
                break
        assert not self.live() and not self.scheduler.pool.active and not self.scheduler.cache.host.active
        cache = self.scheduler.cache
        assert (
            set(cache._nodes)
            == {*cache.device._holders, *cache.host._holders}
            == set().union(*cache._children.values())
        )
        for job in self.jobs:
            if not job.record.beam_width:
                ends = range(len(job.record.prompt), job.known)
                assert job.sequence.tokens == [next_token(job.tokens(0, end)) for end in ends]
            elif job.sequence.finish_reason:
                assert job.sequence.tokens == searched_alone(job.record).sequences[0].tokens


TestAnyHistoryKeepsTheAuditAndMakesProgress = Machine.TestCase
TestAnyHistoryKeepsTheAuditAndMakesProgress.settings = settings(max_examples=300, stateful_step_count=40)


def test_what_can_never_fit_fails_at_once():
    rig = Rig(blocks=4)
    too_long, just_fits = rig.add([1] * 10, max_tokens=8), rig.add([1] * 10, max_tokens=7)
    assert [job for job, _ in rig.step().failures] == [too_long]
    rig.drain()
    assert len(just_fits.sequence.tokens) == 7


@pytest.mark.parametrize("role", ROLES[1:])
@pytest.mark.parametrize("priority", [0, -5])
def test_short_or_urgent_prompts_go_by_a_long_one_but_not_for_ever(role, priority):
    rig = Rig(role, blocks=16)
    rig.add([0] * 7, max_tokens=4)
    rig.step()
    long, short = rig.add([1] * 62), []
    while long.state is State.WAITING:
        short.append(rig.add([2] * 7, max_tokens=4, priority=priority))
        rig.step()
        assert len(short) < 2 * MAX_OVERTAKES
    assert sum(job.state is State.ENDED for job in short) >= MAX_OVERTAKES


def test_priority_decides_who_starts_and_who_is_preempted():
    rig = Rig(max_batch_size=1)
    late, urgent = rig.add([1], priority=1), rig.add([2], priority=-1)
    assert [job for _ in range(2) for job, _ in rig.step().drawn] == [urgent, late]

    rig = Rig(blocks=5)
    jobs = [rig.add([token] * 4, max_tokens=4, priority=priority) for token, priority in enumerate([9, 5, 0])]
    rig.step(), rig.step()
    assert [job.state for job in jobs] == [State.RUNNING, State.WAITING, State.RUNNING]


def test_a_context_worker_serves_a_short_prompt_first_and_still_advances_the_long_one():
    rig = Rig(ContextRole(), blocks=200)
    long = rig.add([1] * 100)
    for token in range(2, 12):
        short, before = rig.add([token] * 12), long.computed
        rig.step()
        assert short.sequence.tokens and long.computed > before


def test_jobs_with_one_uncached_prefix_compute_it_once():
    rig = Rig(blocks=64)
    for token in range(5):
        rig.add([9] * 40 + [token])
    assert rig.drain().prefill_tokens == 41 + 4


@pytest.mark.parametrize(("length", "computed"), [(7, 3), (8, 4), (9, 1)])
def test_a_repeated_prompt_computes_only_its_last_block(length, computed):
    rig = Rig()
    for expected in (length, length + computed):
        rig.add([1] * length)
        assert rig.drain().prefill_tokens == expected


def test_eviction_takes_tails_before_heads_and_shared_prefixes_last():
    rig = Rig(blocks=7)
    first, second = (rig.drain() and rig.add([9] * 8 + [token] * 9) for token in (1, 2))
    held = []
    for blocks in range(1, 8):
        rig.drain()
        rig.scheduler.pool.unpin(rig.scheduler.pool.allocate(blocks))
        held.append([len(rig.scheduler.pool.match(job.keys(0, 16))) for job in (first, second)])
    assert held == [[4, 4], [3, 4], [2, 4], [2, 3], [2, 2], [1, 1], [0, 0]]
