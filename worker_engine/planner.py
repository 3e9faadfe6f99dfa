"""Where each block of a job will come from.

A plan starts from the most that can be reused and says what room that needs. It does one look-up for each block and
never searches, so how much is reused depends on what is cached, and not on load or timing.
"""

from typing import NamedTuple

from baton.groups import find_reusable
from worker_engine.cache import Cache
from worker_engine.job import Job


class Plan(NamedTuple):
    held_blocks: int
    """How many leading blocks' worth of tokens the device has."""
    reach: int
    """How many leading tokens need no computing, once the host and the lenders have delivered."""
    goal: int
    """From where it will compute: there, or after the prefill that it awaits."""
    held: list[list[int]]
    """For each group, the device's blocks that it will still need then."""


def plan(job: Job, cache: Cache) -> Plan:
    keys, size = job.reusable_keys() if cache.device.reuse else [], job.block_size
    count, found = find_reusable(keys, cache.device.match, job.windows, size)
    with_host, _ = find_reusable(keys, cache.host.match, job.windows, size, count)
    reach = max([with_host * size, *(lender.tokens for lender in job.lenders if lender.tokens <= job.reusable)])
    goal = job.known if job.awaits_prefill else reach
    held = [
        blocks[first - found_from : count - found_from]
        for blocks, first, found_from in zip(found, job.first_needed(goal), job.first_needed(count * size), strict=True)
    ]
    return Plan(count, reach, goal, held)
