"""From logits to tokens. It keeps no state: all that steers a draw is read from the record, each time.

The random number for a token is a hash of (seed, choice, position), so a resumed sequence draws what it would have.
"""

import hashlib
import struct
from collections.abc import Callable, Sequence

from torch import Tensor

from worker_engine.batch import Chunk, Sample
from worker_engine.beams import choose_moves
from worker_engine.job import Job
from worker_engine.ops.interface import Draw
from worker_engine.scores import score
from worker_engine.steering import steer

Drawer = Callable[[Tensor, Sequence[Draw]], list[int]]


def sample(logits: Tensor, chunks: Sequence[Chunk], draw: Drawer) -> list[Sample]:
    """`logits` has the picked rows of all the chunks, in order, and may be overwritten."""
    spans, row = {}, 0
    for chunk in chunks:
        spans[chunk.job] = slice(row, row := row + chunk.picks * (1 + len(chunk.beams)))
    # Scores are the model's own, so its logits are kept from before anything steers them.
    own = {chunk.job: logits[spans[chunk.job]].clone() for chunk in chunks if chunk.picks and chunk.job.wants_scores}

    due = [(chunk, spans[chunk.job]) for chunk in chunks if chunk.stop >= chunk.job.known]
    drawn = _draw_while_drafts_hold(logits, [each for each in due if not each[0].job.record.beam_width], draw)
    samples = {job: Sample(tuple(tokens)) for job, tokens in drawn.items()}
    for chunk, span in due:
        if chunk.job not in samples:
            samples[chunk.job] = Sample(moves=choose_moves(logits[span][-1 - len(chunk.beams) :], chunk.job))
    return [_with_scores(samples.get(chunk.job, Sample()), chunk, own.get(chunk.job)) for chunk in chunks]


def _with_scores(sample: Sample, chunk: Chunk, logits: Tensor | None) -> Sample:
    if logits is None:
        return sample
    known = chunk.job.tokens(chunk.stop + 1 - chunk.picks, chunk.stop + 1)
    drawn = sample.moves.tokens if sample.moves else sample.tokens
    sources = sample.moves.parents if sample.moves else range(len(drawn))
    rows = [*range(len(known)), *(len(known) + row for row in sources)]
    return sample._replace(scores=tuple(score(logits, rows, [*known, *drawn], chunk.job.record.sampling, len(known))))


def _draw_while_drafts_hold(logits: Tensor, live: list[tuple[Chunk, slice]], draw: Drawer) -> dict[Job, list[int]]:
    """A round at a time, each token exactly as if those before it had been committed."""
    drawn: dict[Job, list[int]] = {chunk.job: [] for chunk, _ in live}
    while live:
        rows = [span.stop - 1 - chunk.drafted + len(drawn[chunk.job]) for chunk, span in live]
        picked, draws = logits if len(rows) == len(logits) else logits[rows], []
        for row, (chunk, _) in enumerate(live):
            job = chunk.job
            output = job.sequence.tokens + drawn[job] if drawn[job] else job.sequence.tokens
            if job.is_steered:
                steer(picked, row, job, output)
            draws.append(draw_for(job, len(output)))
        for (chunk, _), token in zip(live, draw(picked, draws), strict=True):
            drawn[chunk.job].append(token)
        live = [(chunk, span) for chunk, span in live if chunk.drafted and _draft_holds(chunk, drawn[chunk.job])]
    return drawn


def _draft_holds(chunk: Chunk, drawn: list[int]) -> bool:
    return (
        chunk.tokens[-chunk.drafted :][: len(drawn)] == drawn and drawn[-1] not in chunk.job.record.sampling.stop_tokens
    )


def uniform(seed: int, choice: int, position: int) -> float:
    digest = hashlib.blake2b(struct.pack("<QII", seed, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def draw_for(job: Job, position: int) -> Draw:
    sampling, sequence = job.record.sampling, job.sequence
    point = uniform(sampling.seed, sequence.index, position) if sampling.temperature else 0.0
    return Draw(sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, point)
