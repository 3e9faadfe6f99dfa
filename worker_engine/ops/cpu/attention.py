"""Paged attention. Keys and values are stored as panels, so both products are `multiply`.

A row's softmax and sums follow absolute positions, and the positions that it cannot see weigh exactly zero. So its
result does not depend on which rows share its task.
"""

import numpy as np

from worker_engine.ops.cpu.panels import PAIR, Pair, multiply, round_up
from worker_engine.ops.cpu.tape import ACROSS, Geometry, Instruction
from worker_engine.ops.cpu.vectors import (
    LANES,
    Pointer,
    exp,
    floats,
    kernel,
    larger,
    largest,
    load,
    pointer,
    spread,
    store,
    store_lane,
    total,
)
from worker_engine.ops.step import Sight, Step

TASK_ROWS = 48
"""How many (token, query head) pairs share one reading of the keys and values."""


def scratch_floats(geometry: Geometry, max_seq_len: int) -> int:
    """The most that one call of `attend` uses."""
    rows = geometry.task_tokens * geometry.heads // geometry.kv_heads
    return rows * (2 * round_up(geometry.head_dim, PAIR) + max_seq_len + 4 * PAIR)


@kernel
def store_row(op: Instruction, geometry: Geometry, step: Step, row: int) -> None:
    kv_heads, dim, block_size = geometry.kv_heads, geometry.head_dim, geometry.block_size
    qkv, angles = floats(op.x) + row * op.x_stride, floats(op.weight) + step.positions[row] * dim
    heads = op.x_width // dim - 2 * kv_heads
    for head in range(heads + kv_heads if op.weight else 0):
        if op.extra:
            _norm_head(qkv + head * dim, floats(op.extra) + (dim if head >= heads else 0), dim, geometry.norm_eps)
        _rotate_head(qkv + head * dim, angles, dim // 2)

    block, offset = divmod(step.behind[op.group].slots[row], block_size)
    for head in range(kv_heads):
        key, value = qkv + (heads + head) * dim, qkv + (heads + kv_heads + head) * dim
        keys = pointer(op.kv, geometry.kv_like) + (block * geometry.block_stride + head * geometry.head_stride)
        values = keys + geometry.keys_size
        for d in range(dim):
            store_lane(keys + (offset // LANES * dim + d) * LANES, offset % LANES, key[d])
            store_lane(values + (d // LANES * block_size + offset) * LANES, d % LANES, value[d])


@kernel
def _norm_head(head: Pointer, scale: Pointer, dim: int, eps: float) -> None:
    squares = np.float32(0)
    for d in range(dim):
        squares += head[d] * head[d]
    shrink = np.float32(1 / np.sqrt(squares / dim + eps))
    for d in range(dim):
        head[d] = head[d] * shrink * scale[d]


@kernel
def _rotate_head(head: Pointer, angles: Pointer, half: int) -> None:
    for d in range(half):
        low, high, cos, sin = head[d], head[half + d], angles[d], angles[half + d]
        head[d], head[half + d] = low * cos - high * sin, high * cos + low * sin


@kernel
def attend(
    op: Instruction, geometry: Geometry, sight: Sight, run: int, first: int, kv_head: int, scratch: Pointer
) -> None:
    """One task's tokens of the sight's `run`, from row `first`, for the query heads that share `kv_head`."""
    dim, group = geometry.head_dim, geometry.heads // geometry.kv_heads
    left, table, causal = sight.row_starts[run + 1] - first, sight.tables[run], op.variant != ACROSS
    tokens = min(geometry.task_tokens, left)
    rows, length = tokens * group, sight.lengths[run] - (left - tokens if causal else 0)
    start = _first_seen(length - tokens + 1, op.window) // geometry.block_size * geometry.block_size
    width, skipped = (dim + PAIR - 1) // PAIR * PAIR, start // LANES * LANES
    # An odd count of cache lines keeps rows out of each other's sets. Scores are indexed by position.
    stride = ((length - skipped) // PAIR + 2) * PAIR + LANES
    queries, outputs, scores = scratch, scratch + rows * width, scratch + (2 * rows * width - skipped)
    kv = pointer(op.kv, geometry.kv_like) + kv_head * geometry.head_stride

    shrink = np.float32(1 / np.sqrt(dim))
    for row in range(rows):
        query = floats(op.x) + ((first + row // group) * op.x_stride + (kv_head * group + row % group) * dim)
        for d in range(dim):
            queries[row * width + d] = query[d] * shrink

    _score(queries, width, rows, kv, geometry, table, start, length, scores, stride)
    for row in range(rows):
        visible = length - tokens + row // group + 1 if causal else length
        sink = floats(op.extra)[kv_head * group + row % group] if op.extra else np.float32(-np.inf)
        # The queries are spent, so each row's first cell keeps its softmax's denominator.
        queries[row * width] = _weigh(
            scores + row * stride, start, _first_seen(visible, op.window), visible, length, sink
        )
    _mix(scores, stride, rows, kv + geometry.keys_size, geometry, table, start, length, outputs, width)

    for row in range(rows):
        y = floats(op.y) + ((first + row // group) * op.y_stride + (kv_head * group + row % group) * dim)
        denominator = queries[row * width]
        for d in range(dim):
            y[d] = outputs[row * width + d] / denominator


@kernel
def _first_seen(visible: int, window: int) -> int:
    return max(0, visible - window) if window else 0


@kernel
def _score(
    queries: Pointer,
    width: int,
    rows: int,
    keys: Pointer,
    geometry: Geometry,
    table: np.ndarray,
    start: int,
    length: int,
    scores: Pointer,
    stride: int,
) -> None:
    """`scores = queries @ keys`. Lanes past a block's end hold rubbish, which the next panel or `_weigh` overwrites."""
    panels, middle, end = _key_panels(keys, geometry, table, start, length)
    while start < length:
        upcoming, next_middle, next_end = _key_panels(keys, geometry, table, end, length)
        multiply(
            queries,
            width,
            rows,
            geometry.head_dim,
            panels,
            upcoming,
            (scores + start, scores + middle),
            stride,
            False,
            None,
        )
        panels, start, middle, end = upcoming, end, next_middle, next_end


@kernel
def _key_panels(keys: Pointer, geometry: Geometry, table: np.ndarray, start: int, length: int) -> tuple[Pair, int, int]:
    """The two panels from position `start`, and where each ends."""
    first, middle = _key_panel(keys, geometry, table, start, length)
    second, end = _key_panel(keys, geometry, table, middle, length)
    return (first, second), middle, end


@kernel
def _key_panel(keys: Pointer, geometry: Geometry, table: np.ndarray, start: int, length: int) -> tuple[Pointer, int]:
    """Past the sequence's end, any panel will do."""
    block, offset = divmod(start, geometry.block_size) if start < length else ((length - 1) // geometry.block_size, 0)
    panel = keys + (table[block] * geometry.block_stride + offset * geometry.head_dim)
    return panel, start + min(LANES, geometry.block_size - offset)


@kernel
def _weigh(scores: Pointer, start: int, first: int, visible: int, length: int, sink: float) -> float:
    """Turns the scores from `first` to `visible` into softmax numerators, and the rest to 0. Returns their sum."""
    aligned = first // LANES * LANES
    for at in range(aligned, first):
        scores[at] = -np.inf
    store(scores + visible, spread(-np.inf))
    peaks, sums = spread(sink), spread(0)
    for at in range(aligned, visible, LANES):
        peaks = larger(peaks, load(scores + at))
    peak = largest(peaks)
    for at in range(aligned, visible, LANES):
        weights = exp(load(scores + at) - peak)
        store(scores + at, weights)
        sums = sums + weights
    for at in range(start, first):
        scores[at] = 0
    for at in range(visible, length, LANES):
        store(scores + at, spread(0))
    return total(sums) + (np.exp(sink - peak) if sink > -np.inf else np.float32(0))


@kernel
def _mix(
    weights: Pointer,
    stride: int,
    rows: int,
    values: Pointer,
    geometry: Geometry,
    table: np.ndarray,
    start: int,
    length: int,
    outputs: Pointer,
    width: int,
) -> None:
    """`outputs = weights @ values`, a block at a time, reading no slot past `length`."""
    block_size, stored = geometry.block_size, geometry.block_stride
    for block in range(start // block_size, (length - 1) // block_size + 1):
        at = block * block_size
        depth = min(block_size, length - at)
        onward = (table[block + 1] - table[block]) * stored if at + depth < length else 0
        for d in range(0, geometry.head_dim, PAIR):
            first = values + (table[block] * stored + d * block_size)
            second = first + LANES * block_size if d + LANES < geometry.head_dim else first
            upcoming, ys = (first + onward, second + onward), (outputs + d, outputs + (d + LANES))
            multiply(weights + at, stride, rows, depth, (first, second), upcoming, ys, width, at > start, None)
