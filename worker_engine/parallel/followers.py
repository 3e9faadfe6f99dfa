"""A worker's other ranks, as its first sees them: child processes that run each step that it runs.

The first rank has the scheduler and the ports, and owns every rank's pool, so the others only compute. They live and
die together: a follower ends when its pipe closes, and the loss of one ends the worker.
"""

import contextlib
import logging
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from multiprocessing import Pipe

import numpy as np
import orjson

from baton import worker_pb2 as pb
from baton.checkpoint import Checkpoint
from baton.config.schema import Config, ServerConfig
from baton.errors import BatonError
from kvtransfer.transports import describe
from worker_engine.ops.step import Sight, Step
from worker_engine.parallel.sharded import ShardedModel
from worker_engine.rank import Rank
from worker_engine.tier import Tier

log = logging.getLogger(__name__)


class Followers:
    """They start to load at once, beside the first rank."""

    def __init__(self, config: Config, servers: ServerConfig, checkpoint: Checkpoint) -> None:
        self._closed = False
        self._pipes, self._processes = [], []
        settings = {
            "config": config.model_dump(mode="json"),
            "servers": servers.model_dump(mode="json", include=set(ServerConfig.model_fields)),
        }
        for index in range(1, servers.tensor_parallel_size):
            ours, theirs = Pipe()
            with theirs:
                command = [sys.executable, "-P", "-m", f"{__package__}.follower", str(theirs.fileno())]
                self._processes.append(subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True))
            ours.send_bytes(orjson.dumps(settings | {"folder": str(checkpoint.folder), "index": index}))
            self._pipes.append(ours)

    def join(self, first: Rank) -> None:
        if not isinstance(model := first.model, ShardedModel):
            return
        for index, pipe in enumerate(self._pipes, 1):
            try:
                if problem := pipe.recv_bytes().decode():
                    raise BatonError(f"rank {index} could not start: {problem}")
            except (EOFError, OSError):
                raise BatonError(f"rank {index} died while loading the model; is its host out of memory?") from None
            threading.Thread(target=self._watch, args=(index,), name="rank", daemon=True).start()
        with tempfile.TemporaryDirectory(prefix="baton-ranks-") as folder:
            for pipe in self._pipes:
                pipe.send_bytes(f"{folder}/meeting".encode())
            model.collectives.connect(f"{folder}/meeting", first.ops.device)
            for pipe in self._pipes:
                pipe.recv_bytes()
        model.announce = lambda step: self._tell(pb.RankOrder(step=to_wire(step)))

    def use_pools(self, tier: Tier) -> None:
        for pipe, memory in zip(self._pipes, tier.memories[1:], strict=True):
            pipe.send_bytes(pb.RankOrder(pool=describe(memory), pool_bytes=len(memory.bytes)).SerializeToString())

    def clone_blocks(self, clones: Sequence[tuple[int, int]]) -> None:
        if clones:
            self._tell(pb.RankOrder(clones=[block for clone in clones for block in clone]))

    def close(self) -> None:
        self._closed = True
        for process in self._processes:
            process.kill()
            process.wait()

    def _tell(self, order: pb.RankOrder) -> None:
        data = order.SerializeToString()
        for pipe in self._pipes:
            with contextlib.suppress(OSError):  # Its watcher will see to it.
                pipe.send_bytes(data)

    def _watch(self, index: int) -> None:
        status = self._processes[index - 1].wait()
        if not self._closed:
            log.error("rank %d ended with status %d, so the worker exits", index, status)
            self.close()
            os._exit(1)


def to_wire(step: Step) -> list[pb.Numbers]:
    arrays = step.tokens, step.positions, step.picked, *step.behind[0], *step.behind[1]
    return [pb.Numbers(shape=each.shape, int32s=each.tobytes()) for each in arrays]


def from_wire(wire: Sequence[pb.Numbers]) -> Step:
    tokens, positions, picked, *rest = (
        np.frombuffer(each.int32s, np.int32).reshape(tuple(each.shape)).copy() for each in wire
    )
    return Step(tokens, positions, picked, (Sight(*rest[:4]), Sight(*rest[4:])))
