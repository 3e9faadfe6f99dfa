"""A block's key is a SHA-256 chain over its salt and the tokens and media up to its end: equal keys, equal KV."""

from array import array
from collections.abc import Iterable, Sequence
from hashlib import sha256
from itertools import takewhile
from operator import eq

from baton import worker_pb2 as pb

BlockKey = bytes


def root_key(cache_salt: str) -> BlockKey:
    """The parent of a sequence's first block."""
    return sha256(b"salt" + sha256(cache_salt.encode()).digest()).digest()


def block_keys(parent: BlockKey, tokens: Sequence[int], block_size: int) -> list[BlockKey]:
    """A key for each full block of `tokens`, which follow the block `parent`."""
    data, block_bytes = array("I", tokens).tobytes(), 4 * block_size
    keys = []
    for end in range(block_bytes, len(data) + 1, block_bytes):
        parent = sha256(parent + data[end - block_bytes : end]).digest()
        keys.append(parent)
    return keys


def with_medium(parent: BlockKey, medium: pb.Medium) -> BlockKey:
    """What a block chains from, in place of `parent`, if some of its tokens stand for this medium."""
    return sha256(b"medium" + parent + medium.digest + array("I", [medium.part, medium.start]).tobytes()).digest()


def count_shared(first: Iterable[object], second: Iterable[object]) -> int:
    """The length of their common prefix."""
    return sum(takewhile(bool, map(eq, first, second)))
