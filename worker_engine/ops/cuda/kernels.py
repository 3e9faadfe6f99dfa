"""The fused row-wise kernels. Whatever the storage type, they compute in float32."""

import triton
import triton.language as tl


@triton.jit
def norm(x, scale, y, eps, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    """One program for each row."""
    columns = tl.arange(0, PADDED)
    inside, cells = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = tl.load(x + cells, inside, 0.0).to(tl.float32)
    shrink = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(y + cells, values * shrink * tl.load(scale + columns, inside), inside)


@triton.jit
def gate(gate_up, y, WIDTH: tl.constexpr, TILE: tl.constexpr, LIMIT: tl.constexpr, SHARPNESS: tl.constexpr):
    """`silu(gate) * up`, or with a limit, gpt-oss's form of it. One program for each row and tile of columns."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside, cells = columns < WIDTH, gate_up + row * 2 * WIDTH + columns
    gates, ups = tl.load(cells, inside, 0.0).to(tl.float32), tl.load(cells + WIDTH, inside, 0.0).to(tl.float32)
    if LIMIT > 0:
        gates, ups = tl.minimum(gates, LIMIT), tl.clamp(ups, -LIMIT, LIMIT) + 1
    tl.store(y + row * WIDTH + columns, gates * tl.sigmoid(gates * SHARPNESS) * ups, inside)


@triton.jit
def put(cells, values, mask):
    """FP8 has no infinity, so it saturates. It is rounded here, since the interpreter's cast loses a carry."""
    if cells.dtype.element_ty == tl.float8e4nv:
        values = tl.clamp(values, -448.0, 448.0)
        exponents = tl.maximum(values.to(tl.int32, bitcast=True) & 0x7F800000, 121 << 23)
        rounder = (exponents + (20 << 23) + (1 << 22)).to(tl.float32, bitcast=True)  # Its last bit is worth FP8's.
        values = values + rounder - rounder
    tl.store(cells, values, mask)


@triton.jit
def store(
    qkv,
    angles,
    head_norms,
    positions,
    slots,
    keys,
    values,
    block_stride,
    eps,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    NORMED: tl.constexpr,
    ROTATED: tl.constexpr,
):
    """One program for each row and each query or key head. Queries rotate in place; a key takes its value along."""
    row, head, half = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, PADDED_HALF)
    inside, is_key = half < DIM // 2, head >= HEADS
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM + half
    low, high = tl.load(source, inside, 0.0).to(tl.float32), tl.load(source + DIM // 2, inside, 0.0).to(tl.float32)
    if NORMED:
        shrink = tl.rsqrt(tl.sum(low * low + high * high) / DIM + eps)
        scale = head_norms + tl.where(is_key, DIM, 0) + half
        low, high = low * shrink * tl.load(scale, inside), high * shrink * tl.load(scale + DIM // 2, inside)
    if ROTATED:
        angle = angles + tl.load(positions + row) * DIM + half
        cos, sin = tl.load(angle, inside), tl.load(angle + DIM // 2, inside)
        low, high = low * cos - high * sin, high * cos + low * sin

    if is_key:
        slot = tl.load(slots + row).to(tl.int64)
        cells = slot // BLOCK_SIZE * block_stride + (slot % BLOCK_SIZE * KV_HEADS + head - HEADS) * DIM + half
        stored, value = inside & (slot >= 0), source + KV_HEADS * DIM
        put(keys + cells, low, stored)
        put(keys + cells + DIM // 2, high, stored)
        put(values + cells, tl.load(value, inside).to(tl.float32), stored)
        put(values + cells + DIM // 2, tl.load(value + DIM // 2, inside).to(tl.float32), stored)
    else:
        tl.store(source, low, inside)
        tl.store(source + DIM // 2, high, inside)
