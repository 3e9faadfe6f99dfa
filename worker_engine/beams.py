"""One step of a beam search: the likeliest ways to go on. `Record.branch` keeps the books."""

import torch
from torch import Tensor
from torch.nn import functional

from baton import worker_pb2 as pb
from worker_engine.job import Job
from worker_engine.steering import steer

STRETCH = 128
HOPELESS = -1e30


def choose_moves(logits: Tensor, job: Job) -> pb.Moves:
    """`logits` has a row for each live beam. A move that finishes counts only if it is among the `width` best."""
    record, width, stop_tokens = job.record, job.record.beam_width, job.record.sampling.stop_tokens
    logprobs = logits.log_softmax(dim=1).nan_to_num_(nan=HOPELESS, neginf=HOPELESS)
    for row, beam in enumerate(record.sequences):
        steer(logprobs, row, job, beam.tokens, row)
    logprobs += logprobs.new_tensor([[beam.logprob] for beam in record.sequences])

    moves, live = pb.Moves(), 0
    for rank, (logprob, index) in enumerate(_largest(logprobs.flatten(), width * (1 + len(stop_tokens)))):
        if live == width or (rank and logprob == -torch.inf):
            break
        parent, token = divmod(index, logits.shape[1])
        if token not in stop_tokens or rank < width:
            live += token not in stop_tokens
            moves.parents.append(parent)
            moves.tokens.append(token)
            moves.logprobs.append(logprob)
    return moves


def _largest(values: Tensor, count: int) -> list[tuple[float, int]]:
    """With their indices, in order. They all lie in the `count` stretches with the highest peaks."""
    stretches = functional.pad(values, (0, -len(values) % STRETCH), value=-torch.inf).view(-1, STRETCH)
    chosen = stretches.amax(dim=1).topk(min(count, len(stretches))).indices
    best, places = stretches[chosen].flatten().topk(min(count, len(values)))
    return list(zip(best.tolist(), (chosen[places // STRETCH] * STRETCH + places % STRETCH).tolist(), strict=True))
