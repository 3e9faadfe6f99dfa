"""From logits to tokens. It keeps no state: all that steers a draw is read from the record, each time.

The random number for a token is a hash of (seed, choice, position), so a resumed sequence draws what it would have.
"""

import hashlib
import struct
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from baton import worker_pb2 as pb
from worker_engine.batch import Chunk, Sample
from worker_engine.job import Job
from worker_engine.ops.interface import Draw

LOWEST_LOGPROB = -9999.0
"""Stands for minus infinity, which JSON cannot carry."""


Drawer = Callable[[Tensor, Sequence[Draw]], list[int]]


def sample(logits: Tensor, chunks: Sequence[Chunk], draw: Drawer) -> list[Sample]:
    """`logits` has the picked rows of all the chunks, in order, and may be overwritten."""
    spans, row = [], 0
    for chunk in chunks:
        spans.append(slice(row, row := row + chunk.picks))
    # Logprobs are the model's own, so they are taken before anything steers the logits.
    logprobs = {
        chunk.job: logits[span].log_softmax(dim=1)
        for chunk, span in zip(chunks, spans, strict=True)
        if chunk.picks and chunk.job.record.sampling.HasField("top_logprobs")
    }

    drawn = _draw_while_drafts_hold(logits, chunks, spans, draw)

    def scores(chunk: Chunk) -> tuple[pb.Score, ...]:
        job = chunk.job
        targets = job.tokens(chunk.stop + 1 - chunk.picks, chunk.stop + 1) + drawn.get(job, [])
        return _score(logprobs[job][: len(targets)], targets, job.record.sampling.top_logprobs)

    return [Sample(tuple(drawn.get(each.job, ())), scores(each) if each.job in logprobs else ()) for each in chunks]


def _draw_while_drafts_hold(
    logits: Tensor, chunks: Sequence[Chunk], spans: list[slice], draw: Drawer
) -> dict[Job, list[int]]:
    """A round at a time, each token exactly as if those before it had been committed."""
    live = [(chunk, span) for chunk, span in zip(chunks, spans, strict=True) if chunk.stop >= chunk.job.known]
    drawn: dict[Job, list[int]] = {chunk.job: [] for chunk, _ in live}
    while live:
        rows = [span.stop - 1 - chunk.drafted + len(drawn[chunk.job]) for chunk, span in live]
        picked, draws = logits if len(rows) == len(logits) else logits[rows], []
        for row, (chunk, _) in enumerate(live):
            job = chunk.job
            output = job.sequence.tokens + drawn[job] if drawn[job] else job.sequence.tokens
            _steer(picked, row, job, output)
            draws.append(_draw_for(job, len(output)))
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


def _draw_for(job: Job, position: int) -> Draw:
    sampling, sequence = job.record.sampling, job.sequence
    point = uniform(sampling.seed, sequence.index, position) if sampling.temperature else 0.0
    return Draw(sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, point)


def _steer(logits: Tensor, row: int, job: Job, output: list[int]) -> None:
    sampling = job.record.sampling

    def tensor(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(logits.device)

    if sampling.HasField("repetition_penalty"):
        seen = tensor(np.unique(job.record.prompt + output))
        values, penalty = logits[row, seen], sampling.repetition_penalty
        logits[row, seen] = torch.where(values > 0, values / penalty, values * penalty)
    if output and (sampling.presence_penalty or sampling.frequency_penalty):
        seen, counts = map(tensor, np.unique(output, return_counts=True))
        logits[row, seen] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if sampling.logit_bias:
        biased, biases = zip(*sampling.logit_bias.items(), strict=True)
        logits[row, list(biased)] += tensor(np.array(biases, np.float32))

    too_early = list(sampling.stop_tokens) if len(output) < sampling.min_tokens else []
    if job.constraint:
        bits = np.frombuffer(job.constraint.allowed(output), np.uint8)
        allowed = np.unpackbits(bits, count=logits.shape[1], bitorder="little").view(bool)
        if too_early and allowed.sum() > allowed[too_early].sum():  # A grammar that can only end outranks min_tokens.
            allowed[too_early] = False
        # Allowed tokens stay above the rest even if the model gave them NaN.
        logits[row].nan_to_num_(nan=-1e30, neginf=-1e30).masked_fill_(tensor(~allowed), -torch.inf)
    elif too_early:
        logits[row, too_early] = -torch.inf


def _score(logprobs: Tensor, targets: list[int], top: int) -> tuple[pb.Score, ...]:
    logprobs = logprobs.nan_to_num_(nan=LOWEST_LOGPROB).clamp_(min=LOWEST_LOGPROB)
    chosen = logprobs[range(len(targets)), targets].tolist()
    values, tokens = logprobs.topk(min(top, logprobs.shape[1]))
    rows = zip(chosen, tokens.tolist(), values.tolist(), strict=True)
    return tuple(pb.Score(logprob=own, top_tokens=tokens, top_logprobs=values) for own, tokens, values in rows)
