"""A pool's memory: bytes on the host or on a GPU, allocated so that peers on the same host can map them."""

import ctypes
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from kvtransfer.segment import Segment


class Range(NamedTuple):
    """Blocks to copy: where they are in the lender's memory, and where they go in the borrower's."""

    source: int
    target: int
    size: int


class Columns(NamedTuple):
    """The bytes of a block that take part: it is `rows` rows of `pitch` bytes, and in each `width` from `offset`."""

    rows: int
    pitch: int
    offset: int
    width: int

    def of(self, memory: torch.Tensor) -> torch.Tensor:
        """`[blocks, rows, width]`."""
        blocks = memory[: len(memory) - len(memory) % (self.rows * self.pitch)].view(-1, self.rows, self.pitch)
        return blocks[:, :, self.offset : self.offset + self.width]


class TransferError(Exception):
    """The bytes did not arrive, or cannot be trusted."""


@dataclass(frozen=True)
class Memory:
    bytes: torch.Tensor  # uint8
    segment: Segment | None
    """What holds the bytes, if they are on the host."""


def allocate(size_bytes: int, device: torch.device) -> Memory:
    if device.type != "cpu":
        return Memory(torch.zeros(size_bytes, dtype=torch.uint8, device=device), None)
    segment = Segment.create(f"pool-{secrets.token_hex(16)}", size_bytes)
    return Memory(torch.from_numpy(segment.bytes[:size_bytes]), segment)


def merge(ranges: Sequence[Range]) -> list[Range]:
    """Joins ranges that follow each other on both sides."""
    merged: list[Range] = []
    for source, target, size in ranges:
        if merged and (source - merged[-1].source == target - merged[-1].target == merged[-1].size):
            merged[-1] = merged[-1]._replace(size=merged[-1].size + size)
        else:
            merged.append(Range(source, target, size))
    return merged


def copy(source: torch.Tensor, target: torch.Tensor, ranges: Sequence[Range]) -> None:
    """Within this process. Returns once the bytes are there; holds neither the GIL nor the GPU's main stream."""
    pairs = [(source[start : start + size], target[to : to + size]) for start, to, size in ranges]
    if gpus := [tensor.device for tensor in (source, target) if tensor.is_cuda]:
        with torch.cuda.Stream(gpus[0]) as stream:
            for part, place in pairs:
                place.copy_(part, non_blocking=True)
            stream.synchronize()
    elif source.is_contiguous() and target.is_contiguous():
        for part, place in pairs:
            ctypes.memmove(place.data_ptr(), part.data_ptr(), min(part.nbytes, place.nbytes))
    else:
        for part, place in pairs:
            place.copy_(part)
