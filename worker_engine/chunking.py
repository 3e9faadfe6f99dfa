"""Cuts each job's share of a step into a chunk, trimmed where tokens are dear."""

from collections.abc import Iterator
from dataclasses import dataclass

from worker_engine.batch import Chunk, Stretch
from worker_engine.job import Job

MAX_SCORED_TOKENS = 256
"""How many prompt positions get logits in one step; each costs a row of the vocabulary's size."""


@dataclass(frozen=True)
class Limits:
    max_batch_size: int
    step_tokens: int
    max_seq_len: int
    max_draft_len: int = 0
    free_tokens: int = 0
    """Up to this size, a step's further rows cost next to nothing. 0 if there are to be no drafts."""
    step_media: int = 1
    """How many media a step may begin. Each costs a pass of the encoder, however few tokens stand for it."""


def cut(shares: dict[Job, int], limits: Limits) -> Iterator[Chunk]:
    shares = shares | _trim_media(shares, limits.step_media)
    scored_left = MAX_SCORED_TOKENS
    for job, count in shares.items():
        start, tables = job.computed, [each.rows[0] for each in job.groups]
        if start + 1 == job.known and job.sequence.tokens and not job.record.beam_width:  # Most chunks only decode.
            yield Chunk(job, job.sequence.tokens[-1:], start, tables, 1)
            continue
        count = min(count, job.room - start)
        picks = int(start + count == job.known)
        if job.scores_prompt:
            unscored = max(0, job.record.sampling.scored_from - start)
            count = min(count, unscored + scored_left)
            scored_left -= (picks := max(0, count - unscored))
        if not count:
            continue
        chunk = Chunk(job, job.tokens(start, start + count), start, tables, picks)
        yield _with_beams(chunk) if job.record.beam_width else chunk


def _with_beams(chunk: Chunk) -> Chunk:
    job = chunk.job
    beams = [
        Stretch(
            job.tokens(chunk.start, chunk.stop, beam), chunk.start, [each.rows[row] for each in job.groups], chunk.picks
        )
        for row, beam in enumerate(job.record.sequences[1 : job.beams], 1)
    ]
    return chunk._replace(beams=beams, clones=[clone for tables in job.groups for clone in tables.clones])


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
