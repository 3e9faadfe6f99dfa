"""A context worker serves time to first token: short prompts go first, and the oldest always advances."""

from baton.config.schema import RoleName
from worker_engine.job import Job
from worker_engine.role import count_rows, fill

OLDEST_SHARE = 1 / 4


class ContextRole:
    name: RoleName = "context"
    hands_off = True

    def reserved_tokens(self, job: Job) -> int:
        return job.needs_room_for

    def victim(self, running: list[Job]) -> Job | None:
        """A job here has all its blocks set aside from the start."""
        return None

    def share_out(self, runnable: list[Job], budget_tokens: int) -> dict[Job, int]:
        oldest = min(runnable, key=lambda job: job.record.arrived_s)
        queue = sorted(runnable, key=lambda job: (job.record.priority, job.pending, job.record.arrived_s))
        beams = oldest.beams
        assured = min(oldest.pending * beams, max(int(budget_tokens * OLDEST_SHARE), beams))
        place = queue.index(oldest)
        shares = dict(fill(queue[:place], budget_tokens - assured))
        return shares | dict(fill(queue[place:], budget_tokens - count_rows(shares)))
