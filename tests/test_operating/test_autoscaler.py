"""The autoscaler's policy, against roles whose latency is that of a queue: it soars as they near their capacity."""

import itertools
import random

from hypothesis import given
from hypothesis import strategies as st

from baton.config.schema import ROLES, AutoscalingConfig
from orchestrator.autoscaler import LOOKS_TO_GROW, Look, Policy, Step

CONFIG = AutoscalingConfig(max_workers=8, time_to_first_token_s=1, inter_token_latency_s=1)


def simulate(loads, counts=(1, 1), noise=0.0):
    """Each load is a pair, in workers' worth. Yields each look's step, and the counts after it."""
    policy, workers, chance = Policy(CONFIG), dict(zip(ROLES, counts, strict=True)), random.Random(0)
    for pair in loads:
        looks = {}
        for role, load in zip(ROLES, pair, strict=True):
            busy = min(0.999, load * chance.uniform(1 - noise, 1 + noise) / workers[role])
            looks[role] = Look(workers[role], 0.1 / (1 - busy), busy * workers[role])
        if step := policy.decide(looks):
            workers = {role: count + (role == step.grow) - (role == step.shrink) for role, count in workers.items()}
        yield step, tuple(workers.values())


def steps_of(*arguments, **options):
    return [step for step, _ in simulate(*arguments, **options) if step]


def test_it_adds_what_the_load_needs_and_gives_it_back_afterwards():
    counts = [each for _, each in simulate([(2.5, 3.5)] * 100 + [(0.1, 0.1)] * 300)]
    assert (counts[99], counts[-1]) == ((3, 4), (1, 1))


def test_at_its_bound_it_moves_workers_to_where_the_load_went():
    assert steps_of([(5, 1)] * 25, counts=(2, 6)) == [Step(grow="context", shrink="generation")] * 4


def test_a_burst_changes_nothing():
    assert steps_of(([(0.5, 0.5)] * 5 + [(9, 9)] * (LOOKS_TO_GROW - 1)) * 50) == []


@given(st.floats(0, 6), st.floats(0, 6), st.integers(1, 4), st.integers(1, 4))
def test_under_a_steady_noisy_load_it_stays_within_bounds_and_no_role_swings(context, generation, first, second):
    counts = [(first, second), *(each for _, each in simulate([(context, generation)] * 1000, (first, second), 0.1))]
    assert all(min(each) >= 1 and sum(each) <= CONFIG.max_workers for each in counts)
    for sizes in zip(*counts, strict=True):
        moves = [after - before for before, after in itertools.pairwise(sizes) if after != before]
        assert len(list(itertools.groupby(moves))) <= 2  # It may try one size too few, once.
