"""From a prompt and a request's decoding fields to a record that the cluster has room for."""

import secrets
import time
from typing import Any

from baton import worker_pb2 as pb
from baton.checkpoint import Checkpoint
from baton.config.schema import Config
from baton.errors import BadRequest
from baton.record import Record, Sequence
from orchestrator.fleet import Capacity
from orchestrator.prompts import Prompt, Prompts
from orchestrator.schemas import Decoding

GREEDY_BELOW = 1e-5
MAX_LOGITS_BYTES = 256 << 20
MAX_MEDIA_BYTES = 64 << 20
"""Each choice takes its own copy of the files to its workers."""
STOPPING = {
    False: pb.BeamSearch.NO_BETTER_NOW,
    True: pb.BeamSearch.ENOUGH_FINISHED,
    None: pb.BeamSearch.NO_BETTER_EVER,
}


class Records:
    def __init__(self, config: Config, checkpoint: Checkpoint, prompts: Prompts) -> None:
        self._prompts = prompts
        self._config = config
        self._eos_tokens = checkpoint.eos_tokens
        self._defaults = checkpoint.generation_config

    def open(
        self,
        request: Decoding,
        prompt: Prompt,
        param: str,
        capacity: Capacity,
        max_tokens: int | None,
        *,
        trim: bool = False,
        prompts: int = 1,
    ) -> Record:
        """With `trim`, a `max_tokens` that is too high is lowered. `prompts` is how many the request has."""
        if not prompt.tokens:
            raise BadRequest(f"{param} has no tokens", param=param)
        searches, firm_max_tokens = request.beam_width > 1, None if trim else max_tokens
        room = _room_after(len(prompt.tokens), param, firm_max_tokens, capacity)
        if searches:
            room = min(room, self._room_for_beams(len(prompt.tokens), request.beam_width, capacity))
        if request.return_generation_logits:
            room = min(room, self._room_for_logits(prompts * (request.beam_width or request.n), firm_max_tokens))
        sequences = [Sequence(index) for index in range(1 if searches else request.n)]
        if len(sequences) * sum(map(len, prompt.files.values())) > MAX_MEDIA_BYTES:
            raise BadRequest(f"n times the pictures' size is over the limit of {MAX_MEDIA_BYTES:,} bytes", param=param)
        if not prompt.text or self._prompts.has_spare_tokens:
            self._prompts.check_ids(prompt.tokens, param)
        sampling = self._sampling(request, min(max_tokens or room, room))
        return Record(
            prompt.tokens, sampling, sequences, "", request.cache_salt, request.priority, time.time(), prompt.media
        )

    def _room_for_beams(self, prompt_tokens: int, width: int, capacity: Capacity) -> int:
        """Should they part at once, each needs blocks of its own from the prompt's last."""
        step_tokens = min(self._config.context_servers.max_num_tokens, self._config.generation_servers.max_num_tokens)
        if width > step_tokens:
            raise BadRequest(f"best_of is {width}, but max_num_tokens is {step_tokens}", param="best_of")
        shared, rest = divmod(prompt_tokens, capacity.block_size)
        own = (capacity.pool // capacity.block_size - shared) // width
        if own < 1:
            problem = f"{width} beams after {prompt_tokens:,} tokens do not fit the KV pool of {capacity.pool:,}"
            raise BadRequest(problem, param="best_of", code="context_length_exceeded")
        return own * capacity.block_size - rest + 1

    def _room_for_logits(self, sequences: int, max_tokens: int | None) -> int:
        if not self._config.gather_generation_logits:
            problem = "return_generation_logits needs gather_generation_logits: true in the server's config"
            raise BadRequest(problem, param="return_generation_logits")
        room = MAX_LOGITS_BYTES // (sequences * self._prompts.vocab_size * 4)
        if (max_tokens or 1) > room:
            problem = (
                f"the logits of {sequences} x {max_tokens or 1:,} tokens are over the limit of {MAX_LOGITS_BYTES:,} "
                f"bytes; ask for at most {room:,} max_tokens"
            )
            raise BadRequest(problem, param="return_generation_logits")
        return room

    def _sampling(self, request: Decoding, max_tokens: int) -> pb.Sampling:
        def setting(name: str, neutral: float) -> Any:
            return next(
                value for value in (getattr(request, name), self._defaults.get(name), neutral) if value is not None
            )

        self._prompts.check_ids(request.stop_token_ids, "stop_token_ids")
        self._prompts.check_ids(request.logit_bias, "logit_bias")
        if request.min_tokens > max_tokens:
            raise BadRequest(
                f"min_tokens is {request.min_tokens:,}; at most {max_tokens:,} can follow", param="min_tokens"
            )
        temperature, repetition_penalty = setting("temperature", 1.0), setting("repetition_penalty", 1.0)
        return pb.Sampling(
            seed=secrets.randbits(64) if request.seed is None else request.seed % 2**64,
            temperature=temperature if temperature >= GREEDY_BELOW and not request.use_beam_search else 0,
            top_k=min(max(0, setting("top_k", 0)), self._prompts.vocab_size),
            top_p=setting("top_p", 1.0),
            min_p=setting("min_p", 0.0),
            max_tokens=max_tokens,
            min_tokens=request.min_tokens,
            stop_tokens={*request.stop_token_ids, *([] if request.ignore_eos else self._eos_tokens)},
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            repetition_penalty=None if repetition_penalty == 1 else repetition_penalty,
            logit_bias=request.logit_bias,
            returns_logits=request.return_generation_logits,
            beams=_beam_search(request),
        )


def _beam_search(request: Decoding) -> pb.BeamSearch | None:
    """A search with one beam is greedy decoding."""
    if request.beam_width < 2:
        return None
    stopping = STOPPING[request.early_stopping]
    return pb.BeamSearch(width=request.beam_width, length_penalty=request.length_penalty, stopping=stopping)


def _room_after(prompt_tokens: int, param: str, max_tokens: int | None, capacity: Capacity) -> int:
    """How many tokens can follow the prompt. An answer that would outgrow the pool just ends there."""
    if prompt_tokens > capacity.prompt:
        problem = f"{param} has {prompt_tokens:,} tokens, and at most {capacity.prompt:,} fit: {capacity.prompt_reason}"
        raise BadRequest(problem, param=param, code="context_length_exceeded")
    if max_tokens and prompt_tokens + max_tokens > capacity.max_seq_len:
        problem = (
            f"{param} has {prompt_tokens:,} tokens and max_tokens is {max_tokens:,}, but max_seq_len is "
            f"{capacity.max_seq_len}; ask for at most {capacity.max_seq_len - prompt_tokens:,}"
        )
        raise BadRequest(problem, param="max_tokens", code="context_length_exceeded")
    return min(capacity.max_seq_len, capacity.longest + 1) - prompt_tokens
