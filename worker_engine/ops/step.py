"""One forward pass as int32 arrays: numpy on the host, tensors once on a device. A row is a token."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from worker_engine.batch import Stretch


class Sight(NamedTuple):
    """Which keys the rows attend to. Consecutive rows form a group, which reads one table of blocks."""

    row_starts: Any  # [groups + 1]
    lengths: Any  # [groups]: how many keys the group's last row sees
    tables: Any  # [groups, blocks]

    @staticmethod
    def of(groups: Sequence[tuple[int, int, Sequence[int]]]) -> "Sight":
        """A group is its count of rows, its length and its blocks."""
        tables = np.zeros((len(groups), max((len(blocks) for _, _, blocks in groups), default=0)), np.int32)
        for table, (_, _, blocks) in zip(tables, groups, strict=True):
            table[: len(blocks)] = blocks
        row_starts = list(accumulate((rows for rows, _, _ in groups), initial=0))
        return Sight(np.array(row_starts, np.int32), np.array([group[1] for group in groups], np.int32), tables)


class Step(NamedTuple):
    tokens: Any  # [rows]: -1, -2, ... stand for the rows of `features`
    positions: Any  # [rows]
    slots: Any  # [rows]: block * block_size + offset, where the row's KV goes; negative for padding
    picked: Any  # the rows that need logits
    behind: Sight  # for causal attention
    across: Sight = Sight.of([])  # for attention in which each row sees all its group's keys
    features: Any = np.zeros((0, 0), np.float32)  # [any, width]: inputs that are not tokens, as floats

    @staticmethod
    def of(stretches: Iterable[Stretch], block_size: int) -> "Step":
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        picked: list[int] = []
        groups = []
        for own, start, blocks, picks in stretches:
            span = range(start, start + len(own))
            tokens += own
            positions += span
            slots += (blocks[p // block_size] * block_size + p % block_size for p in span)
            picked += range(len(tokens) - picks, len(tokens))
            groups.append((len(own), span.stop, blocks))
        rows = [np.array(each, np.int32) for each in (tokens, positions, slots, picked)]
        return Step(rows[0], rows[1], rows[2], rows[3], Sight.of(groups))

    @staticmethod
    def whole(features: Any, block_size: int) -> "Step":
        """For an encoder: every row sees every other, and the KV goes at the head of the pool."""
        count = len(features)
        rows, sight = np.arange(count, dtype=np.int32), Sight.of([(count, count, range(-(-count // block_size)))])
        return Step(-1 - rows, rows, rows, rows, Sight.of([]), sight, features)
