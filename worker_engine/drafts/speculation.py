"""Which of a step's chunks get a draft, from which drafter, and when a drafter that misses is left alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

from worker_engine.batch import Chunk, Sample
from worker_engine.chunking import Limits
from worker_engine.job import Job

MISSES_BEFORE_PAUSE = 8
LONGEST_PAUSE_STEPS = 32


class Drafter(ABC):
    """One job's."""

    is_sure = False
    """Whether it is right so often that its tokens are worth their rows even when the step is bound by computing."""
    pause_steps = 0
    _misses = 0

    @abstractmethod
    def propose(self, chunk: Chunk, limit: int) -> list[int]:
        """At most `limit` tokens to follow the chunk."""

    def learn(self, proposed: int, accepted: int) -> None:
        self._misses = 0 if accepted else self._misses + 1
        if self._misses >= MISSES_BEFORE_PAUSE:
            self.pause_steps = min(2 ** (self._misses - MISSES_BEFORE_PAUSE), LONGEST_PAUSE_STEPS)


class Speculation:
    def __init__(self, kinds: Sequence[Callable[[], Drafter]]) -> None:
        """The kinds are asked in this order, until one has a guess."""
        self._kinds = kinds
        self._drafters: WeakKeyDictionary[Job, list[Drafter]] = WeakKeyDictionary()
        self._guessing: dict[Job, Drafter] = {}

    def extend(self, chunks: list[Chunk], limits: Limits) -> list[Chunk]:
        if not (limits.max_draft_len and limits.free_tokens):
            return chunks
        rows, extended = sum(len(chunk.tokens) * (1 + len(chunk.beams)) for chunk in chunks), []
        for chunk in chunks:
            if (rows < limits.free_tokens or chunk.job.constraints) and (draft := self._draft(chunk, rows, limits)):
                rows += len(draft)
                chunk = chunk._replace(tokens=chunk.tokens + draft, picks=1 + len(draft), drafted=len(draft))
            extended.append(chunk)
        return extended

    def learn(self, chunks: list[Chunk], samples: list[Sample]) -> None:
        for chunk, sample in zip(chunks, samples, strict=True) if self._guessing else ():
            if (drafter := self._guessing.pop(chunk.job, None)) and sample.tokens:
                drafter.learn(chunk.drafted, accepted=len(sample.tokens) - 1)

    def _draft(self, chunk: Chunk, rows: int, limits: Limits) -> list[int]:
        job = chunk.job
        if chunk.stop < job.known or job.record.beam_width or job.scores_prompt:
            return []
        # A draft takes no block of its own, and cannot run past the answer's last token.
        room = min(min(map(len, chunk.tables)) * job.block_size, job.longest - 1) - job.known
        room = min(room, limits.max_draft_len, limits.step_tokens - rows)
        if job not in self._drafters:
            self._drafters[job] = [kind() for kind in self._kinds]
        for drafter in self._drafters[job]:
            limit = room if drafter.is_sure else min(room, limits.free_tokens - rows)
            if drafter.pause_steps:
                drafter.pause_steps -= 1
            elif limit > 0 and (draft := drafter.propose(chunk, limit)):
                self._guessing[job] = drafter
                return draft
        return []
