"""Mixtures of experts. Each token's row is copied beside the others of each expert that it chose, so that an expert's
weights are read once for all of them. The linear kernels then take bands of those rows, and the results are combined.

The routes of a step are, as 32-bit numbers: a cursor for each expert; the bands; and for each choice, its row and its
weight.
"""

import numpy as np

from worker_engine.ops.cpu.linear import BAND_ROWS, Band
from worker_engine.ops.cpu.tape import ADDING, Geometry, Instruction
from worker_engine.ops.cpu.vectors import LANES, Pointer, floats, integers, kernel, load, spread, store


def count_routes(geometry: Geometry, tokens: int) -> int:
    return geometry.experts + 5 * tokens * geometry.chosen_experts


@kernel
def most_bands(geometry: Geometry, tokens: int) -> int:
    """A step's tasks are counted before it is routed. The bands that it turns out not to need have no rows."""
    choices = tokens * geometry.chosen_experts
    return min(choices, geometry.experts + choices // BAND_ROWS)


@kernel
def band(op: Instruction, geometry: Geometry, index: int) -> Band:
    cells = integers(op.routes) + (geometry.experts + 3 * index)
    return cells[0] + 0, cells[1] + 0, cells[2] + 0  # The sums are 64-bit, as other bands are.


@kernel
def _choices(op: Instruction, geometry: Geometry, tokens: int) -> tuple[Pointer, Pointer]:
    start, choices = geometry.experts + 3 * most_bands(geometry, tokens), tokens * geometry.chosen_experts
    return integers(op.routes) + start, floats(op.routes) + (start + choices)


@kernel
def route(op: Instruction, geometry: Geometry, tokens: int) -> None:
    """A counting sort of the choices by expert."""
    cursors, bands, chosen = integers(op.routes), integers(op.routes) + geometry.experts, geometry.chosen_experts
    rows, weights = _choices(op, geometry, tokens)
    for cell in range(geometry.experts + 3 * most_bands(geometry, tokens)):
        cursors[cell] = 0
    for token in range(tokens):
        _choose(floats(op.x) + token * op.x_stride, geometry, rows + token * chosen, weights + token * chosen)
    for choice in range(tokens * chosen):
        cursors[rows[choice]] += 1
    start = 0
    for expert in range(geometry.experts):
        stop, cursors[expert] = start + cursors[expert], start
        for row in range(start, stop, BAND_ROWS):
            bands[0], bands[1], bands[2] = row, min(BAND_ROWS, stop - row), expert
            bands = bands + 3
        start = stop
    for choice in range(tokens * chosen):
        expert = rows[choice]
        rows[choice] = cursors[expert]
        cursors[expert] += 1


@kernel
def _choose(scores: Pointer, geometry: Geometry, experts: Pointer, weights: Pointer) -> None:
    peak, total = scores[0], np.float32(0)
    for choice in range(geometry.chosen_experts):
        best = 0
        for expert in range(geometry.experts):
            best = expert if scores[expert] > scores[best] else best
        peak = peak if choice else scores[best]
        experts[choice], weights[choice], scores[best] = best, np.exp(scores[best] - peak), -np.inf
        total += weights[choice]
    for expert in range(0 if geometry.renormalized else geometry.experts):
        total += np.exp(scores[expert] - peak)
    for choice in range(geometry.chosen_experts):
        weights[choice] /= total


@kernel
def spread_row(op: Instruction, geometry: Geometry, tokens: int, token: int) -> None:
    x, rows = floats(op.x) + token * op.x_stride, _choices(op, geometry, tokens)[0] + token * geometry.chosen_experts
    for choice in range(geometry.chosen_experts):
        for column in range(0, op.x_width, LANES):
            store(floats(op.y) + (rows[choice] * op.y_stride + column), load(x + column))


@kernel
def combine(op: Instruction, geometry: Geometry, tokens: int, token: int) -> None:
    y, (rows, weights) = floats(op.y) + token * op.y_stride, _choices(op, geometry, tokens)
    for column in range(0, op.y_width, LANES):
        sums = load(y + column) if op.variant == ADDING else spread(0)
        for choice in range(token * geometry.chosen_experts, (token + 1) * geometry.chosen_experts):
            sums = sums + load(floats(op.x) + (rows[choice] * op.x_stride + column)) * weights[choice]
        store(y + column, sums)
