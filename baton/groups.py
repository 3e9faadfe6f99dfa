"""Groups of layers. Each has blocks of its own, and one that sees only a window needs only the last few of them.

A model is described by its `windows`: for each group, how many tokens it sees, or 0 for all.
"""

from collections.abc import Callable, Sequence, Sized
from itertools import takewhile
from typing import TypeVar

from baton import worker_pb2 as pb
from baton.block_keys import BlockKey

KEY_BYTES = 32
FULL_ATTENTION = (0,)

Found = TypeVar("Found", bound=Sized)


def in_group(keys: list[BlockKey], group: int) -> list[BlockKey]:
    """The keys of a group's blocks for the same tokens."""
    return [key + bytes([group]) for key in keys] if group else keys


def first_needed(tokens: int, window: int, block_size: int) -> int:
    """The first block to have, to go on after so many tokens or from the last whole block of them."""
    return max(0, tokens - tokens % block_size - window + 1) // block_size if window else 0


def find_reusable(
    keys: list[BlockKey],
    match: Callable[[list[BlockKey]], Found],
    windows: Sequence[int],
    block_size: int,
    start: int = 0,
) -> tuple[int, list[Found]]:
    """After how many of the blocks a sequence could go on, and what `match` found of those that each group needs.

    `match` gives something for each of the leading keys that are held. Blocks before `start` are at hand anyway.
    """
    count, matches = len(keys), []
    for group, window in enumerate(windows):
        while True:
            first = max(start, first_needed(count * block_size, window, block_size))
            found = match(in_group(keys[first:count], group))
            is_whole, count = first + len(found) == count, first + len(found)
            if is_whole or first == start:
                break
        matches.append(found)
    return count, matches


def count_held(keys: list[BlockKey], held: set[BlockKey], fingerprint: pb.Fingerprint) -> int:
    """How many tokens of the leading keys a worker with these could reuse."""
    size, windows = fingerprint.tokens_per_block, fingerprint.windows
    return size * find_reusable(keys, lambda some: list(takewhile(held.__contains__, some)), windows, size)[0]
