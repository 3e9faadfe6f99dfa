"""A model on its device, with its pool: loads it, sizes it, and runs chunks through it."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import psutil
import torch

from baton import worker_pb2 as pb
from baton.checkpoint import Checkpoint
from baton.config.schema import Config, Dtype, KvCacheConfig, ServerConfig
from baton.errors import ConfigError
from baton.pictures import Tiling
from baton.protocol import PROTOCOL_VERSION
from baton.record import Record
from kvtransfer.memory import Range, allocate, merge
from worker_engine.batch import Chunk
from worker_engine.chunking import Limits
from worker_engine.job import Job
from worker_engine.models.model import Model, TextModel
from worker_engine.models.smolvlm import SmolVlm
from worker_engine.models.spec import DecoderSpec
from worker_engine.models.weights import DummyWeights, StoredWeights, Weights
from worker_engine.models.whisper import Whisper
from worker_engine.ops.interface import Ops, Sizes

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
ENCODER_BLOCK_SIZE = 128
CPU_POOL_TOKENS = 65_536
CPU_POOL_MEMORY_SHARE = 1 / 4


class Runner:
    def __init__(self, config: Config, servers: ServerConfig, checkpoint: Checkpoint, gpu_share: float = 1.0) -> None:
        torch.set_num_threads(1)  # The kernels have threads of their own, and two busy pools would fight.
        cache, device = servers.kv_cache_config, _choose_device(config)
        spec = DecoderSpec.from_config(checkpoint.config, servers.max_seq_len)
        stored = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype") or "float32"
        dtype = _choose_dtype(config.dtype, DTYPES.get(stored, torch.float32))
        kv_dtype = _choose_dtype(cache.dtype, dtype)
        sizes = Sizes(dtype, kv_dtype, cache.tokens_per_block, servers.max_batch_size, servers.max_num_tokens)
        weights: Weights = DummyWeights(device) if checkpoint.dummy else StoredWeights(checkpoint.weight_files())

        self.ops = _choose_ops(device, spec, sizes, weights)
        self._model = _load_model(checkpoint, weights, self.ops)
        self.blocks = _count_blocks(self.ops, cache, gpu_share)
        self.memory = self.ops.allocate_pool(self.blocks)
        self.host_blocks = _count_host_blocks(self.ops, cache)
        self.host_memory = allocate(max(1, self.host_blocks * self.ops.block_bytes), torch.device("cpu"))
        self._model.compile()
        self.fingerprint = pb.Fingerprint(
            protocol_version=PROTOCOL_VERSION,
            model=hashlib.sha256(spec.shape.encode()).hexdigest()[:16],
            weights_revision=weights.revision,
            tokenizer=checkpoint.tokenizer_digest,
            dtype=str(dtype).removeprefix("torch."),
            kv_dtype=str(kv_dtype).removeprefix("torch."),
            kv_layout=self.ops.kv_layout,
            tokens_per_block=cache.tokens_per_block,
        )

    def forward(self, chunks: Sequence[Chunk]) -> torch.Tensor:
        blocks = self.memory.bytes.view(self.blocks, -1)
        for source, target in (clone for chunk in chunks for clone in chunk.clones):
            blocks[target] = blocks[source]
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

    def warm_up(self) -> None:
        """Compiles or loads the kernels, so that the first request does not wait for them."""
        job, start = Job(Record([0], pb.Sampling()), self.ops.sizes.block_size), self._model.source_tokens
        for count in (1, min(2, job.block_size, self.ops.step_tokens)):
            self.forward([Chunk(job, [0] * count, start, [0] * job.blocks_for(start + count), 1)])
        self.ops.rest()

    def ranges(self, sources: list[int], targets: list[int]) -> list[Range]:
        """The bytes to copy, to move each source block to its target."""
        size = self.ops.block_bytes
        return merge(
            [Range(source * size, target * size, size) for source, target in zip(sources, targets, strict=False)]
        )


def _choose_device(config: Config) -> torch.device:
    if config.device == "cuda" and not torch.cuda.is_available():
        raise ConfigError("device is cuda, but torch finds no usable GPU; check the driver, or set device: cpu")
    return torch.device("cuda", 0) if config.device != "cpu" and torch.cuda.is_available() else torch.device("cpu")


def _choose_dtype(asked: Dtype, default: torch.dtype) -> torch.dtype:
    return default if asked == "auto" else DTYPES[asked]


def _choose_ops(device: torch.device, spec: DecoderSpec, sizes: Sizes, weights: Weights) -> Ops[Any, Any]:
    """Imported late: a machine may lack Triton, and Numba is slow to load."""
    if device.type == "cuda":
        from worker_engine.ops.cuda.ops import CudaOps

        return CudaOps(spec, sizes, device)
    from worker_engine.ops.cpu.ops import CpuOps

    return CpuOps(spec, sizes, weights.origin)


def _load_model(checkpoint: Checkpoint, weights: Weights, ops: Ops[Any, Any]) -> Model:
    """An encoder gets ops of its own, with room for one medium."""
    if not (spec := ops.spec.encoder):
        return TextModel(weights, ops)
    rows = spec.max_seq_len
    sizes = replace(ops.sizes, block_size=ENCODER_BLOCK_SIZE, max_batch_size=rows, max_num_tokens=rows)
    encoder_ops = _choose_ops(ops.device, spec, sizes, weights)
    encoder_ops.allocate_pool(-(-rows // ENCODER_BLOCK_SIZE))
    if tiling := Tiling.of(checkpoint):
        return SmolVlm(tiling, weights, ops, encoder_ops)
    return Whisper(checkpoint.config, weights, ops, encoder_ops)


def _count_blocks(ops: Ops[Any, Any], cache: KvCacheConfig, gpu_share: float) -> int:
    """`max_tokens` if it is set and fits. Otherwise a share of the memory that is left."""
    if ops.device.type == "cuda":
        free, total = torch.cuda.mem_get_info(ops.device)
        mine = int(total * gpu_share) - torch.cuda.memory_reserved(ops.device)
        room = max(0, min(free, mine) - _activation_bytes(ops.spec, ops.sizes))
        default = int(room * cache.free_gpu_memory_fraction) // ops.block_bytes
    else:
        room = psutil.virtual_memory().total
        default = min(CPU_POOL_TOKENS // cache.tokens_per_block, int(room * CPU_POOL_MEMORY_SHARE) // ops.block_bytes)
    blocks = cache.max_tokens // cache.tokens_per_block if cache.max_tokens else max(1, default)
    if blocks * ops.block_bytes > room:
        raise ConfigError(
            f"a KV pool of {blocks * cache.tokens_per_block:,} tokens takes {blocks * ops.block_bytes / 2**30:,.1f} "
            f"GiB, and {room / 2**30:,.1f} GiB are left on {ops.device}; "
            "lower kv_cache_config.max_tokens or max_num_tokens"
        )
    return blocks


def _count_host_blocks(ops: Ops[Any, Any], cache: KvCacheConfig) -> int:
    size, memory = cache.host_cache_size, psutil.virtual_memory().total
    if size and not ops.block_bytes <= size <= memory:
        raise ConfigError(
            f"kv_cache_config.host_cache_size is {size:,} bytes; it must hold a block ({ops.block_bytes:,}) "
            f"and fit in this host's memory ({memory:,})"
        )
    return size // ops.block_bytes


def _activation_bytes(spec: DecoderSpec, sizes: Sizes) -> int:
    """A generous estimate of one step's peak: its widest layer, and a sampler that sorts every row of logits."""
    layer = sizes.max_num_tokens * (4 * spec.mlp_size + 8 * spec.hidden_size) * sizes.dtype.itemsize
    return layer + sizes.max_batch_size * spec.vocab_size * 48
