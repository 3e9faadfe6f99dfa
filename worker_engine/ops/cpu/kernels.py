"""The kernels that treat each row alone. Rows are float32, padded with zeros to a pair of vectors."""

import numpy as np

from worker_engine.ops.cpu.panels import PAIR, multiply
from worker_engine.ops.cpu.tape import ADDING, GELU, GELU_TANH, Geometry, Instruction
from worker_engine.ops.cpu.vectors import (
    LANES,
    Pointer,
    Vector,
    exp,
    floats,
    kernel,
    lane,
    larger,
    load,
    pointer,
    spread,
    store,
    total,
)
from worker_engine.ops.step import Step

PREFETCH_ELEMENTS = 48 * LANES


@kernel
def embed(op: Instruction, geometry: Geometry, step: Step, row: int) -> None:
    token, y = step.tokens[row], floats(op.y) + row * op.y_stride
    for column in range(op.y_width, op.y_stride):
        y[column] = 0
    if token < 0:
        for column in range(op.y_width):
            y[column] = step.features[-1 - token, column]
        return
    panel = pointer(op.weight, geometry.weight_like) + token // LANES * op.y_width * LANES
    for column in range(op.y_width):
        y[column] = lane(load(panel + column * LANES), token % LANES)


@kernel
def add_positions(op: Instruction, step: Step, row: int) -> None:
    y, position = floats(op.y) + row * op.y_stride, floats(op.weight) + step.positions[row] * op.y_width
    for column in range(op.y_width):
        y[column] += position[column]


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
def layer_norm(op: Instruction, geometry: Geometry, row: int) -> None:
    x, y, width = floats(op.x) + row * op.x_stride, floats(op.y) + row * op.y_stride, op.x_width
    sums, squares = spread(0), spread(0)
    for column in range(0, width, LANES):
        sums = sums + load(x + column)
    mean = total(sums) / width
    for column in range(0, width, LANES):
        store(y + column, load(x + column) - mean)
    store(y + width, spread(0))
    for column in range(0, width, LANES):
        squares = squares + load(y + column) * load(y + column)
    shrink = 1 / np.sqrt(total(squares) / width + geometry.norm_eps)
    scale, bias = floats(op.weight), floats(op.extra)
    for column in range(0, width, LANES):
        store(y + column, load(y + column) * shrink * load(scale + column) + load(bias + column))


@kernel
def linear(op: Instruction, geometry: Geometry, row: int, rows: int, pair: int) -> None:
    y = floats(op.y) + (row * op.y_stride + pair * PAIR)
    _multiply_pair(op, geometry, row, rows, pair, y, op.y_stride)
    if not op.extra and op.variant != GELU and op.variant != GELU_TANH:
        return
    for column in (0, LANES):
        bias = load(floats(op.extra) + (pair * PAIR + column)) if op.extra else spread(0)
        for index in range(rows):
            target = y + (index * op.y_stride + column)
            store(target, _activate(load(target) + bias, op.variant))


@kernel
def _activate(x: Vector, variant: int) -> Vector:
    if variant == GELU_TANH:
        return x / (1 + exp(x * (-2 * np.sqrt(2 / np.pi)) * (1 + x * x * 0.044715)))
    if variant == GELU:  # With the normal distribution's tail from Abramowitz and Stegun 26.2.17, to within 1e-7.
        size = larger(x, 0 - x)
        t = 1 / (1 + size * 0.2316419)
        series = t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
        return larger(x, 0) - size * series * exp(x * x * -0.5) * (1 / np.sqrt(2 * np.pi))
    return x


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
    multiply(x, op.x_stride, rows, depth, panels, upcoming, (y, y + LANES), stride, op.variant == ADDING)
