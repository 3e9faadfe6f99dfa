"""Gives jobs their blocks and takes them back, in every group of layers. The scheduler decides when."""

from baton.groups import in_group
from worker_engine.batch import Fetch
from worker_engine.cache import Cache
from worker_engine.job import Job
from worker_engine.planner import Plan
from worker_engine.tables import Tables

WINDOW_STEP_POOL_SHARE = 1 / 4


def most_ahead(pool_blocks: int, block_size: int, step_tokens: int) -> int:
    """For how many tokens a group with a window gets blocks at a time. Other groups get all at the start."""
    return min(step_tokens, max(1, int(pool_blocks * WINDOW_STEP_POOL_SHARE)) * block_size)


def longest_sequence(pool_blocks: int, block_size: int, step_tokens: int, windows: tuple[int, ...]) -> int | None:
    """How many tokens' KV one sequence may have. None if there is no limit."""
    sliding = -(-windows[-1] // block_size) + -(-most_ahead(pool_blocks, block_size, step_tokens) // block_size) + 1
    if not windows[-1] or sliding * len(windows) > pool_blocks:
        return pool_blocks // len(windows) * block_size
    return None if windows[0] else (pool_blocks - sliding) * block_size


class Holdings:
    def __init__(self, cache: Cache, step_tokens: int) -> None:
        self._cache, self._pool = cache, cache.device
        self._step_tokens = step_tokens

    def count_needed(self, job: Job, length: int, computed: int) -> int:
        """The most blocks that the job will hold, on its way from there to this length."""
        return job.blocks_needed(length, min(self._ahead(job), max(1, job.needs_room_for - computed)))

    def count_most(self, job: Job, length: int) -> int:
        """The same, however often it starts over."""
        return job.blocks_needed(length, self._ahead(job))

    def start(self, job: Job, chosen: Plan) -> None:
        """Pins what is reused before making room, so that making room cannot evict it."""
        for blocks in chosen.held:
            self._pool.pin(blocks)
        job.computed, job.groups = chosen.held_blocks * job.block_size, []
        for window, first, blocks in zip(job.windows, job.first_needed(chosen.goal), chosen.held, strict=True):
            count = self._stop(job, window, chosen.goal) - first - len(blocks)
            job.groups.append(Tables(blocks + self._pool.allocate(count), first))

    def fetch(self, job: Job, reach: int) -> Fetch:
        """Of the blocks that it lacks before `reach`."""
        keys, targets, cache = [], list[int](), self._cache
        for group, tables in enumerate(job.groups):
            start = max(tables.first, job.computed // job.block_size)
            keys += in_group(job.keys(start, reach), group)
            targets += tables.rows[0][start : job.blocks_for(reach)]
        on_host = cache.lease(cache.host, cache.host.match(keys))
        return Fetch(job, keys, cache.lease(self._pool, targets), reach - job.computed, on_host, job.asked)

    def furnish(self, job: Job) -> bool:
        """Gives the job the blocks that its next step will write to, if there are enough."""
        if job.has_room:
            return True
        if job.computed >= job.trunk and job.beams < len(job.record.sequences):  # Resumed beams part here.
            job.fork([0] * len(job.record.sequences))
        vacancies = [
            tables.vacancies(job.computed // job.block_size, self._stop(job, window, job.computed))
            for tables, window in zip(job.groups, job.windows, strict=True)
        ]
        if sum(map(len, vacancies)) > self._pool.available:
            return False
        for tables, vacant in zip(job.groups, vacancies, strict=True):
            tables.fill(vacant, self._pool.allocate(len(vacant)), job.blocks_for(job.computed))
        return True

    def advance(self, job: Job, computed: int) -> None:
        """Lets others find the blocks that are now full, and lets go of those that have left a window."""
        start, job.computed = job.computed // job.block_size, computed
        if start == computed // job.block_size:
            return
        for group, (tables, first) in enumerate(zip(job.groups, job.first_needed(computed), strict=True)):
            for index in range(max(start, tables.first), min(computed, job.trunk) // job.block_size):
                self._cache.publish(job, group, index, tables.rows[0][index])
            self._cache.let_go(tables.slide(first))

    def lend_last(self, job: Job) -> None:
        """Its last blocks are lent too, though not full, so that the borrower computes no token of the prompt."""
        for group, block in enumerate(self._partial_blocks(job)):
            self._pool.publish(block, in_group(job.keys(job.reusable // job.block_size, job.reusable), group)[0])

    def withdraw_last(self, job: Job) -> None:
        for block in self._partial_blocks(job):
            self._pool.forget(block)

    def release(self, job: Job) -> None:
        for group, tables in enumerate(job.groups):
            self._pool.unpin(tables.fork([0]))
            self._cache.release(job, group, tables.first, tables.rows[0][tables.first :])
        job.groups, job.computed = [], 0

    def _partial_blocks(self, job: Job) -> list[int]:
        last, rest = divmod(job.reusable, job.block_size)
        return [tables.rows[0][last] for tables in job.groups if rest and last >= tables.first]

    def _ahead(self, job: Job) -> int:
        return most_ahead(self._pool.size, job.block_size, self._step_tokens)

    def _stop(self, job: Job, window: int, computed: int) -> int:
        return job.blocks_for(min(job.needs_room_for, computed + self._ahead(job)) if window else job.needs_room_for)
