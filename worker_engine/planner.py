"""Where each block of a job will come from.

A plan starts from the most that can be reused and says what room that needs. It does one look-up for each block and
never searches, so how much is reused depends on what is cached, and not on load or timing.
"""

from typing import NamedTuple

from worker_engine.cache import Cache
from worker_engine.job import Job


class Plan(NamedTuple):
    held: list[int]
    """The leading blocks, which the device has."""
    on_host: list[int]
    """Those after them that the host tier has."""
    reach: int
    """How many leading tokens need no computing, once the host and the lenders have delivered."""


def plan(job: Job, cache: Cache) -> Plan:
    keys = job.reusable_keys() if cache.device.reuse else []
    held = cache.device.match(keys)
    on_host = cache.host.match(keys[len(held) :])
    lent = [lender.tokens for lender in job.lenders if lender.tokens <= job.reusable]
    return Plan(held, on_host, max([(len(held) + len(on_host)) * job.block_size, *lent]))
