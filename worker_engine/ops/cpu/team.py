"""The threads that play a tape.

A step's tasks are numbered through all its instructions. A thread takes the next number, waits until every task of
the earlier instructions is done, and runs it. There is no barrier that counts threads, so one can join or leave
between any two tasks: that is how a worker yields cores to its neighbours in the middle of a step.
"""

import threading
import weakref
from queue import SimpleQueue
from typing import Any

import numba
import numpy as np
import torch
from numba import types
from numba.extending import intrinsic

from worker_engine.ops.cpu import attention, cores, tasks
from worker_engine.ops.cpu.linear import BAND_ROWS
from worker_engine.ops.cpu.panels import PAIR
from worker_engine.ops.cpu.tape import Geometry
from worker_engine.ops.cpu.vectors import I64, Pointer, emits, floats, kernel, pointer
from worker_engine.ops.step import Step

SPINS_BEFORE_YIELD = 2000
BENCHED_SLEEP_US = 300
TAKEN, DONE = 0, 16  # The two counters, a cache line apart.

Arguments = tuple[Any, ...]

sched_yield = types.ExternalFunction("sched_yield", types.int32())
usleep = types.ExternalFunction("usleep", types.int32(types.uint32))


class Team:
    """The calling thread, and a helper for each further core."""

    def __init__(self, geometry: Geometry, max_seq_len: int, seat: cores.Seat) -> None:
        scratch_floats = max(attention.scratch_floats(geometry, max_seq_len), BAND_ROWS * PAIR)
        # Torch aligns memory to a cache line, and numpy does not.
        self._lead, *helpers = (
            (geometry, seat.board, seat.index, rank, torch.empty(scratch_floats).numpy())
            for rank in range(geometry.cores)
        )
        self._inboxes: list[SimpleQueue[Arguments]] = [SimpleQueue() for _ in helpers]
        for inbox, helper in zip(self._inboxes, helpers, strict=True):
            threading.Thread(target=_help, args=(inbox, helper), name="kernels", daemon=True).start()
            weakref.finalize(self, inbox.put, ()).atexit = False

    def play(self, instructions: np.ndarray, step: Step, spans: tasks.Spans) -> None:
        # Fresh counters: a helper that wakes after its step has ended finds nothing left to take.
        work = step, spans, np.zeros(DONE + 1, np.int64), instructions
        for inbox in self._inboxes:
            inbox.put(work)
        _play(*work, *self._lead)


def _help(inbox: SimpleQueue[Arguments], helper: Arguments) -> None:
    while work := inbox.get():
        _play(*work, *helper)


@numba.njit(nogil=True, cache=True, _nrt=False, error_model="numpy")
def _play(
    step: Step,
    spans: tasks.Spans,
    counters: np.ndarray,
    instructions: np.ndarray,
    geometry: Geometry,
    board: np.ndarray,
    seat: int,
    rank: int,
    scratch: np.ndarray,
) -> None:
    taken, done = pointer(counters.ctypes.data, counters[0]) + TAKEN, pointer(counters.ctypes.data, counters[0]) + DONE
    total = 0
    for index in range(len(instructions)):
        total += tasks.count(instructions[index], geometry, step, spans)

    index, start, end = -1, 0, 0  # The instruction that this thread has reached, and its tasks.
    while _read(taken) < total:
        if rank == 0:
            cores.claim(board, seat)
        elif rank >= cores.share(board, seat, geometry.cores):
            usleep(BENCHED_SLEEP_US)
            continue
        task = _increment(taken)
        if task >= total:
            break
        while task >= end:
            index += 1
            start, end = end, end + tasks.count(instructions[index], geometry, step, spans)
        _wait(done, start)
        tasks.run(instructions[index], geometry, step, spans, task - start, floats(scratch.ctypes.data))
        _increment(done)
    if rank == 0:
        _wait(done, total)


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
