"""How long a step takes, for the simulated device and for `baton plan`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from baton.config.schema import Config, ServerConfig
from baton.errors import ConfigError
from worker_engine.batch import Chunk
from worker_engine.models.spec import DecoderSpec

OVERHEAD_S = 1e-3
MOST_BLOCKS = 1 << 18
"""A tiny model would have so many that listing them would take minutes."""


@dataclass(frozen=True)
class Timing:
    """A roofline: the linear layers take the longer of reading and multiplying, and so does attention."""

    weights_s: float
    token_s: float
    key_s: float
    """To read one token's KV."""
    pair_s: float
    """For one token to attend to another."""
    sequence_s: float = 0.0
    """What each sequence after the first adds to a step, beyond all that."""
    weights_relief: float = 1.0
    """Scales `weights_s` for a worker that shares its cores, as half of them read more than half as fast."""

    @classmethod
    def of(cls, spec: DecoderSpec, config: Config, servers: ServerConfig) -> Self:
        """All experts count as read, and only the chosen as multiplied. Windows count as full attention."""
        gpu, ranks, used = config.simulation, servers.tensor_parallel_size, spec.parameters
        if experts := spec.experts:
            used -= len(experts.layers) * (experts.count - experts.chosen) * 3 * experts.size * spec.hidden_size
        return cls(
            weights_s=weights_bytes(spec, config) / gpu.memory_bytes_per_s / ranks,
            token_s=2 * used / gpu.flops / ranks,
            key_s=block_bytes(spec, servers)
            * len(spec.windows)
            / servers.kv_cache_config.tokens_per_block
            / gpu.memory_bytes_per_s
            / ranks,
            pair_s=4 * spec.layers * spec.heads * spec.head_dim / gpu.flops / ranks,
        )

    def step_s(self, chunks: Sequence[Chunk], *, shares_cores: bool = False) -> float:
        tokens, attention_s = 0, 0.0
        for chunk in chunks:
            count, beams = len(chunk.tokens), 1 + len(chunk.beams)
            tokens += count * beams
            attention_s += beams * max(chunk.stop * self.key_s, count * (chunk.start + count / 2) * self.pair_s)
        linear_s = max(self.weights_s * (self.weights_relief if shares_cores else 1), tokens * self.token_s)
        return OVERHEAD_S + linear_s + attention_s + (len(chunks) - 1) * self.sequence_s


def weights_bytes(spec: DecoderSpec, config: Config) -> float:
    return spec.parameters * {None: 2, "mxfp4": 0.65}.get(spec.stored_as or config.quantization, 1)


def block_bytes(spec: DecoderSpec, servers: ServerConfig) -> int:
    cache = servers.kv_cache_config
    return (
        2 * spec.kv_layers * spec.kv_heads * spec.head_dim * cache.tokens_per_block * (1 if cache.dtype == "fp8" else 2)
    )


def pool_blocks(spec: DecoderSpec, config: Config, servers: ServerConfig) -> int:
    """As on the simulated GPUs."""
    cache, memory = servers.kv_cache_config, config.simulation.memory_bytes * servers.tensor_parallel_size
    if cache.max_tokens:
        return cache.max_tokens // cache.tokens_per_block * len(spec.windows)
    if (room := memory - weights_bytes(spec, config)) <= 0:
        raise ConfigError(f"the weights do not fit in {memory / 2**30:,.0f} GiB; raise tensor_parallel_size")
    return min(MOST_BLOCKS, int(room * cache.free_gpu_memory_fraction) // block_bytes(spec, servers))
