"""How the CPU workers of one host share its cores.

Each holds a seat on a board in shared memory, and writes there until when it will be busy. A worker's threads use
every core while the other seats are idle, and an equal share while they are not. A claim lapses by itself, so a
killed or frozen worker holds no cores.
"""

import fcntl
import math
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from baton.errors import ConfigError
from kvtransfer.segment import Segment
from worker_engine.ops.cpu.vectors import I32, I64, call, emits, kernel

SEATS = 64
CLAIM_NS = 20_000_000
CLOCK_MONOTONIC = 1


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores, limit = len(os.sched_getaffinity(0)), Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", "")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


class Seat:
    def __init__(self) -> None:
        same_cores = zlib.crc32(repr(sorted(os.sched_getaffinity(0))).encode())
        self._segment = Segment.join(f"cores-{same_cores:x}", SEATS * 8)
        self.board = self._segment.bytes.view(np.int64)[:SEATS]
        self.index = self._take()

    def _take(self) -> int:
        for index in range(SEATS):
            try:
                fcntl.lockf(self._segment.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, index)
            except BlockingIOError:
                continue
            return index
        raise ConfigError(f"at most {SEATS} CPU workers can share a host's cores")

    def rest(self) -> None:
        self.board[self.index] = 0


@kernel
def claim(board: np.ndarray, seat: int) -> None:
    now_ns = _now_ns()
    if board[seat] < now_ns + CLAIM_NS * 3 // 4:  # Writing rarely leaves the board in every reader's cache.
        board[seat] = now_ns + CLAIM_NS


@kernel
def share(board: np.ndarray, seat: int, cores: int) -> int:
    """How many threads the worker in `seat` may run now."""
    now_ns, busy = _now_ns(), 1
    for other in range(SEATS):
        busy += other != seat and board[other] > now_ns
    return max(1, cores // busy)


@intrinsic
def _now_ns(_: Any) -> Any:
    def emit(b: ir.IRBuilder) -> ir.Value:
        time = cgutils.alloca_once(b, I64, size=2)
        call(b, "clock_gettime", I32, I32(CLOCK_MONOTONIC), time)
        return b.add(b.mul(b.load(time), I64(10**9)), b.load(b.gep(time, [I64(1)])))

    return emits(types.int64(), emit)
