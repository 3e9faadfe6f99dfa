"""One process's part of a model, loaded on its device. Without tensor parallelism, that is the whole model."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from baton import worker_pb2 as pb
from baton.checkpoint import Checkpoint
from baton.config.schema import Config, ServerConfig
from baton.errors import ConfigError
from baton.pictures import Tiling
from baton.record import Record
from worker_engine.batch import Chunk
from worker_engine.job import Job
from worker_engine.models.families import read_spec
from worker_engine.models.model import Model, TextModel
from worker_engine.models.reader import Reader
from worker_engine.models.smolvlm import SmolVlm
from worker_engine.models.spec import DecoderSpec
from worker_engine.models.weights import DummyWeights, StoredWeights, Weights
from worker_engine.models.whisper import Whisper
from worker_engine.ops.interface import Ops, Sizes
from worker_engine.ops.quantized import FP8
from worker_engine.parallel.shard import Shard
from worker_engine.parallel.sharded import ShardedModel

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
ENCODER_BLOCK_SIZE = 128


class Rank:
    def __init__(self, config: Config, servers: ServerConfig, checkpoint: Checkpoint, index: int = 0) -> None:
        torch.set_num_threads(1)  # The kernels have threads of their own, and two busy pools would fight.
        shard, cache = Shard(index, servers.tensor_parallel_size), servers.kv_cache_config
        self.spec = spec = read_spec(checkpoint.config, servers.max_seq_len)
        self.devices = choose_devices(config, shard.ranks)
        if (device := self.devices[index]).type == "cuda":
            torch.cuda.set_device(device)
        stored = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
        dtype = DTYPES.get(config.dtype) or DTYPES.get(str(stored), torch.bfloat16 if spec.stored_as else torch.float32)
        kv_dtype = (DTYPES | {"fp8": FP8}).get(cache.dtype, dtype)
        sizes = Sizes(dtype, kv_dtype, cache.tokens_per_block, servers.max_batch_size, servers.max_num_tokens)
        weights: Weights = DummyWeights(device) if checkpoint.dummy else StoredWeights(checkpoint.weight_files())
        self.revision = weights.revision
        quantization = config.quantization
        if quantization and (spec.encoder or spec.stored_as not in (None, quantization)):
            raise ConfigError("quantization is only for text models whose checkpoint is not quantised already")
        self.quantization = spec.stored_as or quantization
        becomes = None if spec.stored_as and not (checkpoint.dummy and spec.stored_as == "fp8") else self.quantization

        read, origin = Reader(weights, spec.scale_block, becomes), (weights.origin, becomes, shard)
        self.ops = choose_ops(device, shard.narrow(spec), sizes, origin)
        self.model = (
            ShardedModel(spec, read, self.ops, shard) if shard.ranks > 1 else self._load(checkpoint, read, origin)
        )

    def use_pool(self, pool: torch.Tensor) -> None:
        self._blocks = pool.view(-1, self.ops.block_bytes)
        self.ops.use_pool(pool)
        self.model.compile()

    def clone_blocks(self, clones: Iterable[tuple[int, int]]) -> None:
        for source, target in clones:
            self._blocks[target] = self._blocks[source]

    def warm_up(self) -> None:
        """Compiles or loads the kernels, so that the first request does not wait for them."""
        for count in (1, min(2, self.ops.step_tokens)):
            self.model([self.idle_chunk(count, picks=1)])
        self.ops.rest()

    def idle_chunk(self, count: int, picks: int) -> Chunk:
        """All its KV goes to the first block."""
        job, start = Job(Record([0], pb.Sampling()), self.ops.sizes.block_size), self.model.source_tokens
        tables = [[0] * job.blocks_for(start + count)] * len(self.ops.spec.windows)
        return Chunk(job, [0] * count, start, tables, picks)

    def _load(self, checkpoint: Checkpoint, read: Reader, origin: object) -> Model:
        """An encoder gets ops of its own, with room for one medium."""
        ops = self.ops
        if not (spec := ops.spec.encoder):
            return TextModel(read, ops)
        rows = spec.max_seq_len
        sizes = replace(ops.sizes, block_size=ENCODER_BLOCK_SIZE, max_batch_size=rows, max_num_tokens=rows)
        encoder_ops = choose_ops(ops.device, spec, sizes, origin)
        size = -(-rows // ENCODER_BLOCK_SIZE) * encoder_ops.block_bytes
        encoder_ops.use_pool(torch.zeros(size, dtype=torch.uint8, device=ops.device))
        if tiling := Tiling.of(checkpoint):
            return SmolVlm(tiling, read, ops, encoder_ops)
        return Whisper(checkpoint.config, read, ops, encoder_ops)


def choose_devices(config: Config, ranks: int) -> list[torch.device]:
    """One for each rank."""
    if config.device == "cuda" and not torch.cuda.is_available():
        raise ConfigError("device is cuda, but torch finds no usable GPU; check the driver, or set device: cpu")
    if config.device == "cpu" or not torch.cuda.is_available():
        return [torch.device("cpu")] * ranks
    if (count := torch.cuda.device_count()) < ranks:
        raise ConfigError(f"tensor_parallel_size is {ranks}, and each rank needs a GPU, but this worker sees {count}")
    return [torch.device("cuda", rank) for rank in range(ranks)]


def choose_ops(device: torch.device, spec: DecoderSpec, sizes: Sizes, weights_origin: object) -> Ops[Any, Any]:
    """Imported late: a machine may lack Triton, and Numba is slow to load."""
    if device.type == "cuda":
        from worker_engine.ops.cuda.ops import CudaOps

        return CudaOps(spec, sizes, device)
    from worker_engine.ops.cpu.ops import CpuOps

    return CpuOps(spec, sizes, weights_origin)
