"""What a request does to the model's logits before a token is chosen: penalties, bias, and what it rules out."""

import numpy as np
import torch
from torch import Tensor

from baton import worker_pb2 as pb
from worker_engine.job import Job

LATEST_FIRST_TIMESTAMP = 50
"""Whisper was trained to start its first segment within a second."""


def steer(logits: Tensor, row: int, job: Job, output: list[int], beam: int = 0) -> None:
    """Changes the row, from which the token after `output` will be chosen."""
    sampling = job.record.sampling

    def tensor(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(logits.device)

    if sampling.HasField("repetition_penalty"):
        seen = tensor(np.union1d(job.record.prompt, np.array(output, np.int64)))
        values, penalty = logits[row, seen], sampling.repetition_penalty
        logits[row, seen] = torch.where(values > 0, values / penalty, values * penalty)
    if output and (sampling.presence_penalty or sampling.frequency_penalty):
        seen, counts = map(tensor, np.unique(output, return_counts=True))
        logits[row, seen] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if sampling.logit_bias:
        biased, biases = zip(*sampling.logit_bias.items(), strict=True)
        logits[row, list(biased)] += tensor(np.array(biases, np.float32))
    if sampling.HasField("speech"):
        _keep_speech_rules(logits[row], sampling.speech, output)

    too_early = list(sampling.stop_tokens) if len(output) < sampling.min_tokens else []
    if job.constraints:
        bits = np.frombuffer(job.constraints[beam].allowed(output), np.uint8)
        allowed = np.unpackbits(bits, count=logits.shape[1], bitorder="little").view(bool)
        if too_early and allowed.sum() > allowed[too_early].sum():  # A grammar that can only end outranks min_tokens.
            allowed[too_early] = False
        # Allowed tokens stay above the rest even if the model gave them NaN.
        logits[row].nan_to_num_(nan=-1e30, neginf=-1e30).masked_fill_(tensor(~allowed), -torch.inf)
    elif too_early:
        logits[row, too_early] = -torch.inf


def _keep_speech_rules(logits: Tensor, rules: pb.SpeechRules, output: list[int]) -> None:
    logits[np.array([*rules.suppressed, *(() if output else rules.suppressed_first)], np.int64)] = -torch.inf
    if not (zero := rules.first_timestamp):
        return
    # Text comes in segments, each between two timestamps, and time never runs backward.
    text, times = logits[:zero], logits[zero:]
    stamps = [token - zero for token in output if token >= zero]
    logits[zero - 1] = -torch.inf  # The token that asks for no timestamps.
    if not output:
        text[:] = times[LATEST_FIRST_TIMESTAMP + 1 :] = -torch.inf
    elif output[-1] < zero:
        times[: stamps[-1] + 1] = -torch.inf
    elif len(stamps) % 2:  # A segment has just opened.
        times[:] = -torch.inf
    else:
        text[: rules.end_of_text] = times[: stamps[-1]] = -torch.inf
    # Neighbouring times split one event's probability, so they compete with the text as one.
    text.masked_fill_(times.logsumexp(dim=0) > text.max(), -torch.inf)
