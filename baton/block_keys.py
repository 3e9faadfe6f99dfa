"""A block's key is a SHA-256 chain over its salt and the tokens and media up to its end: equal keys, equal KV."""

from array import array
from collections.abc import Iterable, Sequence
from functools import lru_cache
from hashlib import sha256
from itertools import takewhile
from operator import eq

from baton import worker_pb2 as pb

BlockKey = bytes

STRETCH_BLOCKS, REMEMBERED_STRETCHES = 16, 2048
"""A conversation comes back at every turn, and looking up a stretch of it costs less than hashing one block."""


def root_key(cache_salt: str) -> BlockKey:
    """The parent of a sequence's first block."""
    return sha256(b"salt" + sha256(cache_salt.encode()).digest()).digest()


def block_keys(parent: BlockKey, tokens: Sequence[int], block_size: int) -> list[BlockKey]:
    """A key for each full block of `tokens`, which follow the block `parent`."""
    data, block_bytes = array("I", tokens).tobytes(), 4 * block_size
    keys, stretch_bytes = [parent], STRETCH_BLOCKS * block_bytes
    for start in range(0, len(data), stretch_bytes):
        stretch = data[start : start + stretch_bytes]
        keys += (_remembered if len(stretch) == stretch_bytes else _chain)(keys[-1], stretch, block_bytes)
    return keys[1:]


def _chain(parent: BlockKey, data: bytes, block_bytes: int) -> list[BlockKey]:
    ends = range(block_bytes, len(data) + 1, block_bytes)
    return [parent := sha256(parent + data[end - block_bytes : end]).digest() for end in ends]


_remembered = lru_cache(REMEMBERED_STRETCHES)(_chain)


def with_medium(parent: BlockKey, medium: pb.Medium) -> BlockKey:
    """What a block chains from, in place of `parent`, if some of its tokens stand for this medium."""
    return sha256(b"medium" + parent + medium.digest + array("I", [medium.part, medium.start]).tobytes()).digest()


def count_shared(first: Iterable[object], second: Iterable[object]) -> int:
    """The length of their common prefix."""
    return sum(takewhile(bool, map(eq, first, second)))
