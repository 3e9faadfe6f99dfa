"""What a request does to the model's logits before a token is chosen: penalties, bias, and what it rules out."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from baton import worker_pb2 as pb
from worker_engine.job import Job

LATEST_FIRST_TIMESTAMP = 50
"""Whisper was trained to start its first segment within a second."""


class Tally:
    """What a job's record says of each token of the vocabulary, kept so that a step's work does not grow with it."""

    def __init__(self, job: Job, logits: Tensor) -> None:
        self._prompt, self._biases = job.record.prompt, job.record.sampling.logit_bias
        self._vocab_size, self._device = logits.shape[1], logits.device
        self._counted = 0

    @cached_property
    def in_prompt(self) -> Tensor:
        return self._sum(self._prompt, 1) > 0

    @cached_property
    def bias(self) -> Tensor:
        return self._sum(list(self._biases), [self._biases[token] for token in self._biases])

    def in_output(self, output: list[int], settled: int) -> Tensor:
        """How often each is in it. The first `settled` tokens will begin every later output too."""
        if settled > self._counted:
            self._counts.add_(self._sum(output[self._counted : settled], 1))
            self._counted = settled
        return self._counts + self._sum(output[settled:], 1) if len(output) > settled else self._counts

    @cached_property
    def _counts(self) -> Tensor:
        return self._sum([], 1)

    def _sum(self, tokens: Sequence[int], amounts: float | list[float]) -> Tensor:
        places = torch.from_numpy(np.array(tokens, np.int64)).to(self._device)
        sums = torch.zeros(self._vocab_size, device=self._device)
        return sums.index_add_(0, places, sums.new_tensor(amounts).expand(len(places)))


def steer(logits: Tensor, row: int, job: Job, output: list[int], beam: int = 0) -> None:
    """Changes the row, from which the token after `output` will be chosen."""
    sampling, own = job.record.sampling, logits[row]
    tally = job.tally = job.tally or Tally(job, logits)
    settled = 0 if job.record.beam_width else len(job.sequence.tokens)
    if sampling.HasField("repetition_penalty"):
        seen, penalty = tally.in_prompt.logical_or(tally.in_output(output, settled)), sampling.repetition_penalty
        penalised = (torch.minimum if penalty > 1 else torch.maximum)(own / penalty, own * penalty)
        torch.where(seen, penalised, own, out=own)
    if output and (sampling.presence_penalty or sampling.frequency_penalty):
        counts = tally.in_output(output, settled)
        own -= sampling.presence_penalty * counts.sign() + sampling.frequency_penalty * counts
    if sampling.logit_bias:
        own += tally.bias
    if sampling.HasField("speech"):
        _keep_speech_rules(own, sampling.speech, output)

    too_early = list(sampling.stop_tokens) if len(output) < sampling.min_tokens else []
    if job.constraints:
        bits = np.frombuffer(job.constraints[beam].allowed(output), np.uint8)
        allowed = np.unpackbits(bits, count=logits.shape[1], bitorder="little").view(bool)
        if too_early and allowed.sum() > allowed[too_early].sum():  # A grammar that can only end outranks min_tokens.
            allowed[too_early] = False
        # Allowed tokens stay above the rest even if the model gave them NaN.
        own.nan_to_num_(nan=-1e30, neginf=-1e30).masked_fill_(torch.from_numpy(~allowed).to(own.device), -torch.inf)
    elif too_early:
        own[too_early] = -torch.inf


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
