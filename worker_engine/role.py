"""The policy that makes a worker a context or a generation worker. The mechanisms are the same in both."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from baton.config.schema import RoleName
from worker_engine.job import Job


class Role(Protocol):
    name: RoleName
    hands_off: bool
    """Whether a job parks after one token, for another worker to take over."""

    def reserved_tokens(self, job: Job) -> int:
        """For how many tokens there must be room before the job is admitted."""

    def victim(self, running: list[Job]) -> Job | None:
        """Whom to preempt when a job needs a block and there is none. None makes that job wait."""

    def share_out(self, runnable: list[Job], budget_tokens: int) -> dict[Job, int]:
        """How many positions each job computes in the next step."""


def fill(jobs: Iterable[Job], budget_tokens: int) -> Iterator[tuple[Job, int]]:
    """Gives each job in turn all that it has pending, while the budget lasts."""
    for job in jobs:
        if budget_tokens < (beams := job.beams):
            return
        count = min(job.pending, budget_tokens // beams)
        budget_tokens -= count * beams
        yield job, count


def count_rows(shares: dict[Job, int]) -> int:
    return sum([count * job.beams if job.record.beam_width else count for job, count in shares.items()])
