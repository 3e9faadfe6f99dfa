"""What a request may ask to know of each token: its logprob, the likeliest others, and the logits behind it."""

from torch import Tensor

from baton import worker_pb2 as pb

LOWEST_LOGPROB = -9999.0
"""Stands for minus infinity, which JSON cannot carry."""


def score(logits: Tensor, rows: list[int], tokens: list[int], sampling: pb.Sampling, known: int) -> list[pb.Score]:
    """A score for each token, from its row of the model's own logits. The first `known` are the prompt's."""
    logprobs = logits.log_softmax(dim=1)
    top = logprobs.topk(min(sampling.top_logprobs, logprobs.shape[1])).indices.tolist()
    columns = [[token, *top[row], *sampling.watched_tokens] for row, token in zip(rows, tokens, strict=True)]
    values = logprobs[[[row] for row in rows], columns].nan_to_num_(nan=LOWEST_LOGPROB).clamp_(min=LOWEST_LOGPROB)
    scores = [
        pb.Score(logprob=own, top_tokens=listed[1:], top_logprobs=others)
        for listed, (own, *others) in zip(columns, values.tolist(), strict=True)
    ]
    if sampling.returns_logits:
        for each, row in zip(scores[known:], rows[known:], strict=True):
            each.logits = logits[row].cpu().numpy().tobytes()
    return scores
