"""A generation worker serves the gap between tokens: decodes go first, and prefill takes small steps beside them."""

from baton.config.schema import CapacityPolicy, RoleName
from worker_engine.job import Job
from worker_engine.role import count_rows, fill

PREFILL_SHARE_BESIDE_DECODES = 1 / 4


class GenerationRole:
    name: RoleName = "generation"
    hands_off = False

    def __init__(self, policy: CapacityPolicy) -> None:
        self._preempts = policy == "MAX_UTILIZATION"

    def reserved_tokens(self, job: Job) -> int:
        return job.needs_room_for if self._preempts else job.longest - 1  # The last token needs no KV.

    def victim(self, running: list[Job]) -> Job | None:
        """The least urgent, but never the oldest: that one's progress is what makes room in the end."""
        younger = sorted(running, key=lambda job: job.record.arrived_s)[1:]
        return max(reversed(younger), key=lambda job: job.rank) if younger and self._preempts else None

    def share_out(self, runnable: list[Job], budget_tokens: int) -> dict[Job, int]:
        shares = dict.fromkeys([job for job in runnable if job.pending == 1], 1)
        if (rows := count_rows(shares)) > budget_tokens:
            shares = dict(fill(shares, budget_tokens))
            rows = count_rows(shares)
        if not (prefills := [job for job in runnable if job not in shares]):
            return shares
        if shares:
            share = max(int(budget_tokens * PREFILL_SHARE_BESIDE_DECODES), *(job.beams for job in prefills))
            budget_tokens = min(budget_tokens - rows, share)
        return shares | dict(fill(prefills, budget_tokens))
