"""Who goes first, who is preempted, and what stays cached."""

import pytest

from baton import worker_pb2 as pb
from ctx_worker.role import ContextRole
from tests.test_worker_engine.rig import ROLES, Rig
from worker_engine.job import State
from worker_engine.scheduler import MAX_OVERTAKES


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


@pytest.mark.parametrize("windows", [(6,), (0, 6)])
def test_a_window_holds_and_fetches_only_the_blocks_that_it_can_see(windows):
    rig, whole = Rig(blocks=64, step_tokens=4, windows=windows), (len(windows) - 1) * 21
    job, held = rig.add([1] * 80, max_tokens=4), []
    while job.state is not State.ENDED:
        held.append(rig.step().load.active_blocks)
    assert max(held) == whole + 3

    rig.add([2] * 81, lent=80)
    assert len(rig.begin().copies[0].keys) == (len(windows) - 1) * 20 + 2


def test_a_sequence_longer_than_the_pool_runs_and_is_reused_and_truncated_with_its_head_long_gone():
    rig = Rig(blocks=8, windows=(6,))
    first = rig.add([1] * 200, max_tokens=3)
    rig.drain()
    rig.add(first.tokens(0, 203))
    assert rig.drain().prefill_tokens == 200 + 3
    assert rig.scheduler.cache.truncate(pb.Cut(parent=first.parent_key(0))) == 7
