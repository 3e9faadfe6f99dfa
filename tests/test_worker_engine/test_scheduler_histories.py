"""Any history of arrivals, steps, loans and mishaps keeps the audit, reads the right KV, and comes to an end."""

from hypothesis import settings, stateful
from hypothesis import strategies as st

from baton import worker_pb2 as pb
from baton.groups import in_group
from tests.test_worker_engine.rig import BLOCK, ROLES, Rig, next_moves, next_token, searched_alone
from worker_engine.job import State


class Machine(stateful.RuleBasedStateMachine):
    @stateful.initialize(
        role=st.sampled_from(ROLES),
        blocks=st.integers(3, 12),
        reuse=st.booleans(),
        step_tokens=st.integers(1, 12),
        host_blocks=st.sampled_from([0, 3, 30]),
        windows=st.sampled_from([(0,), (0,), (1,), (6,), (0, 4), (0, 7)]),
    )
    def start(self, role, blocks, reuse, step_tokens, host_blocks, windows):
        drafts = 0 if role.hands_off else 3
        self.rig = Rig(role, blocks * len(windows), reuse, 4, step_tokens, host_blocks, drafts, windows)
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
        for group, first in enumerate(job.first_needed(job.reusable)):
            keys = in_group(job.keys(first, job.reusable), group)
            self.leases.append(lease := self.scheduler.cache.lend(keys))
            assert job.state is not State.PARKED or len(lease.blocks) == len(keys)
            slots = self.rig.slots if lease.pool is self.scheduler.pool else self.rig.host_slots
            for at, block in enumerate(lease.blocks, first):
                assert slots[block, 0] == (group, job.tokens(0, at * BLOCK + 1))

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
        held = {key[:32] for key in [*cache.device._holders, *cache.host._holders]}
        assert held <= set(cache._nodes) == set().union(*cache._children.values()) <= held | set(cache._children)
        for job in self.jobs:
            if not job.record.beam_width:
                ends = range(len(job.record.prompt), job.known)
                assert job.sequence.tokens == [next_token(job.tokens(0, end)) for end in ends]
            elif job.sequence.finish_reason:
                assert job.sequence.tokens == searched_alone(job.record).sequences[0].tokens


TestAnyHistoryKeepsTheAuditAndMakesProgress = Machine.TestCase
TestAnyHistoryKeepsTheAuditAndMakesProgress.settings = settings(max_examples=500, stateful_step_count=40)
