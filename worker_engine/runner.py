"""A model on its devices, with its pools: loads it, sizes it, and runs chunks through it."""

import hashlib
from collections.abc import Sequence

import torch

from baton import worker_pb2 as pb
from baton.checkpoint import Checkpoint
from baton.config.schema import Config, KvCacheConfig, ServerConfig
from baton.protocol import PROTOCOL_VERSION
from worker_engine import sizing
from worker_engine.batch import Chunk, Sample
from worker_engine.chunking import MAX_SCORED_TOKENS, Limits
from worker_engine.holdings import longest_sequence
from worker_engine.models.families import read_spec
from worker_engine.ops.interface import Draw
from worker_engine.parallel.followers import Followers
from worker_engine.parallel.shard import check_parallel_size
from worker_engine.rank import Rank
from worker_engine.sampler import sample
from worker_engine.tier import Layout, Tier


class Runner:
    def __init__(self, config: Config, servers: ServerConfig, checkpoint: Checkpoint, gpu_share: float = 1.0) -> None:
        check_parallel_size(read_spec(checkpoint.config), servers.tensor_parallel_size)
        self._followers = Followers(config, servers, checkpoint)
        try:
            self._rank = rank = Rank(config, servers, checkpoint)
            self._followers.join(rank)
            self.ops, self._model, cache = rank.ops, rank.model, servers.kv_cache_config
            self._layout = Layout(rank.ops.block_rows, rank.spec.kv_heads, rank.ops.head_bytes)
            self.blocks = self._count_blocks(cache, gpu_share)
            self._use_tier(self.blocks)
            rank.warm_up()
            self.host_blocks = sizing.count_host_blocks(cache, self.device_tier.block_bytes)
            self.host_tier = Tier(self._layout, self.host_blocks, [torch.device("cpu")] * len(rank.devices))
        except BaseException:
            self.close()
            raise
        self.device, self.block_bytes = rank.ops.device.type, self.device_tier.block_bytes
        longest = longest_sequence(self.blocks, cache.tokens_per_block, rank.ops.step_tokens, rank.spec.windows)
        self.longest_tokens = longest or rank.spec.max_seq_len
        self.fingerprint = pb.Fingerprint(
            protocol_version=PROTOCOL_VERSION,
            model=hashlib.sha256(rank.spec.shape.encode()).hexdigest()[:16],
            weights_revision=rank.revision,
            tokenizer=checkpoint.tokenizer_digest,
            dtype=str(rank.ops.sizes.dtype).removeprefix("torch."),
            kv_dtype=str(rank.ops.sizes.kv_dtype).removeprefix("torch."),
            kv_layout=rank.ops.kv_layout,
            tokens_per_block=cache.tokens_per_block,
            windows=rank.spec.windows,
            quantization=rank.quantization,
        )

    @property
    def weight_bytes(self) -> int:
        """Of one weight."""
        return 1 if self.fingerprint.quantization else self.ops.sizes.dtype.itemsize

    def run(self, chunks: Sequence[Chunk]) -> list[Sample]:
        return sample(self.forward(chunks), chunks, self.ops.draw)

    def forward(self, chunks: Sequence[Chunk]) -> torch.Tensor:
        clones = [clone for chunk in chunks for clone in chunk.clones]
        self._followers.clone_blocks(clones)
        self._rank.clone_blocks(clones)
        logits = self._model(chunks)
        if not len(logits):  # No draw will wait for this step, and its blocks may be lent once it is committed.
            self.ops.finish()
        return logits

    def limits(self, max_draft_len: int) -> Limits:
        ops, encoder = self.ops, self.ops.spec.encoder
        return Limits(
            max_batch_size=ops.sizes.max_batch_size,
            step_tokens=ops.step_tokens,
            max_seq_len=self._model.source_tokens + ops.spec.max_seq_len,
            max_draft_len=max_draft_len,
            free_tokens=ops.free_tokens,
            step_media=max(1, ops.step_tokens // encoder.max_seq_len) if encoder else 1,
        )

    def wait_for_transfer(self, blocks: int) -> None:
        """They were real."""

    def rest(self) -> None:
        self.ops.rest()

    def close(self) -> None:
        self._followers.close()

    def _use_tier(self, blocks: int) -> None:
        self.device_tier = Tier(self._layout, blocks, self._rank.devices)
        self._followers.use_pools(self.device_tier)
        self._rank.use_pool(self.device_tier.memories[0].bytes)

    def _count_blocks(self, cache: KvCacheConfig, gpu_share: float) -> int:
        devices, groups = self._rank.devices, len(self.ops.spec.windows)
        block_bytes = self._layout.block_bytes(len(devices))
        if devices[0].type == "cpu":
            return sizing.count_cpu_blocks(cache, sum(block_bytes), groups)
        self.rehearse_largest_step()
        rooms = [sizing.measure_room(device, gpu_share) for device in devices]
        return sizing.count_gpu_blocks(cache, block_bytes, groups, rooms)

    def rehearse_largest_step(self) -> None:
        """In a pool of one block: the most tokens, the most logits, and the dearest way to draw from them."""
        self._use_tier(1)
        self._model.rehearse_encoder()
        tokens, longest = self.ops.step_tokens, self.ops.spec.max_seq_len
        counts = [min(longest, tokens - start) for start in range(0, tokens, longest)]
        rows = self.ops.sizes.max_batch_size + MAX_SCORED_TOKENS
        picks = [min(count, max(0, rows - index * longest)) for index, count in enumerate(counts)]
        logits = self.forward(list(map(self._rank.idle_chunk, counts, picks)))
        self.ops.draw(logits, [Draw(1.0, 2, 0.5, 0.0, 0.5)] * len(logits))
