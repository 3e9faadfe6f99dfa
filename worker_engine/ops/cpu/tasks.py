"""How each instruction splits into tasks, and which kernel a task runs."""

from collections.abc import Sequence

from worker_engine.ops.cpu import attention, experts, kernels, linear, tape
from worker_engine.ops.cpu.bundles import NO_BUNDLES, Bundles, bundle
from worker_engine.ops.cpu.linear import BAND_ROWS
from worker_engine.ops.cpu.panels import PAIR
from worker_engine.ops.cpu.tape import Geometry, Instruction
from worker_engine.ops.cpu.vectors import LANES, Pointer, kernel
from worker_engine.ops.step import Step

LEAST_TASK_ROWS = 8
STRIP_WEIGHTS = 1 << 20

Spans = tuple[Bundles, Bundles, Bundles]
"""For attention that sees all that is behind, that sees a window of it, and that is not causal."""


def spans_of(step: Step, geometry: Geometry, windows: Sequence[int]) -> Spans:
    return (
        NO_BUNDLES if windows[0] else bundle(step.behind[0], geometry, geometry.cores),
        bundle(step.behind[0], geometry) if windows[-1] else NO_BUNDLES,
        bundle(step.across, geometry) if len(step.across.lengths) else NO_BUNDLES,
    )


@kernel
def _bundles(op: Instruction, spans: Spans) -> Bundles:
    return spans[2 if op.variant == tape.ACROSS else 1 if op.window else 0]


@kernel
def count(op: Instruction, geometry: Geometry, step: Step, spans: Spans) -> int:
    if op.kind == tape.ATTEND:
        return len(_bundles(op, spans).shared) * geometry.kv_heads
    if op.kind == tape.LINEAR or op.kind == tape.GATED_LINEAR:
        routed = op.extent == tape.ROUTED
        bands = experts.most_bands(geometry, len(step.tokens)) if routed else _ceil(_rows(op, step), BAND_ROWS)
        return bands * _strips(op, geometry)
    return 1 if op.kind == tape.ROUTE else _shares(_rows(op, step), geometry)


@kernel
def run(op: Instruction, geometry: Geometry, step: Step, spans: Spans, task: int, scratch: Pointer) -> None:
    if op.kind == tape.ATTEND:
        sight, own = step.across if op.variant == tape.ACROSS else step.behind[op.group], _bundles(op, spans)
        kv_head, index = divmod(task, len(own.shared))
        members = own.spans[own.starts[index] : own.starts[index + 1]]
        attention.attend(op, geometry, sight, members, own.shared[index], kv_head, scratch)
    elif op.kind == tape.LINEAR or op.kind == tape.GATED_LINEAR:
        _run_linear(op, geometry, step, task, scratch)
    elif op.kind == tape.ROUTE:
        experts.route(op, geometry, len(step.tokens))
    else:
        for row in _part(_rows(op, step), task, _shares(_rows(op, step), geometry)):
            _run_row(op, geometry, step, row)


@kernel
def _run_linear(op: Instruction, geometry: Geometry, step: Step, task: int, scratch: Pointer) -> None:
    index, strip = divmod(task, _strips(op, geometry))
    if op.extent == tape.ROUTED:
        band = experts.band(op, geometry, index)
    else:
        band = index * BAND_ROWS, min(BAND_ROWS, _rows(op, step) - index * BAND_ROWS), 0
    for pair in _part(_pairs(op), strip, _strips(op, geometry)):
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
def _strips(op: Instruction, geometry: Geometry) -> int:
    """As few as give each core an equal share, since only within a strip are the next weights prefetched."""
    return min(_pairs(op), _ceil(_pairs(op) * PAIR * op.x_width, STRIP_WEIGHTS * geometry.cores) * geometry.cores)


@kernel
def _shares(rows: int, geometry: Geometry) -> int:
    """One for each core at most, since neighbouring rows' keys share cache lines."""
    return min(geometry.cores, _ceil(rows, LEAST_TASK_ROWS))


@kernel
def _part(count: int, index: int, parts: int) -> range:
    return range(index * count // parts, (index + 1) * count // parts)


@kernel
def _ceil(count: int, size: int) -> int:
    return (count + size - 1) // size
