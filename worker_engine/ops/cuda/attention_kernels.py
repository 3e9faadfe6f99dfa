"""Paged attention with an online softmax, for prefill and decode alike.

A program takes a tile of one run's (token, query head) pairs that share a KV head. For a small decode batch the
keys are also split among programs, to fill the GPU, and `merge` joins their results.
"""

import triton
import triton.language as tl


@triton.jit
def fold_keys(
    start, peaks, sums, mixed, queries, positions, stop, keys, values, table, block_stride, scale, window,
    TOKEN_STRIDE: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, BLOCK_SIZE: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Adds the keys from `start` to the running softmax. Unwritten slots are masked as they load."""
    at, dims = start + tl.arange(0, KEYS), tl.arange(0, PADDED)
    blocks = tl.load(table + at // BLOCK_SIZE, at < stop, 0).to(tl.int64)
    cells = (blocks * block_stride + at % BLOCK_SIZE * TOKEN_STRIDE)[:, None] + dims[None, :]
    written = (at < stop)[:, None] & (dims < DIM)[None, :]
    key_tile = tl.load(keys + cells, written, 0.0).to(queries.dtype)
    scores = tl.dot(queries, tl.trans(key_tile), input_precision="ieee") * scale
    ages = positions[:, None] - at[None, :]
    scores = tl.where((ages >= 0) & (ages < window) & (at < stop)[None, :], scores, float("-inf"))
    new_peaks = tl.maximum(peaks, tl.max(scores, 1))
    weights, fade = tl.exp2(scores - new_peaks[:, None]), tl.exp2(peaks - new_peaks)
    value_tile = tl.load(values + cells, written, 0.0).to(queries.dtype)
    mixed = tl.dot(weights.to(queries.dtype), value_tile, mixed * fade[:, None], input_precision="ieee")
    return new_peaks, sums * fade + tl.sum(weights, 1), mixed


@triton.jit
def first_tile(row_starts, run, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """Each run starts a tile further on than the rows before it need, so that no two share one."""
    return tl.load(row_starts + run) * GROUP // ROWS + run


@triton.jit
def find_run(row_starts, runs, tile, GROUP: tl.constexpr, ROWS: tl.constexpr):
    low, high = tile * 0, runs
    while high - low > 1:
        middle = (low + high) // 2
        begun = first_tile(row_starts, middle, GROUP, ROWS) <= tile
        low, high = tl.where(begun, middle, low), tl.where(begun, high, middle)
    return low


@triton.jit(do_not_specialize=["table_stride", "splits", "runs"])
def attend(
    q, keys, values, y, log_sums, row_starts, lengths, tables, sinks,
    q_stride, table_stride, block_stride, scale, splits, window, runs,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, CAUSAL: tl.constexpr, DECODING: tl.constexpr, SPLIT: tl.constexpr,
    INTERPRETED: tl.constexpr,
):  # fmt: skip
    """The grid is (tiles x splits, KV heads); `y` is `[rows, heads, splits, dim]`; `scale` is in base 2."""
    tile, split, kv_head = tl.program_id(0) // splits, tl.program_id(0) % splits, tl.program_id(1)
    group: tl.constexpr = HEADS // KV_HEADS
    if DECODING:
        tiles_per_run: tl.constexpr = (group + ROWS - 1) // ROWS
        run, tile = tile // tiles_per_run, tile % tiles_per_run
    else:
        run = find_run(row_starts, runs, tile, group, ROWS)
        tile -= first_tile(row_starts, run, group, ROWS)
    first_row, length = tl.load(row_starts + run), tl.load(lengths + run)
    count = tl.load(row_starts + run + 1) - first_row
    if tile * ROWS >= count * group:
        return

    pairs, dims = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED)
    tokens, heads = pairs // group, kv_head * group + pairs % group
    rows, real = (first_row + tokens).to(tl.int64), (tokens < count)[:, None] & (dims < DIM)[None, :]
    queries = tl.load(q + (rows * q_stride + heads * DIM)[:, None] + dims[None, :], real, 0.0)
    positions = length - count + tokens if CAUSAL else length + tokens
    visible = tl.minimum(length, tl.max(positions) + 1)
    first = tl.maximum(0, tl.min(positions) - window + 1)
    span = tl.cdiv(tl.cdiv(visible - first, splits), KEYS) * KEYS
    start, stop = first + split * span, tl.minimum(visible, first + (split + 1) * span)

    peaks, sums = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:  # The first split starts as if it had seen one key already.
        peaks = tl.where(split == 0, tl.load(sinks + heads) * 1.4426950408889634, peaks)
        sums = tl.where(split == 0, 1.0, sums)
    mixed = tl.zeros([ROWS, PADDED], tl.float32)
    keys, values, table = keys + kv_head * DIM, values + kv_head * DIM, tables + run * table_stride
    if INTERPRETED:  # The interpreter cannot count a `for` to a run-time bound, and a GPU pipelines only a `for`.
        while start < stop:
            peaks, sums, mixed = fold_keys(
                start, peaks, sums, mixed, queries, positions, stop, keys, values, table, block_stride, scale, window,
                KV_HEADS * DIM, DIM, PADDED, BLOCK_SIZE, KEYS,
            )  # fmt: skip
            start += KEYS
    else:
        for at in range(start, stop, KEYS):
            peaks, sums, mixed = fold_keys(
                at, peaks, sums, mixed, queries, positions, stop, keys, values, table, block_stride, scale, window,
                KV_HEADS * DIM, DIM, PADDED, BLOCK_SIZE, KEYS,
            )  # fmt: skip

    sums = tl.where(sums == 0, 1.0, sums)  # A split past the end has no keys.
    outputs = (rows * HEADS + heads) * splits + split
    tl.store(y + (outputs * DIM)[:, None] + dims[None, :], mixed / sums[:, None], real)
    if SPLIT:
        tl.store(log_sums + outputs, peaks + tl.log2(sums), tokens < count)


@triton.jit
def merge(parts, log_sums, y, DIM: tl.constexpr, PADDED: tl.constexpr, SPLITS: tl.constexpr):
    """One program for each row and head."""
    output, dims = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    splits = output * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_sums + splits)
    weights = tl.exp2(logs - tl.max(logs))
    mixed = tl.load(parts + (splits * DIM)[:, None] + dims[None, :], (dims < DIM)[None, :], 0.0)
    tl.store(y + output * DIM + dims, tl.sum(mixed * weights[:, None], 0) / tl.sum(weights), dims < DIM)
