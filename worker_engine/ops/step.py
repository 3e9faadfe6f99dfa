"""One forward pass as int32 arrays: numpy on the host, tensors once on a device. A row is a token."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from worker_engine.batch import Stretch


class Sight(NamedTuple):
    """Which keys the rows attend to. Consecutive rows form a run, which reads one table of blocks."""

    row_starts: Any  # [runs + 1]
    lengths: Any  # [runs]: the position after the last key that the run's last row sees
    tables: Any  # [runs, blocks]
    slots: Any  # [rows]: block * block_size + offset, where the row's own KV goes; negative for padding

    @staticmethod
    def of(runs: Sequence[tuple[int, int, Sequence[int]]], block_size: int = 0) -> "Sight":
        """A run is its count of rows, its length and its blocks. Without a block size, the rows store nothing."""
        tables = np.zeros((len(runs), max((len(blocks) for _, _, blocks in runs), default=0)), np.int32)
        slots: list[int] = []
        for table, (rows, length, blocks) in zip(tables, runs, strict=True):
            table[: len(blocks)] = blocks
            if block_size:
                slots += (blocks[p // block_size] * block_size + p % block_size for p in range(length - rows, length))
        row_starts = list(accumulate((rows for rows, _, _ in runs), initial=0))
        return Sight(_integers(row_starts), _integers([length for _, length, _ in runs]), tables, _integers(slots))


def _integers(values: Sequence[int]) -> np.ndarray:
    return np.array(values, np.int32)


BLIND = Sight.of([])


class Step(NamedTuple):
    tokens: Any  # [rows]: -1, -2, ... stand for the rows of `features`
    positions: Any  # [rows]
    picked: Any  # the rows that need logits
    behind: tuple[Sight, Sight]  # for the causal attention of each group of layers
    across: Sight = BLIND  # for attention in which each row sees all its run's keys
    features: Any = np.zeros((0, 0), np.float32)  # [any, width]: inputs that are not tokens, as floats

    @staticmethod
    def of(stretches: Iterable[Stretch], block_size: int) -> "Step":
        tokens: list[int] = []
        positions: list[int] = []
        picked: list[int] = []
        groups: tuple[list[Any], list[Any]] = [], []
        for own, start, tables, picks in stretches:
            tokens += own
            positions += range(start, start + len(own))
            picked += range(len(tokens) - picks, len(tokens))
            for runs, blocks in zip(groups, tables, strict=False):
                runs.append((len(own), start + len(own), blocks))
        behind = Sight.of(groups[0], block_size), Sight.of(groups[1], block_size) if groups[1] else BLIND
        return Step(_integers(tokens), _integers(positions), _integers(picked), behind)

    @staticmethod
    def whole(features: Any, block_size: int) -> "Step":
        """For an encoder: every row sees every other, and the KV goes at the head of the pool."""
        count = len(features)
        rows = np.arange(count, dtype=np.int32)
        sight = Sight.of([(count, count, range(-(-count // block_size)))])._replace(slots=rows)
        return Step(-1 - rows, rows, rows, (sight, BLIND), sight, features)
