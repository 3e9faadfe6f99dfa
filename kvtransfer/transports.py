"""Chooses how to reach a lender's bytes: by mapping them where that is possible, and otherwise by TCP."""

import contextlib
import logging
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import psutil
import torch

from baton import worker_pb2 as pb
from kvtransfer import cuda_ipc, tcp
from kvtransfer.memory import Columns, Memory, Range, TransferError, copy
from kvtransfer.segment import Segment

log = logging.getLogger(__name__)


class Mapping(Protocol):
    """Another process's memory, mapped into this one."""

    transport: str

    def copy_to(self, source: Columns, target: torch.Tensor, ranges: Sequence[Range]) -> None: ...


class SegmentMapping:
    transport = "shared_memory"

    def __init__(self, name: str, pid: int) -> None:
        if (segment := Segment.find(name, pid)) is None:
            raise TransferError(f"process {pid} has gone, or belongs to another user")
        self.bytes = torch.from_numpy(segment.bytes)

    def copy_to(self, source: Columns, target: torch.Tensor, ranges: Sequence[Range]) -> None:
        copy(source.of(self.bytes), target, ranges)


def describe(memory: Memory) -> pb.Endpoint:
    """How a process of this host can map it."""
    endpoint = pb.Endpoint(pid=os.getpid())
    if memory.segment:
        endpoint.segment = memory.segment.name
    else:
        with contextlib.suppress(TransferError):  # Some allocators' memory cannot be exported; TCP remains.
            endpoint.cuda_handle, endpoint.cuda_offset = cuda_ipc.export(memory)
    return endpoint


def adopt(endpoint: pb.Endpoint, size_bytes: int, device: torch.device) -> torch.Tensor:
    """Another process's memory, to compute in."""
    if endpoint.segment:
        return SegmentMapping(endpoint.segment, endpoint.pid).bytes[:size_bytes]
    return cuda_ipc.CudaMapping(endpoint.cuda_handle, endpoint.cuda_offset, device).as_tensor(size_bytes)


class Transports:
    """One worker's end of every transfer."""

    def __init__(self, host: str, token: str, *, tcp_only: bool) -> None:
        self.port = tcp.TcpPort(host, token)
        self._token = token
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self._pid_space = "" if tcp_only else f"{boot}/{Path('/proc/self/ns/pid').readlink()}"
        self._mappings: dict[tuple[int, str, bytes, torch.device], Mapping | None] = {}
        self._lock = threading.Lock()

    def endpoint(self, memory: Memory) -> pb.Endpoint:
        """How peers can reach `memory`."""
        endpoint = describe(memory)
        endpoint.pid_space, endpoint.tcp_port = self._pid_space, self.port.port
        return endpoint

    def pull(
        self,
        host: str,
        endpoint: pb.Endpoint,
        ticket: bytes,
        source: Columns,
        target: torch.Tensor,
        ranges: Sequence[Range],
    ) -> str:
        """Copies the ranges into `target`, which is `[blocks, rows, width]`, and returns the transport's name."""
        if mapping := self._map(endpoint, target.device):
            mapping.copy_to(source, target, ranges)
            return mapping.transport
        tcp.pull((host, endpoint.tcp_port), self._token, ticket, target, ranges)
        return "tcp"

    def unmap_dead_peers(self) -> None:
        """A mapping would keep a dead worker's whole pool in memory."""
        with self._lock:
            self._mappings = {peer: mapping for peer, mapping in self._mappings.items() if psutil.pid_exists(peer[0])}

    def _map(self, endpoint: pb.Endpoint, device: torch.device) -> Mapping | None:
        if not self._pid_space or endpoint.pid_space != self._pid_space:
            return None
        peer = endpoint.pid, endpoint.segment, endpoint.cuda_handle, device
        with self._lock:
            if peer not in self._mappings:
                self._mappings[peer] = None
                try:
                    if endpoint.segment:
                        self._mappings[peer] = SegmentMapping(endpoint.segment, endpoint.pid)
                    elif endpoint.cuda_handle:
                        self._mappings[peer] = cuda_ipc.CudaMapping(endpoint.cuda_handle, endpoint.cuda_offset, device)
                except TransferError as error:
                    log.warning("cannot map a peer's pool, so its blocks will come by TCP: %s", error)
            return self._mappings[peer]
