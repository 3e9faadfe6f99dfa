"""Two back ends for attention over one layer's `[blocks, block_size, kv_heads, head_dim]` keys and values."""

import functools
import logging
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
import triton
from torch import Tensor

from worker_engine.models.spec import DecoderSpec
from worker_engine.ops.cuda import attention_kernels
from worker_engine.ops.interface import Sizes
from worker_engine.ops.step import Sight

log = logging.getLogger(__name__)

PROGRAMS_TO_FILL_A_GPU = 512
MAX_SPLITS = 16
NO_WINDOW = 2**30


class Reach(NamedTuple):
    causal: bool
    window: int
    """0 is none."""
    sinks: Tensor | None


class Attention(Protocol):
    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, sight: Sight, reach: Reach) -> Tensor:
        """`queries` and the result are `[rows, heads, head_dim]`."""


def choose_attention(spec: DecoderSpec, sizes: Sizes, device: torch.device) -> Attention:
    fits = sizes.kv_dtype == sizes.dtype != torch.float32 and sizes.block_size % 16 == 0 and spec.head_dim in (64, 128)
    if not fits or spec.sinks or device.type != "cuda":
        return triton_attention
    try:
        from vllm import vllm_flash_attn
    except ImportError as error:
        log.info("attention runs on Triton, since vllm-flash-attn is not usable: %s", error)
        return triton_attention
    version = (
        3 if torch.cuda.get_device_capability(device)[0] == 9 and vllm_flash_attn.is_fa_version_supported(3) else 2
    )
    return functools.partial(flash_attention, vllm_flash_attn.flash_attn_varlen_func, version)


def flash_attention(
    varlen: Callable[..., Tensor],
    version: int,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    sight: Sight,
    reach: Reach,
) -> Tensor:
    return varlen(
        q=queries,
        k=keys,
        v=values,
        cu_seqlens_q=sight.row_starts,
        max_seqlen_q=_longest_run(queries, sight),
        seqused_k=sight.lengths,
        max_seqlen_k=sight.tables.shape[1] * keys.shape[1],
        block_table=sight.tables,
        causal=reach.causal,
        window_size=[reach.window - 1, 0] if reach.window else None,
        fa_version=version,
    )


def triton_attention(queries: Tensor, keys: Tensor, values: Tensor, sight: Sight, reach: Reach) -> Tensor:
    (rows, heads, dim), (_, block_size, kv_heads, _) = queries.shape, keys.shape
    runs, padded = len(sight.lengths), max(16, triton.next_power_of_2(dim))
    decoding = rows == runs
    tile = 16 if decoding or queries.dtype == torch.float32 else 64
    wanted = PROGRAMS_TO_FILL_A_GPU // (runs * kv_heads) if decoding else 1
    splits = min(MAX_SPLITS, triton.next_power_of_2(max(1, wanted)))

    y = parts = log_sums = queries.new_empty(queries.shape)
    if splits > 1:
        parts = queries.new_empty((rows, heads, splits, dim), dtype=torch.float32)
        log_sums = queries.new_empty((rows, heads, splits), dtype=torch.float32)
    group = heads // kv_heads
    tiles = runs * triton.cdiv(group, tile) if decoding else rows * group // tile + runs  # At most.
    attention_kernels.attend[tiles * splits, kv_heads](
        *(queries, keys, values, parts, log_sums, sight.row_starts, sight.lengths, sight.tables, reach.sinks),
        *(queries.stride(0), sight.tables.stride(0), keys.stride(0), math.log2(math.e) / math.sqrt(dim), splits),
        reach.window or NO_WINDOW,
        runs,
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        PADDED=padded,
        BLOCK_SIZE=block_size,
        ROWS=tile,
        KEYS=32 if queries.dtype == torch.float32 else 64,
        CAUSAL=reach.causal,
        DECODING=decoding,
        SPLIT=splits > 1,
        INTERPRETED=triton.knobs.runtime.interpret,
    )
    if splits > 1:
        attention_kernels.merge[(rows * heads,)](parts, log_sums, y, DIM=dim, PADDED=padded, SPLITS=splits)
    return y


def _longest_run(queries: Tensor, sight: Sight) -> int:
    """A bound that shapes alone give, so that it needs no read from the device."""
    return len(queries) - len(sight.lengths) + 1
