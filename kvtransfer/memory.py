"""A pool's memory: bytes on the host or on a GPU, allocated so that peers on the same host can map them."""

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


def is_plain(blocks: torch.Tensor) -> bool:
    return blocks.is_cpu and blocks.is_contiguous()


def copy(source: torch.Tensor, target: torch.Tensor, ranges: Sequence[Range]) -> None:
    """Within this process. Returns once the bytes are there; holds neither the GIL nor the GPU's main stream."""
    if is_plain(source) and is_plain(target):
        sources, targets = source.numpy(), target.numpy()  # Which are far quicker to slice.
        for start, to, size in ranges:
            targets[to : to + size] = sources[start : start + size]
        return
    pairs = [(source[start : start + size], target[to : to + size]) for start, to, size in ranges]
    if gpus := [tensor.device for tensor in (source, target) if tensor.is_cuda]:
        with torch.cuda.Stream(gpus[0]) as stream:
            for part, place in pairs:
                place.copy_(part, non_blocking=True)
            stream.synchronize()
    else:
        for part, place in pairs:
            place.copy_(part)
