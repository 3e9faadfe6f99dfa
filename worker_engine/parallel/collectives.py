"""What ranks compute together, on torch.distributed: NCCL between GPUs, and gloo on loopback between CPU processes."""

from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from worker_engine.parallel.shard import Shard

TIMEOUT = timedelta(minutes=5)


class Collectives:
    """The group is its own, and not torch's global one, so that a process can hold several workers."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._group: Any = None

    def connect(self, meeting_file: str, device: torch.device) -> None:
        """Returns once every rank has called it."""
        store = distributed.FileStore(meeting_file, self._shard.ranks)
        if device.type == "cuda":
            self._group = distributed.ProcessGroupNCCL(store, *self._shard, distributed.ProcessGroupNCCL.Options())
            self.sum(torch.zeros(1, device=device))  # NCCL connects at its first use, and the file is about to go.
            return
        options = distributed.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices, options._timeout = [distributed.ProcessGroupGloo.create_device("127.0.0.1")], TIMEOUT
        self._group = distributed.ProcessGroupGloo(store, *self._shard, options)

    def gather(self, x: Tensor) -> Tensor:
        """`[ranks, ...]`."""
        parts = x.new_empty(self._shard.ranks, *x.shape)
        if x.numel():
            self._group.allgather([list(parts)], [x.contiguous()]).wait()
        return parts

    def sum(self, x: Tensor) -> None:
        """On CPU, in the order of the ranks: gloo's order depends on where in the batch a number is."""
        if x.is_cuda:
            self._group.allreduce([x]).wait()
            return
        first, *others = self.gather(x)
        x.copy_(first)
        for other in others:
            x += other
