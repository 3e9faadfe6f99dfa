"""The threads that play a tape.

A step's tasks are numbered through all its instructions. A thread takes the next number, waits until every task of
the earlier instructions is done, and runs it. There is no barrier that counts threads, so one can join or leave
between any two tasks: that is how a worker yields cores to its neighbours in the middle of a step.
"""

import threading
import weakref
from itertools import pairwise
from queue import SimpleQueue
from typing import Any

import numba
import numpy as np
import torch
from numba import types
from numba.extending import intrinsic

from worker_engine.ops.cpu import attention, cores, kernels
from worker_engine.ops.cpu.panels import PAIR
from worker_engine.ops.cpu.tape import (
    ACROSS,
    ADD_POSITIONS,
    ATTEND,
    EMBED,
    GATED_LINEAR,
    LAYER_NORM,
    LINEAR,
    NORM,
    PICK,
    Geometry,
    Instruction,
)
from worker_engine.ops.cpu.vectors import I64, LANES, Pointer, emits, floats, kernel, pointer
from worker_engine.ops.step import Sight, Step

ROWWISE_TASK_ROWS = 8
LINEAR_TASK_ROWS = 48
LINEAR_TASK_PAIRS = 3
SPINS_BEFORE_YIELD = 2000
BENCHED_SLEEP_US = 300
TAKEN, DONE = 0, 16  # The two counters, a cache line apart.

Arguments = tuple[Any, ...]
Spans = tuple[np.ndarray, np.ndarray]
"""For each sight, the group and first row of each task of attention."""

sched_yield = types.ExternalFunction("sched_yield", types.int32())
usleep = types.ExternalFunction("usleep", types.int32(types.uint32))


class Team:
    """The calling thread, and a helper for each further core."""

    def __init__(self, geometry: Geometry, max_seq_len: int, seat: cores.Seat) -> None:
        size, self._task_tokens = cores.usable_cores(), geometry.task_tokens
        scratch_floats = max(attention.scratch_floats(geometry, max_seq_len), LINEAR_TASK_ROWS * PAIR)
        # Torch aligns memory to a cache line, and numpy does not.
        self._lead, *helpers = (
            (geometry, seat.board, seat.index, size, rank, torch.empty(scratch_floats).numpy()) for rank in range(size)
        )
        self._inboxes: list[SimpleQueue[Arguments]] = [SimpleQueue() for _ in helpers]
        for inbox, helper in zip(self._inboxes, helpers, strict=True):
            threading.Thread(target=_help, args=(inbox, helper), name="kernels", daemon=True).start()
            weakref.finalize(self, inbox.put, ()).atexit = False

    def play(self, tape: np.ndarray, step: Step) -> None:
        # Fresh counters: a helper that wakes after its step has ended finds nothing left to take.
        work = step, (self._spans(step.behind), self._spans(step.across)), np.zeros(DONE + 1, np.int64), tape
        for inbox in self._inboxes:
            inbox.put(work)
        _play(*work, *self._lead)

    def _spans(self, sight: Sight) -> np.ndarray:
        spans = [
            (group, row)
            for group, (start, stop) in enumerate(pairwise(sight.row_starts.tolist()))
            for row in reversed(range(start, stop, self._task_tokens))  # Longest first.
        ]
        return np.array(spans, np.int32).reshape(-1, 2)


def _help(inbox: SimpleQueue[Arguments], helper: Arguments) -> None:
    while work := inbox.get():
        _play(*work, *helper)


@numba.njit(nogil=True, cache=True, _nrt=False, error_model="numpy")
def _play(
    step: Step,
    spans: Spans,
    counters: np.ndarray,
    tape: np.ndarray,
    geometry: Geometry,
    board: np.ndarray,
    seat: int,
    team_size: int,
    rank: int,
    scratch: np.ndarray,
) -> None:
    taken, done = pointer(counters.ctypes.data, counters[0]) + TAKEN, pointer(counters.ctypes.data, counters[0]) + DONE
    tasks = 0
    for index in range(len(tape)):
        tasks += _count_tasks(tape[index], geometry, step, spans)

    index, start, end = -1, 0, 0  # The instruction that this thread has reached, and its tasks.
    while _read(taken) < tasks:
        if rank == 0:
            cores.claim(board, seat)
        elif rank >= cores.share(board, seat, team_size):
            usleep(BENCHED_SLEEP_US)
            continue
        task = _increment(taken)
        if task >= tasks:
            break
        while task >= end:
            index += 1
            start, end = end, end + _count_tasks(tape[index], geometry, step, spans)
        _wait(done, start)
        _run_task(tape[index], geometry, step, spans, task - start, floats(scratch.ctypes.data))
        _increment(done)
    if rank == 0:
        _wait(done, tasks)


@kernel
def _count_tasks(op: Instruction, geometry: Geometry, step: Step, spans: Spans) -> int:
    if op.kind == ATTEND:
        return len(spans[1] if op.variant == ACROSS else spans[0]) * geometry.kv_heads
    if op.kind == LINEAR or op.kind == GATED_LINEAR:
        return _ceil(_rows(op, step), LINEAR_TASK_ROWS) * _ceil(_pairs(op), LINEAR_TASK_PAIRS)
    return _ceil(_rows(op, step), ROWWISE_TASK_ROWS)


@kernel
def _run_task(op: Instruction, geometry: Geometry, step: Step, spans: Spans, task: int, scratch: Pointer) -> None:
    if op.kind == ATTEND:
        sight, own = (step.across, spans[1]) if op.variant == ACROSS else (step.behind, spans[0])
        kv_head, span = divmod(task, len(own))
        attention.attend(op, geometry, sight, own[span, 0], own[span, 1], kv_head, scratch)
    elif op.kind == LINEAR or op.kind == GATED_LINEAR:
        band, strip = divmod(task, _ceil(_pairs(op), LINEAR_TASK_PAIRS))
        row, first = band * LINEAR_TASK_ROWS, strip * LINEAR_TASK_PAIRS
        rows = min(LINEAR_TASK_ROWS, _rows(op, step) - row)
        for pair in range(first, min(first + LINEAR_TASK_PAIRS, _pairs(op))):
            if op.kind == LINEAR:
                kernels.linear(op, geometry, row, rows, pair)
            else:
                kernels.gated_linear(op, geometry, row, rows, pair, scratch)
    else:
        for row in range(task * ROWWISE_TASK_ROWS, min((task + 1) * ROWWISE_TASK_ROWS, _rows(op, step))):
            if op.kind == EMBED:
                kernels.embed(op, geometry, step, row)
            elif op.kind == PICK:
                kernels.pick(op, step, row)
            elif op.kind == NORM:
                kernels.norm(op, geometry, row)
            elif op.kind == LAYER_NORM:
                kernels.layer_norm(op, geometry, row)
            elif op.kind == ADD_POSITIONS:
                kernels.add_positions(op, step, row)
            else:
                attention.store_row(op, geometry, step, row)


@kernel
def _rows(op: Instruction, step: Step) -> int:
    return len(step.picked) if op.on_picked else len(step.tokens)


@kernel
def _pairs(op: Instruction) -> int:
    return _ceil(op.y_width, LANES if op.kind == GATED_LINEAR else PAIR)


@kernel
def _ceil(count: int, size: int) -> int:
    return (count + size - 1) // size


@kernel
def _wait(counter: Pointer, count: int) -> None:
    spins = 0
    while _read(counter) < count:
        spins += 1
        if spins > SPINS_BEFORE_YIELD:  # The task that we wait for may need this very core.
            sched_yield()


@intrinsic
def _read(_: Any, counter: Any) -> Any:
    return emits(types.int64(counter), lambda b, address: b.load_atomic(address, "acquire", 8, typ=I64))


@intrinsic
def _increment(_: Any, counter: Any) -> Any:
    return emits(types.int64(counter), lambda b, address: b.atomic_rmw("add", address, I64(1), "acq_rel"))
