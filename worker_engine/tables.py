"""A job's blocks in one group of layers: a table for each of its beams, which share what they can and copy on write.

The job has one pin on each block, however many tables list it. Tables that agree at an index agree before it too.
"""

from array import array
from collections.abc import Iterable


class Tables:
    def __init__(self, blocks: Iterable[int] = (), first: int = 0) -> None:
        self.first = first
        """The index of its first block. Those before have left the window, and are listed as 0."""
        self.rows = [array("i", bytes(4 * first)) + array("i", blocks)]
        self.clones: list[tuple[int, int]] = []
        """Blocks to copy before the next write, each with its target."""

    def count_blocks(self) -> int:
        return len(self.rows[0]) - self.first + len(_only_in(self.rows[1:], self.rows[:1]))

    def slide(self, first: int) -> list[int]:
        """Returns the blocks that it no longer lists."""
        passed: list[int] = []
        for index in range(self.first, first):
            passed += {row[index] for row in self.rows}
            for row in self.rows:
                row[index] = 0
        self.first = max(self.first, first)
        return passed

    def fork(self, parents: list[int]) -> list[int]:
        """Returns the blocks that only childless tables had."""
        old, self.rows = self.rows, [self.rows[parent][:] for parent in parents]
        return _only_in([row for index, row in enumerate(old) if index not in parents], self.rows)

    def vacancies(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Where a table needs a new block before the indices from `start` to `stop` can be written."""
        if len(self.rows) == 1:
            return [(0, index) for index in range(len(self.rows[0]), stop)]
        vacant, taken = [], set[int]()
        for table, row in enumerate(self.rows):
            vacant += [(table, index) for index in range(start, stop) if index >= len(row) or row[index] in taken]
            taken.update(row[start:])
        return vacant

    def fill(self, vacancies: list[tuple[int, int]], blocks: list[int], written: int) -> None:
        """Blocks before the index `written` hold something, which a new one in their place must inherit."""
        for (table, index), block in zip(vacancies, blocks, strict=True):
            if index < written:
                self.clones.append((self.rows[table][index], block))
            self.rows[table][index : index + 1] = array("i", [block])


def _only_in(rows: "list[array[int]]", rest: "list[array[int]]") -> list[int]:
    """Goes back from each row's end, only as far as where it joins another."""
    found, rest = [], list(rest)
    for row in rows:
        for index in reversed(range(len(row))):
            if any(row[index] == other[index] for other in rest):
                break
            found.append(row[index])
        rest.append(row)
    return found
