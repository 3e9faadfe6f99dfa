"""`device: simulated`: a runner that waits for as long as a GPU would compute, and answers with arbitrary words.

It loads no weights, and a block is one byte. Everything else of a worker is real, transfers and grammars too.
"""

import hashlib
import json
import re
import time
from collections.abc import Sequence

import torch

from baton import worker_pb2 as pb
from baton.checkpoint import Checkpoint
from baton.config.schema import Config, ServerConfig
from baton.errors import ConfigError
from baton.protocol import PROTOCOL_VERSION
from worker_engine.batch import Chunk, Sample
from worker_engine.chunking import Limits
from worker_engine.holdings import longest_sequence
from worker_engine.job import Job
from worker_engine.models.families import read_spec
from worker_engine.ops.reference import draw_tokens
from worker_engine.sampler import sample
from worker_engine.tier import Layout, Tier
from worker_engine.timing import Timing, block_bytes, pool_blocks

ANSWER_TOKENS = 200
"""On average, unless the request says otherwise."""
SURE = 30.0


class SimulatedRunner:
    def __init__(self, config: Config, servers: ServerConfig, checkpoint: Checkpoint) -> None:
        self._spec = spec = read_spec(checkpoint.config, servers.max_seq_len)
        if spec.encoder:
            raise ConfigError("device: simulated is implemented only for text models")
        cache, self._timing, self._simulation = (
            servers.kv_cache_config,
            Timing.of(spec, config, servers),
            config.simulation,
        )
        self._servers, self._ends = servers, checkpoint.eos_tokens
        vocabulary = json.loads(checkpoint.tokenizer_json)["model"]["vocab"]
        pieces = vocabulary if isinstance(vocabulary, dict) else {}
        self._words = [token for piece, token in pieces.items() if re.fullmatch("[Ġ▁]?[a-z]+", piece)] or [0]

        self.block_bytes, self.blocks = block_bytes(spec, servers), pool_blocks(spec, config, servers)
        self.host_blocks = cache.host_cache_size // self.block_bytes
        self.device_tier, self.host_tier = (
            Tier(Layout(1, 1, 1), blocks, [torch.device("cpu")]) for blocks in (self.blocks, self.host_blocks)
        )
        longest = longest_sequence(self.blocks, cache.tokens_per_block, servers.max_num_tokens, spec.windows)
        self.device, self.longest_tokens = "simulated", longest or spec.max_seq_len
        self.fingerprint = pb.Fingerprint(
            protocol_version=PROTOCOL_VERSION,
            model=hashlib.sha256(spec.shape.encode()).hexdigest()[:16],
            weights_revision="simulated",
            tokenizer=checkpoint.tokenizer_digest,
            tokens_per_block=cache.tokens_per_block,
            windows=spec.windows,
        )

    def run(self, chunks: Sequence[Chunk]) -> list[Sample]:
        speedup = self._simulation.speedup
        time.sleep(speedup and self._timing.step_s(chunks) / speedup)  # Even 0 lets other threads run, as a step does.
        return [
            self._sample(chunk)
            if chunk.job.is_steered or chunk.job.wants_scores
            else Sample((self._next(chunk.job, chunk.start + len(chunk.tokens)),) * chunk.picks)
            for chunk in chunks
        ]

    def wait_for_transfer(self, blocks: int) -> None:
        if speedup := self._simulation.speedup:
            time.sleep(blocks * self.block_bytes / self._simulation.transfer_bytes_per_s / speedup)

    def limits(self, max_draft_len: int) -> Limits:
        return Limits(self._servers.max_batch_size, self._servers.max_num_tokens, self._spec.max_seq_len)

    def rest(self) -> None:
        """Nothing is held between steps."""

    def close(self) -> None:
        """It has no processes."""

    def _next(self, job: Job, position: int) -> int:
        """It follows from the record alone, so that a resumed answer is the same."""
        prompt = job.record.prompt
        chance = hash((prompt[len(prompt) // 2], len(prompt), job.sequence.index, position))
        if not chance % ANSWER_TOKENS and self._ends and self._ends[0] in job.record.sampling.stop_tokens:
            return self._ends[0]
        return int(self._words[chance % len(self._words)])

    def _sample(self, chunk: Chunk) -> Sample:
        """By the real sampler, from logits that are sure of the same word."""
        positions = [*range(chunk.stop + 1 - chunk.picks, chunk.stop + 1)] * (1 + len(chunk.beams))
        logits = torch.zeros(len(positions), self._spec.vocab_size)
        logits[:, self._ends] = 1  # So that a grammar ends when it may.
        logits[range(len(positions)), [self._next(chunk.job, position) for position in positions]] = SURE
        return sample(logits, [chunk], draw_tokens)[0]
