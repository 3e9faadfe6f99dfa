"""The one matrix product behind linear layers and both halves of attention.

A panel is `[depth, 16]`: sixteen outputs' weights, a block's keys, or sixteen dimensions of its values. Its vectors are
a `pitch` apart. Every output is one chain of multiply-adds down its panel, so how the rows are tiled cannot change it.
"""

from typing import Any

import torch
from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

from worker_engine.ops.cpu import vectors
from worker_engine.ops.cpu.vectors import FLOATS, I64, LANES, Pointer, kernel

PAIR = 2 * LANES
Pair = tuple[Pointer, Pointer]

# How many vectors of sums stay in registers: three quarters of them, on AVX-512 and on AVX2 and NEON alike.
_features = config.CPU_FEATURES or binding.get_host_cpu_features().flatten()
SUMS = 24 if "+avx512f" in _features else 6
TILE_ROWS = min(SUMS, 12)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def to_panels(weight: torch.Tensor, multiple: int) -> torch.Tensor:
    """`[outputs, depth]` as `[panels, depth, 2, 8]` (or `8, 2`), with outputs padded to a `multiple` by zeros."""
    if spare := -len(weight) % multiple:
        weight = torch.nn.functional.pad(weight, (0, 0, 0, spare))
    halves = weight.unflatten(0, (-1, 2, LANES // 2))
    return halves.permute(0, 3, 2, 1) if weight.dtype == torch.bfloat16 else halves.permute(0, 3, 1, 2)


@kernel
def multiply(
    x: Pointer,
    x_stride: int,
    rows: int,
    depth: int,
    panels: Pair,
    pitch: int,
    upcoming: Pair,
    ys: Pair,
    y_stride: int,
    add: bool,
    scales: Pointer | None,
) -> None:
    """`y = x @ panel * scale`, or `y += ...`, for a pair of panels.

    The `upcoming` pair is prefetched meanwhile, a share by each tile, so that memory is as busy as the core.
    """
    tiles, row = (rows + TILE_ROWS - 1) // TILE_ROWS, 0
    for tile in range(tiles):
        height, pace = (rows + tile) // tiles, (pitch + tiles - 1) // tiles
        ahead = upcoming[0] + tile * depth * pace, upcoming[1] + tile * depth * pace
        tile_ys = ys[0] + row * y_stride, ys[1] + row * y_stride
        _tile(x + row * x_stride, x_stride, height, depth, panels, pitch, ahead, pace, tile_ys, y_stride, add, scales)
        row += height


@intrinsic
def _tile(
    _: Any,
    x: Any,
    x_stride: Any,
    rows: Any,
    depth: Any,
    panels: Any,
    pitch: Any,
    ahead: Any,
    pace: Any,
    ys: Any,
    y_stride: Any,
    add: Any,
    scales: Any,
) -> Any:
    """`multiply` for up to `TILE_ROWS` rows. Emits a loop for each height, whose sums never leave the registers."""
    element, is_scaled = panels.dtype.dtype, scales != types.none

    def emit(b: ir.IRBuilder, *args: ir.Value) -> None:
        x, x_stride, rows, depth, panels, pitch, ahead, pace, ys, y_stride, add, scales = args

        def emit_pass(height: int, sides: tuple[int, ...]) -> None:
            zeros = FLOATS([0.0] * LANES)
            sums = {(row, side): cgutils.alloca_once_value(b, zeros) for side in sides for row in range(height)}
            with vectors.emit_rolled_loop(b, depth) as index:
                weights = {}
                for side in sides:
                    vectors.emit_prefetch(b, b.gep(b.extract_value(ahead, side), [b.mul(index, pace)]))
                    source = b.gep(b.extract_value(panels, side), [b.mul(index, pitch)])
                    weights[side] = vectors.emit_load(b, source, element, side)
                for row in range(height):
                    value = vectors.emit_spread(b, b.load(b.gep(x, [b.add(b.mul(x_stride, I64(row)), index)])))
                    for side in sides:
                        b.store(vectors.emit_fma(b, value, weights[side], b.load(sums[row, side])), sums[row, side])
            targets = {(row, side): b.gep(b.extract_value(ys, side), [b.mul(y_stride, I64(row))]) for row, side in sums}
            for (_, side), cell in sums.items() if is_scaled else ():
                b.store(b.fmul(b.load(cell), vectors.emit_load(b, b.gep(scales, [I64(side * LANES)]))), cell)
            with b.if_then(add):
                for place, target in targets.items():
                    b.store(b.fadd(vectors.emit_load(b, target), b.load(sums[place])), sums[place])
            for place, target in targets.items():
                vectors.emit_store(b, target, b.load(sums[place]))

        for height in range(1, TILE_ROWS + 1):
            with b.if_then(b.icmp_signed("==", rows, I64(height))):
                both_fit = 2 * height < SUMS or SUMS > 6
                for sides in [(0, 1)] if both_fit else [(0,), (1,)]:
                    emit_pass(height, sides)

    size = types.int64
    signature = types.void(x, size, size, size, panels, size, ahead, size, ys, size, types.boolean, scales)
    return vectors.emits(signature, emit)
