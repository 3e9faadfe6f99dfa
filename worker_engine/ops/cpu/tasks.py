"""How each instruction splits into tasks, and which kernel a task runs."""

from itertools import pairwise

import numpy as np

from worker_engine.ops.cpu import attention, experts, kernels, linear, tape
from worker_engine.ops.cpu.linear import BAND_ROWS
from worker_engine.ops.cpu.panels import PAIR
from worker_engine.ops.cpu.tape import Geometry, Instruction
from worker_engine.ops.cpu.vectors import LANES, Pointer, kernel
from worker_engine.ops.step import Sight, Step

ROWWISE_TASK_ROWS = 8
LINEAR_TASK_PAIRS = 3

Spans = tuple[np.ndarray, np.ndarray]
"""The run and first row of each task of attention: of the causal kind, and of the other."""


def spans_of(step: Step, geometry: Geometry) -> Spans:
    def of(sight: Sight) -> np.ndarray:
        spans = [
            (run, row)
            for run, (start, stop) in enumerate(pairwise(sight.row_starts.tolist()))
            for row in reversed(range(start, stop, geometry.task_tokens))  # Longest first.
        ]
        return np.array(spans, np.int32).reshape(-1, 2)

    return of(step.behind[0]), of(step.across)


@kernel
def count(op: Instruction, geometry: Geometry, step: Step, spans: Spans) -> int:
    if op.kind == tape.ATTEND:
        return len(spans[1] if op.variant == tape.ACROSS else spans[0]) * geometry.kv_heads
    if op.kind == tape.LINEAR or op.kind == tape.GATED_LINEAR:
        routed = op.extent == tape.ROUTED
        bands = experts.most_bands(geometry, len(step.tokens)) if routed else _ceil(_rows(op, step), BAND_ROWS)
        return bands * _ceil(_pairs(op), LINEAR_TASK_PAIRS)
    return 1 if op.kind == tape.ROUTE else _ceil(_rows(op, step), ROWWISE_TASK_ROWS)


@kernel
def run(op: Instruction, geometry: Geometry, step: Step, spans: Spans, task: int, scratch: Pointer) -> None:
    if op.kind == tape.ATTEND:
        sight, own = (step.across, spans[1]) if op.variant == tape.ACROSS else (step.behind[op.group], spans[0])
        kv_head, span = divmod(task, len(own))
        attention.attend(op, geometry, sight, own[span, 0], own[span, 1], kv_head, scratch)
    elif op.kind == tape.LINEAR or op.kind == tape.GATED_LINEAR:
        _run_linear(op, geometry, step, task, scratch)
    elif op.kind == tape.ROUTE:
        experts.route(op, geometry, len(step.tokens))
    else:
        for row in range(task * ROWWISE_TASK_ROWS, min((task + 1) * ROWWISE_TASK_ROWS, _rows(op, step))):
            _run_row(op, geometry, step, row)


@kernel
def _run_linear(op: Instruction, geometry: Geometry, step: Step, task: int, scratch: Pointer) -> None:
    index, strip = divmod(task, _ceil(_pairs(op), LINEAR_TASK_PAIRS))
    if op.extent == tape.ROUTED:
        band = experts.band(op, geometry, index)
    else:
        band = index * BAND_ROWS, min(BAND_ROWS, _rows(op, step) - index * BAND_ROWS), 0
    for pair in range(strip * LINEAR_TASK_PAIRS, min((strip + 1) * LINEAR_TASK_PAIRS, _pairs(op))):
        if op.kind == tape.LINEAR:
            linear.linear(op, geometry, band, pair)
        else:
            linear.gated_linear(op, geometry, band, pair, scratch)


@kernel
def _run_row(op: Instruction, geometry: Geometry, step: Step, row: int) -> None:
    if op.kind == tape.NORM:
        kernels.norm(op, geometry, row)
    elif op.kind == tape.STORE:
        attention.store_row(op, geometry, step, row)
    elif op.kind == tape.LAYER_NORM:
        kernels.layer_norm(op, geometry, row)
    elif op.kind == tape.SPREAD:
        experts.spread_row(op, geometry, len(step.tokens), row)
    elif op.kind == tape.COMBINE:
        experts.combine(op, geometry, len(step.tokens), row)
    elif op.kind == tape.EMBED:
        kernels.embed(op, geometry, step, row)
    elif op.kind == tape.ADD_POSITIONS:
        kernels.add_positions(op, step, row)
    else:
        kernels.pick(op, step, row)


@kernel
def _rows(op: Instruction, step: Step) -> int:
    """A row-wise instruction on routed rows takes a token at a time."""
    return len(step.picked) if op.extent == tape.PICKED else len(step.tokens)


@kernel
def _pairs(op: Instruction) -> int:
    return _ceil(op.y_width, LANES if op.kind == tape.GATED_LINEAR else PAIR)


@kernel
def _ceil(count: int, size: int) -> int:
    return (count + size - 1) // size
