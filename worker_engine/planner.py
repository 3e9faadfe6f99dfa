"""Where each block of a job will come from.

A plan starts from the most that can be reused and says what room that needs. It does one look-up for each block and
never searches, so how much is reused depends on what is cached, and not on load or timing.
"""

from typing import NamedTuple

from worker_engine.job import Job
from worker_engine.pool import BlockPool


class Plan(NamedTuple):
    held: list[int]
    """The leading blocks, which this pool has."""
    reach: int
    """How many leading tokens need no computing, once the lenders have sent the blocks after those."""
    reusable: int
    """How many could at best: the last token is always computed, for its logits."""


def plan(job: Job, pool: BlockPool) -> Plan:
    reusable = 0 if job.scores_prompt else job.known - 1
    held = pool.match(job.keys(0, reusable - reusable % job.block_size)) if pool.reuse else []
    lent = [lender.tokens for lender in job.lenders if lender.tokens <= reusable]
    return Plan(held, max([len(held) * job.block_size, *lent]), reusable)
