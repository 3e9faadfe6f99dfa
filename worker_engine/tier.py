"""The bytes behind a pool of blocks: for each rank, its KV heads of every block."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch

from kvtransfer.memory import Columns, Memory, Range, allocate, copy
from worker_engine.parallel.shard import Shard

WARM_BYTES = 128 << 20


class Layout(NamedTuple):
    """A block is so many rows, each with so many bytes for every KV head in turn."""

    rows: int
    kv_heads: int
    head_bytes: int

    def columns(self, shard: Shard, heads: range | None = None) -> Columns:
        """Where some of a rank's heads are, or all."""
        own, size = shard.kv_heads(self.kv_heads), self.head_bytes
        return Columns(self.rows, len(own) * size, ((heads or own).start - own.start) * size, len(heads or own) * size)

    def block_bytes(self, ranks: int) -> list[int]:
        return [self.rows * self.columns(Shard(rank, ranks)).pitch for rank in range(ranks)]


class Tier:
    def __init__(self, layout: Layout, blocks: int, devices: Sequence[torch.device]) -> None:
        sizes = layout.block_bytes(len(devices))
        self.layout = layout
        self.block_bytes = sum(sizes)
        self.memories: list[Memory] = [
            allocate(max(1, blocks * size), device) for size, device in zip(sizes, devices, strict=True)
        ]
        self._warm_bytes = [0] * len(devices)
        self._views: dict[tuple[Shard, range | None], torch.Tensor] = {}

    @property
    def ranks(self) -> int:
        return len(self.memories)

    def blocks(self, shard: Shard, heads: range | None = None) -> torch.Tensor:
        """`[blocks, rows, bytes]`."""
        if (shard, heads) not in self._views:
            self._views[shard, heads] = self.layout.columns(shard, heads).of(self.memories[shard.rank].bytes)
        return self._views[shard, heads]

    def warm(self, used_blocks: int) -> Iterator[None]:
        """Readies the memory of the next blocks to be used for the first time, and yields after each page.

        Faults would make a hand-off's copy many times slower.
        """
        for rank, (memory, size) in enumerate(zip(self.memories, self.layout.block_bytes(self.ranks), strict=True)):
            used, stop = used_blocks * size, min(used_blocks * size + WARM_BYTES, len(memory.bytes))
            while memory.segment and (start := max(used, self._warm_bytes[rank])) < stop:
                self._warm_bytes[rank] = memory.segment.supply_page(start)
                yield

    def copy_to(self, other: "Tier", sources: list[int], targets: list[int]) -> None:
        for shard in (Shard(rank, self.ranks) for rank in range(self.ranks)):
            copy(self.blocks(shard), other.blocks(shard), ranges(sources, targets))


def ranges(sources: Sequence[int], targets: Sequence[int]) -> list[Range]:
    """To move each source block to its target. Blocks that follow each other on both sides share a range."""
    found: list[Range] = []
    for _, run in groupby(enumerate(zip(sources, targets, strict=False)), _offsets):
        (_, (source, target)), *rest = run
        found.append(Range(source, target, 1 + len(rest)))
    return found


def _offsets(move: tuple[int, tuple[int, int]]) -> tuple[int, int]:
    index, (source, target) = move
    return source - index, target - index
