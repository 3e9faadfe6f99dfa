"""Cuts each job's share of a step into a chunk: trimmed where tokens are dear, and topped up with drafts."""

from collections.abc import Iterator
from dataclasses import dataclass

from worker_engine.batch import Chunk, Stretch
from worker_engine.job import Job
from worker_engine.role import count_rows

MAX_SCORED_TOKENS = 256
"""How many prompt positions get logits in one step; each costs a row of the vocabulary's size."""


@dataclass(frozen=True)
class Limits:
    max_batch_size: int
    step_tokens: int
    max_seq_len: int
    max_draft_len: int = 0
    free_tokens: int = 0
    """Drafts only fill a step up to this size, within which they cost next to nothing."""
    step_media: int = 1
    """How many media a step may begin. Each costs a pass of the encoder, however few tokens stand for it."""


def cut(shares: dict[Job, int], limits: Limits) -> Iterator[Chunk]:
    shares = shares | _trim_media(shares, limits.step_media)
    scored_left, spare = MAX_SCORED_TOKENS, min(limits.free_tokens, limits.step_tokens) - count_rows(shares)
    for job, count in shares.items():
        start, count, draft = job.computed, min(count, job.room - job.computed), []
        picks = int(start + count == job.known)
        if job.scores_prompt:
            unscored = max(0, job.record.sampling.scored_from - start)
            count = min(count, unscored + scored_left)
            scored_left -= (picks := max(0, count - unscored))
        elif picks and spare > 0 and not job.record.beam_width:
            # A draft takes no block of its own, and cannot run past the answer's last token.
            room = min(job.room, job.longest - 1) - job.known
            draft = job.drafter.propose(job, limit) if (limit := min(limits.max_draft_len, spare, room)) > 0 else []
            spare -= len(draft)
        if count:
            own, *beams = (
                Stretch(job.tokens(start, start + count, beam), start, [each.rows[row] for each in job.groups], picks)
                for row, beam in enumerate(job.record.sequences[: job.beams])
            )
            clones = [clone for tables in job.groups for clone in tables.clones]
            yield Chunk(job, own.tokens + draft, start, own.tables, picks + len(draft), len(draft), beams, clones)


def _trim_media(shares: dict[Job, int], allowance: int) -> dict[Job, int]:
    """The shares that must end before a medium. The oldest jobs' media go first, so that none starves."""
    trimmed = {}
    for job in sorted((job for job in shares if job.record.media), key=lambda job: job.record.arrived_s):
        starts = [
            each.start for each in job.media(job.computed, job.computed + shares[job]) if each.start >= job.computed
        ]
        if len(starts) > allowance:
            trimmed[job] = starts[allowance] - job.computed
        allowance = max(0, allowance - len(starts))
    return trimmed
