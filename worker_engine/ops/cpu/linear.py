"""Linear layers, a pair of panels and a band of rows at a time. A band of routed rows has one expert's weights."""

from typing import Any

import numpy as np

from worker_engine.ops.cpu.panels import PAIR, multiply
from worker_engine.ops.cpu.tape import ADDING, CLAMPED, GELU, GELU_TANH, Geometry, Instruction
from worker_engine.ops.cpu.vectors import (
    LANES,
    Pointer,
    Vector,
    exp,
    floats,
    kernel,
    larger,
    load,
    pointer,
    spread,
    store,
)
from worker_engine.ops.interface import GATE_SHARPNESS

BAND_ROWS = 48

Band = tuple[int, int, int]
"""Its first row, how many it has, and its expert."""


@kernel
def linear(op: Instruction, geometry: Geometry, band: Band, pair: int) -> None:
    y = floats(op.y) + (band[0] * op.y_stride + pair * PAIR)
    _multiply_pair(op, geometry, band, pair, y, op.y_stride)
    if not op.extra and op.variant != GELU and op.variant != GELU_TANH:
        return
    for column in (0, LANES):
        bias = _bias(op, band, pair * PAIR + column)
        for index in range(band[1]):
            target = y + (index * op.y_stride + column)
            store(target, _activate(load(target) + bias, op.variant))


@kernel
def gated_linear(op: Instruction, geometry: Geometry, band: Band, pair: int, scratch: Pointer) -> None:
    """A pair is one panel of the gate and the matching one of the up projection."""
    _multiply_pair(op, geometry, band, pair, scratch, PAIR)
    y, limit = floats(op.y) + (band[0] * op.y_stride + pair * LANES), geometry.gate_limit
    gate_bias, up_bias = _bias(op, band, pair * PAIR), _bias(op, band, pair * PAIR + LANES)
    for index in range(band[1]):
        gate, up = load(scratch + index * PAIR) + gate_bias, load(scratch + (index * PAIR + LANES)) + up_bias
        if op.variant == CLAMPED:
            gate, up = 0 - larger(0 - gate, -limit), 1 - larger(0 - larger(up, -limit), -limit)
        store(y + index * op.y_stride, gate / (1 + exp(gate * (-GATE_SHARPNESS if op.variant == CLAMPED else -1))) * up)


@kernel
def _bias(op: Instruction, band: Band, column: int) -> Vector:
    return load(floats(op.extra + band[2] * op.expert_bytes) + column) if op.extra else spread(0)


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
def _multiply_pair(op: Instruction, geometry: Geometry, band: Band, pair: int, y: Pointer, stride: int) -> None:
    if op.scales:
        _multiply_spans(op, geometry.quantized_like, band, pair, y, stride)
    else:
        _multiply_span(op, geometry.weight_like, band, pair, y, stride, 0, op.x_width, None)


@kernel
def _multiply_spans(op: Instruction, like: Any, band: Band, pair: int, y: Pointer, stride: int) -> None:
    if like is not None:
        spans = (op.x_width + op.span - 1) // op.span
        for span in range(spans):
            scales, start = floats(op.scales + band[2] * op.expert_bytes) + (pair * spans + span) * PAIR, span * op.span
            _multiply_span(op, like, band, pair, y, stride, start, min(op.span, op.x_width - start), scales)


@kernel
def _multiply_span(
    op: Instruction, like: Any, band: Band, pair: int, y: Pointer, stride: int, start: int, depth: int, scales: Any
) -> None:
    (row, rows, expert), pitch = band, LANES + op.second_panel
    first = pointer(op.weight + expert * op.expert_bytes, like) + (pair * op.x_width + start) * pitch
    x, panels = floats(op.x) + (row * op.x_stride + start), (first, first + op.second_panel)
    upcoming, add = (panels[0] + op.x_width * pitch, panels[1] + op.x_width * pitch), start > 0 or op.variant == ADDING
    multiply(x, op.x_stride, rows, depth, panels, pitch, upcoming, (y, y + LANES), stride, add, scales)
