"""KV between two processes on the device: by CUDA IPC, or in a rehearsal by shared memory."""

import multiprocessing
import random
from multiprocessing.connection import Connection

from baton import worker_pb2 as pb
from benchmarks.gpu.subject import DEVICE, SHRINK, finish
from benchmarks.gpu.yardsticks import least_s
from kvtransfer.memory import Columns, allocate
from kvtransfer.transports import Transports
from worker_engine.tier import ranges

BLOCK_BYTES, BLOCKS = 36 * 2 * 16 * 8 * 128 * 2, 512 // SHRINK
WHOLE = Columns(1, BLOCK_BYTES, 0, BLOCK_BYTES)


def _lend(borrower: Connection) -> None:
    memory = allocate(BLOCKS * BLOCK_BYTES, DEVICE)
    memory.bytes.fill_(1)
    finish()
    borrower.send_bytes(Transports("127.0.0.1", "", tcp_only=False).endpoint(memory).SerializeToString())
    borrower.recv_bytes()


def gigabytes_per_s() -> float:
    """Of one prompt of 8,192 tokens, none of whose blocks are neighbours."""
    processes = multiprocessing.get_context("spawn")
    here, there = processes.Pipe()
    (lender := processes.Process(target=_lend, args=(there,), daemon=True)).start()
    there.close()
    endpoint, borrower = pb.Endpoint.FromString(here.recv_bytes()), Transports("127.0.0.1", "", tcp_only=False)
    target = WHOLE.of(allocate(BLOCKS * BLOCK_BYTES, DEVICE).bytes)
    scattered = ranges(range(BLOCKS), random.Random(0).sample(range(BLOCKS), BLOCKS))
    seconds = least_s(lambda: borrower.pull("127.0.0.1", endpoint, b"", WHOLE, target, scattered))
    assert bool((target == 1).all())
    here.send_bytes(b"")
    lender.join()
    return target.nbytes / seconds / 1e9
