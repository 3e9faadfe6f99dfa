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


def sample(
    logits: Tensor, chunks: Sequence[Chunk], draw: Callable[[Tensor, Sequence[Draw]], list[int]]
) -> list[Sample]:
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

    rows = {
        chunk.job: span.stop - 1 for chunk, span in zip(chunks, spans, strict=True) if chunk.stop == chunk.job.known
    }
    if len(rows) < len(logits):
        logits = logits[list(rows.values())]
    for row, job in enumerate(rows):
        _steer(logits, row, job)
    tokens = dict(zip(rows, draw(logits, [_draw_for(job) for job in rows]), strict=True))

    def scores(chunk: Chunk) -> tuple[pb.Score, ...]:
        job = chunk.job
        targets = job.tokens(chunk.stop + 1 - chunk.picks, chunk.stop + 1) + ([tokens[job]] if job in tokens else [])
        return _score(logprobs[job], targets, job.record.sampling.top_logprobs)

    return [Sample(tokens.get(chunk.job), scores(chunk) if chunk.job in logprobs else ()) for chunk in chunks]


def uniform(seed: int, choice: int, position: int) -> float:
    digest = hashlib.blake2b(struct.pack("<QII", seed, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def _draw_for(job: Job) -> Draw:
    sampling, sequence = job.record.sampling, job.sequence
    point = uniform(sampling.seed, sequence.index, len(sequence.tokens)) if sampling.temperature else 0.0
    return Draw(sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, point)


def _steer(logits: Tensor, row: int, job: Job) -> None:
    sampling, output = job.record.sampling, job.sequence.tokens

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
