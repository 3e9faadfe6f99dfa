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
    op: Instruction, geometry: Geometry, sight: Sight, spans: np.ndarray, shared: int, kv_head: int, scratch: Pointer
) -> None:
    """For the query heads that share `kv_head`. The spans' first `shared` positions are the same blocks, read once."""
    dim, group = geometry.head_dim, geometry.heads // geometry.kv_heads
    rows, longest, start = 0, 0, 0
    for index in range(len(spans)):
        _, tokens, length, _ = _span(op, geometry, sight, spans, index)
        rows, longest = rows + tokens * group, max(longest, length)
        start = _first_seen(length - tokens + 1, op.window) // geometry.block_size * geometry.block_size
    width, skipped = (dim + PAIR - 1) // PAIR * PAIR, start // LANES * LANES
    # An odd count of cache lines keeps rows out of each other's sets. Scores are indexed by position.
    stride = ((longest - skipped) // PAIR + 2) * PAIR + LANES
    queries, outputs, scores = scratch, scratch + rows * width, scratch + (2 * rows * width - skipped)
    keys = pointer(op.kv, geometry.kv_like) + kv_head * geometry.head_stride
    values, common, shrink = keys + geometry.keys_size, sight.tables[spans[0, 0]], np.float32(1 / np.sqrt(dim))

    at = 0  # Counts rows through all the spans.
    for index in range(len(spans)):
        first, tokens, _, _ = _span(op, geometry, sight, spans, index)
        for row in range(tokens * group):
            query = floats(op.x) + ((first + row // group) * op.x_stride + (kv_head * group + row % group) * dim)
            for d in range(dim):
                queries[at * width + d] = query[d] * shrink
            at += 1

    at = 0
    _score(queries, width, rows, keys, geometry, common, start, shared, scores, stride)
    for index in range(len(spans)):
        _, tokens, length, table = _span(op, geometry, sight, spans, index)
        own, after = scores + at * stride, max(start, shared)
        _score(queries + at * width, width, tokens * group, keys, geometry, table, after, length, own, stride)
        for row in range(tokens * group):
            visible = length if op.variant == ACROSS else length - tokens + row // group + 1
            sink = floats(op.extra)[kv_head * group + row % group] if op.extra else np.float32(-np.inf)
            # The queries are spent, so each row's first cell keeps its softmax's denominator.
            seen = _first_seen(visible, op.window)
            queries[at * width] = _weigh(own + row * stride, start, seen, visible, length, sink)
            at += 1

    at = 0
    _mix(scores, stride, rows, values, geometry, common, start, start, shared, outputs, width)
    for index in range(len(spans)):
        first, tokens, length, table = _span(op, geometry, sight, spans, index)
        own, mixed, after = scores + at * stride, outputs + at * width, max(start, shared)
        _mix(own, stride, tokens * group, values, geometry, table, start, after, length, mixed, width)
        for row in range(tokens * group):
            y = floats(op.y) + ((first + row // group) * op.y_stride + (kv_head * group + row % group) * dim)
            denominator = queries[at * width]
            for d in range(dim):
                y[d] = outputs[at * width + d] / denominator
            at += 1


@kernel
def _span(
    op: Instruction, geometry: Geometry, sight: Sight, spans: np.ndarray, index: int
) -> tuple[int, int, int, np.ndarray]:
    """Its first row, how many it has, the position after the last key that they see, and their blocks."""
    run, first = spans[index, 0], spans[index, 1]
    left = sight.row_starts[run + 1] - first
    tokens = min(geometry.task_tokens, left)
    return first, tokens, sight.lengths[run] - (0 if op.variant == ACROSS else left - tokens), sight.tables[run]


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
    if start >= length:
        return
    panels, middle, end = _key_panels(keys, geometry, table, start, length)
    while start < length:
        upcoming, next_middle, next_end = _key_panels(keys, geometry, table, end, length)
        ys = scores + start, scores + middle
        multiply(queries, width, rows, geometry.head_dim, panels, LANES, upcoming, ys, stride, False, None)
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
    origin: int,
    start: int,
    length: int,
    outputs: Pointer,
    width: int,
) -> None:
    """`outputs = weights @ values` from `origin`, of which this adds the blocks from `start` to the slot `length`."""
    block_size, stored = geometry.block_size, geometry.block_stride
    for block in range(start // block_size, (length - 1) // block_size + 1):
        at = block * block_size
        depth = min(block_size, length - at)
        onward = (table[block + 1] - table[block]) * stored if at + depth < length else 0
        for d in range(0, geometry.head_dim, PAIR):
            first = values + (table[block] * stored + d * block_size)
            second = first + LANES * block_size if d + LANES < geometry.head_dim else first
            upcoming, ys = (first + onward, second + onward), (outputs + d, outputs + (d + LANES))
            multiply(weights + at, stride, rows, depth, (first, second), LANES, upcoming, ys, width, at > origin, None)
