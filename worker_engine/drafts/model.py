"""Drafts from a small model with the same tokenizer.

It has a pool of its own, with as many blocks as the worker's, and uses each job's own table in it. Its KV is never
moved: it catches up on a prompt where that is decoded. Whatever goes stale there can only make a guess worse.
"""

from itertools import repeat

import torch

from baton.block_keys import BlockKey, count_shared
from baton.checkpoint import Checkpoint
from baton.config.schema import Config
from baton.errors import ConfigError
from worker_engine.batch import Chunk
from worker_engine.drafts.speculation import LONGEST_PAUSE_STEPS, Drafter
from worker_engine.rank import Rank
from worker_engine.runner import Runner
from worker_engine.sampler import draw_for

CATCH_UP_TOKENS = 96
"""In one step, so that other streams wait little."""
SMOOTHING = 0.08
FIRST_HOPE = 0.7


class DraftModel:
    """Its weights are rounded to 8 bits: it only guesses, and reading them is all that it costs."""

    def __init__(self, config: Config, name: str, target: Runner) -> None:
        own = config.model_copy(update={"model": name, "revision": "main", "quantization": "int8"})
        servers = own.generation_servers.model_copy(update={"tensor_parallel_size": 1})
        checkpoint = Checkpoint.fetch(own, weights=True)
        if checkpoint.tokenizer_digest != target.fingerprint.tokenizer:
            raise ConfigError(f"speculative_model {name} has another tokenizer than the model")
        if target.device != "cpu" or not target.ops.free_tokens or target.ops.spec.encoder:
            raise ConfigError("speculative_model is implemented only on CPU, for text models without experts")
        self.rank = Rank(own, servers, checkpoint)
        if any(self.rank.spec.windows + target.ops.spec.windows):
            raise ConfigError("speculative_model is not implemented for models with sliding windows")
        self.rank.use_pool(torch.empty(target.blocks * self.rank.ops.block_bytes, dtype=torch.uint8))
        self.vocab_size = min(self.rank.spec.vocab_size, target.ops.spec.vocab_size)
        self.cost = self.rank.spec.parameters / (target.ops.spec.parameters * target.weight_bytes)
        """Of a guess, as a share of one of the model's steps."""
        self.keys: dict[int, BlockKey] = {}
        """Of the blocks that it has filled."""
        self.rank.warm_up()


class ModelDrafter(Drafter):
    def __init__(self, model: DraftModel) -> None:
        self._model = model
        self._table: object = None
        self._computed = 0
        self._hope = FIRST_HOPE
        """How likely a guess is to be kept, if those before it are."""

    def propose(self, chunk: Chunk, limit: int) -> list[int]:
        """For as long as one more guess is likely to save more than it costs."""
        job, rank, draft = chunk.job, self._model.rank, list[int]()
        if chunk.stop + limit > rank.spec.max_seq_len or not (tokens := self._catch_up(chunk)):
            return []
        while len(draft) < limit and (not draft or self._hope ** (len(draft) + 1) > self._model.cost):
            logits = self._run(chunk, tokens, picks=1)[:, : self._model.vocab_size]
            # With the number that the model itself will draw by, a sampled guess is right as often as can be.
            draft += (tokens := rank.ops.draw(logits, [draw_for(job, len(job.sequence.tokens) + len(draft))]))
        self._computed = chunk.stop
        return draft

    def learn(self, proposed: int, accepted: int) -> None:
        self._computed += min(accepted, proposed - 1)
        for kept in [True] * accepted + [False] * (accepted < proposed):
            self._hope += SMOOTHING * (kept - self._hope)
        self.pause_steps = LONGEST_PAUSE_STEPS if self._hope < self._model.cost else 0

    def _catch_up(self, chunk: Chunk) -> list[int]:
        """Returns the tokens that are left to compute, or none if that takes further steps."""
        job, table, keys = chunk.job, chunk.tables[0], self._model.keys
        if table is not self._table:  # It has new blocks, of which some may have been filled for another job.
            filled = (keys.get(block) == key for block, key in zip(table, job.reusable_keys(), strict=False))
            self._table, self._computed = table, count_shared(filled, repeat(True)) * job.block_size
        step_tokens = min(CATCH_UP_TOKENS, self._model.rank.ops.step_tokens)
        tokens = job.tokens(self._computed, min(chunk.stop, self._computed + step_tokens))
        tokens = [token if token < self._model.vocab_size else 0 for token in tokens]
        for index in range(self._computed // job.block_size, (self._computed + len(tokens)) // job.block_size):
            keys[table[index]] = job.key(index)
        if self._computed + len(tokens) == chunk.stop:
            return tokens
        self._run(chunk, tokens, picks=0)
        return []

    def _run(self, chunk: Chunk, tokens: list[int], picks: int) -> torch.Tensor:
        start, self._computed = self._computed, self._computed + len(tokens)
        return self._model.rank.model([Chunk(chunk.job, tokens, start, chunk.tables, picks)])
