"""A text model as one rank runs it. Each rank has a slice of the vocabulary, for embeddings and for logits."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worker_engine.batch import Chunk
from worker_engine.models.decoder import Decoder
from worker_engine.models.model import Model
from worker_engine.models.reader import Reader
from worker_engine.models.spec import DecoderSpec
from worker_engine.ops.interface import Ops
from worker_engine.ops.step import Step
from worker_engine.parallel.collectives import Collectives
from worker_engine.parallel.shard import Shard


class RankLost(Exception):
    """The ranks are out of step, which only new processes can mend."""


class ShardedModel(Model):
    def __init__(self, spec: DecoderSpec, read: Reader, ops: Ops[Any, Any], shard: Shard) -> None:
        self.collectives = Collectives(shard)
        self.announce: Callable[[Step], None] = lambda step: None
        """On the first rank: has the others run the same step."""
        ops.sum_over_ranks = self.collectives.sum
        self._ops, self._decoder = ops, Decoder(spec, read, ops, shard)
        self._vocabularies = [Shard(rank, shard.ranks).of(spec.vocab_size) for rank in range(shard.ranks)]
        self._own = self._vocabularies[shard.rank]

    def compile(self) -> None:
        self._decode = self._ops.compile_decoder(self._decoder)

    def __call__(self, chunks: Sequence[Chunk]) -> Tensor:
        step = Step.of([each for chunk in chunks for each in chunk.stretches], self._ops.sizes.block_size)
        try:
            self.announce(step)
            parts = self.run(step)
        except Exception as error:
            raise RankLost from error
        return torch.cat([part[:, : len(own)] for part, own in zip(parts, self._vocabularies, strict=True)], dim=1)

    def run(self, step: Step) -> Tensor:
        """Every rank's logits: `[ranks, picked rows, most tokens + 1]`."""
        is_own = (step.tokens >= self._own.start) & (step.tokens < self._own.stop)
        tokens = np.where(is_own, step.tokens - self._own.start, len(self._own))
        return self.collectives.gather(self._decode(step._replace(tokens=tokens)))
