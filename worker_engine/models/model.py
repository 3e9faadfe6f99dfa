"""A model as the runner sees it: something that turns chunks into logits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from baton import worker_pb2 as pb
from worker_engine.batch import Chunk
from worker_engine.job import Job
from worker_engine.models.decoder import Decoder
from worker_engine.models.reader import Reader
from worker_engine.ops.interface import Ops
from worker_engine.ops.step import Step


class Model(ABC):
    """Constructing one loads its weights. It is compiled once its ops have their pool."""

    source_tokens = 0
    """How many leading tokens of every prompt hold the encoder's KV, and take up none of the decoder's positions."""

    @abstractmethod
    def compile(self) -> None: ...

    def rehearse_encoder(self) -> None:  # noqa: B027
        """Runs it, if there is one, for what it takes of the device's memory."""

    @abstractmethod
    def __call__(self, chunks: Sequence[Chunk]) -> Tensor:
        """Writes the chunks' KV into the pool, and returns logits: `[picked rows, vocab]`."""


class TextModel(Model):
    def __init__(self, weights: Reader, ops: Ops[Any, Any], prefix: str = "model") -> None:
        self._ops = ops
        self._decoder = Decoder(ops.spec, weights, ops, prefix=prefix)

    def compile(self) -> None:
        self._decode = self._ops.compile_decoder(self._decoder)

    def __call__(self, chunks: Sequence[Chunk]) -> Tensor:
        return self._decode(Step.of([each for chunk in chunks for each in chunk.stretches], self._ops.sizes.block_size))


def encoded(job: Job, medium: pb.Medium, start: int, stop: int, encode: Callable[[bytes, int], Tensor]) -> Tensor:
    """The encoder's outputs for the job's positions from `start` to `stop`. It runs once, however they are chunked."""
    kept, states = job.encoded or (None, None)
    if kept != medium or states is None:
        states = encode(job.files[medium.digest], medium.part).clone()
    job.encoded = (medium, states) if stop < medium.stop else None
    return states[max(0, start - medium.start) : stop - medium.start]


def run_whole(ops: Ops[Any, Any], program: Callable[[Step], Any]) -> Callable[[Tensor], Tensor]:
    """Compiles a part of an encoder into a function of its input rows."""
    compiled = ops.compile(program)
    return lambda rows: compiled(Step.whole(rows.to(torch.float32), ops.sizes.block_size))
