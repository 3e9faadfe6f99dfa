"""The kernels that treat each row alone. Rows are float32, padded with zeros to a pair of vectors."""

import numpy as np

from worker_engine.ops.cpu.panels import PAIR, multiply
from worker_engine.ops.cpu.tape import Geometry, Instruction
from worker_engine.ops.cpu.vectors import LANES, Pointer, exp, floats, kernel, lane, load, pointer, spread, store, total
from worker_engine.ops.interface import Step

PREFETCH_ELEMENTS = 48 * LANES


@kernel
def embed(op: Instruction, geometry: Geometry, step: Step, row: int) -> None:
    token, y = step.tokens[row], floats(op.y) + row * op.y_stride
    panel = pointer(op.weight, geometry.weight_like) + token // LANES * op.y_width * LANES
    for column in range(op.y_stride):
        y[column] = lane(load(panel + column * LANES), token % LANES) if column < op.y_width else np.float32(0)


@kernel
def pick(op: Instruction, step: Step, row: int) -> None:
    x, y = floats(op.x) + step.picked[row] * op.x_stride, floats(op.y) + row * op.y_stride
    for column in range(0, op.y_width, LANES):
        store(y + column, load(x + column))


@kernel
def norm(op: Instruction, geometry: Geometry, row: int) -> None:
    x, y, scale = floats(op.x) + row * op.x_stride, floats(op.y) + row * op.y_stride, floats(op.weight)
    squares = spread(0)
    for column in range(0, op.x_width, LANES):
        values = load(x + column)
        squares = squares + values * values
    shrink = 1 / np.sqrt(total(squares) / op.x_width + geometry.norm_eps)
    for column in range(0, op.x_width, LANES):
        store(y + column, load(x + column) * shrink * load(scale + column))


@kernel
def linear(op: Instruction, geometry: Geometry, row: int, rows: int, pair: int) -> None:
    y = floats(op.y) + (row * op.y_stride + pair * PAIR)
    _multiply_pair(op, geometry, row, rows, pair, y, op.y_stride)
    if op.extra:
        bias = floats(op.extra) + pair * PAIR
        for index in range(rows):
            for column in (0, LANES):
                target = y + (index * op.y_stride + column)
                store(target, load(target) + load(bias + column))


@kernel
def gated_linear(op: Instruction, geometry: Geometry, row: int, rows: int, pair: int, scratch: Pointer) -> None:
    """A pair is one panel of the gate and the matching one of the up projection."""
    _multiply_pair(op, geometry, row, rows, pair, scratch, PAIR)
    y = floats(op.y) + (row * op.y_stride + pair * LANES)
    for index in range(rows):
        gate, up = load(scratch + index * PAIR), load(scratch + (index * PAIR + LANES))
        store(y + index * op.y_stride, gate / (1 + exp(0 - gate)) * up)


@kernel
def _multiply_pair(
    op: Instruction, geometry: Geometry, row: int, rows: int, pair: int, y: Pointer, stride: int
) -> None:
    depth = op.x_width
    panel = pointer(op.weight, geometry.weight_like) + pair * depth * PAIR
    x = floats(op.x) + row * op.x_stride
    panels = panel, panel + depth * LANES
    upcoming = panels[0] + PREFETCH_ELEMENTS, panels[1] + PREFETCH_ELEMENTS
    multiply(x, op.x_stride, rows, depth, panels, upcoming, (y, y + LANES), stride, op.adds != 0)
