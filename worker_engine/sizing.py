"""How many blocks each tier gets."""

from collections.abc import Sequence

import psutil
import torch

from baton.config.schema import KvCacheConfig
from baton.errors import ConfigError

CPU_POOL_TOKENS = 65_536
CPU_POOL_MEMORY_SHARE = 1 / 4
CONTEXT_BYTES = 1 << 30
"""What a process takes of a GPU beside torch's own memory, which the driver does not tell by process."""


def count_cpu_blocks(cache: KvCacheConfig, block_bytes: int, groups: int) -> int:
    room = psutil.virtual_memory().total
    default = min(CPU_POOL_TOKENS // cache.tokens_per_block * groups, int(room * CPU_POOL_MEMORY_SHARE) // block_bytes)
    return _count(cache, default, block_bytes, groups, room, "the host")


def count_gpu_blocks(cache: KvCacheConfig, block_bytes: Sequence[int], groups: int, rooms: Sequence[int]) -> int:
    """Each rank has its size of a block and its room, and all get as many as the tightest."""
    room, size = min(zip(rooms, block_bytes, strict=True), key=lambda each: each[0] / each[1])
    return _count(cache, int(room * cache.free_gpu_memory_fraction) // size, size, groups, room, "the GPU")


def measure_room(device: torch.device, share: float) -> int:
    """What is left once the largest step has run, since torch keeps the memory of a step for the next.

    On a shared GPU the other workers may have yet to take theirs, so this one also stays within its share.
    """
    free, total = torch.cuda.mem_get_info(device)
    within_share = int(total * share) - torch.cuda.memory_reserved(device) - CONTEXT_BYTES
    return max(0, min(free, within_share)) if share < 1 else free


def count_host_blocks(cache: KvCacheConfig, block_bytes: int) -> int:
    size, memory = cache.host_cache_size, psutil.virtual_memory().total
    if size and not block_bytes <= size <= memory:
        raise ConfigError(
            f"kv_cache_config.host_cache_size is {size:,} bytes; it must hold a block ({block_bytes:,}) "
            f"and fit in this host's memory ({memory:,})"
        )
    return size // block_bytes


def _count(cache: KvCacheConfig, default: int, block_bytes: int, groups: int, room: int, place: str) -> int:
    """`max_tokens` if it is set and fits. A token takes a slot in each group of layers."""
    blocks = cache.max_tokens // cache.tokens_per_block * groups if cache.max_tokens else max(groups, default)
    if blocks * block_bytes > room:
        tokens = blocks // groups * cache.tokens_per_block
        raise ConfigError(
            f"a KV pool of {tokens:,} tokens takes {blocks * block_bytes / 2**30:,.1f} GiB, and {room / 2**30:,.1f} "
            f"GiB are left on {place}; lower kv_cache_config.max_tokens or max_num_tokens"
        )
    return blocks
