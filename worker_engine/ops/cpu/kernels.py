"""The kernels that treat each row alone. Rows are float32, padded with zeros to a pair of vectors."""

from typing import Any

import numpy as np

from worker_engine.ops.cpu.panels import PAIR
from worker_engine.ops.cpu.tape import Geometry, Instruction
from worker_engine.ops.cpu.vectors import (
    LANES,
    Pointer,
    floats,
    kernel,
    lane,
    load,
    pointer,
    spread,
    store,
    total,
)
from worker_engine.ops.step import Step


@kernel
def embed(op: Instruction, geometry: Geometry, step: Step, row: int) -> None:
    token, y = step.tokens[row], floats(op.y) + row * op.y_stride
    for column in range(op.y_width, op.y_stride):
        y[column] = 0
    if token < 0:
        for column in range(op.y_width):
            y[column] = step.features[-1 - token, column]
        return
    if op.scales:
        _embed_quantized(op, geometry.quantized_like, token, y)
    else:
        _embed_column(pointer(op.weight, geometry.weight_like), token, op.y_width, y)


@kernel
def _embed_column(panels: Pointer, token: int, width: int, y: Pointer) -> None:
    panel = panels + (token // PAIR * PAIR * width + token % PAIR // LANES * LANES)
    for column in range(width):
        y[column] = lane(load(panel + column * PAIR), token % LANES)


@kernel
def _embed_quantized(op: Instruction, like: Any, token: int, y: Pointer) -> None:
    if like is not None:
        _embed_column(pointer(op.weight, like), token, op.y_width, y)
        scales = floats(op.scales) + (token // PAIR * ((op.y_width + op.span - 1) // op.span) * PAIR + token % PAIR)
        for column in range(op.y_width):
            y[column] *= scales[column // op.span * PAIR]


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
