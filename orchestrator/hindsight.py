"""Remembers what the cluster has seen and lost, to say why a prompt was not reused further.

Everything here is filed under block keys, which cover the `cache_salt`, so no tenant learns of another's prompts.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from baton import worker_pb2 as pb
from baton.block_keys import BlockKey, count_shared
from baton.chain import Chain

REMEMBERED_BLOCKS = 200_000
REMEMBERED_BRANCHES = 8
TOKEN_BYTES = 4

EVICTED, TRUNCATED, RESTARTED = "evicted", "truncated", "worker restarted"


class Hindsight:
    def __init__(self) -> None:
        self._fates: OrderedDict[BlockKey, str] = OrderedDict()
        self._branches: OrderedDict[BlockKey, tuple[bytes, ...]] = OrderedDict()  # The tokens that followed each block.

    def note(self, events: pb.CacheEvents) -> None:
        for key in events.stored:
            self._fates.pop(key, None)
        self._record_fate(events.evicted, EVICTED)
        self._record_fate(events.truncated, TRUNCATED)

    def note_lost(self, keys: Iterable[BlockKey]) -> None:
        self._record_fate(keys, RESTARTED)

    def remember(self, chain: Chain) -> None:
        """Goes back from the end, only until it meets a block that it knows."""
        for block in reversed(range(chain.blocks_for(chain.known))):
            parent, tokens = chain.parent_key(block), _spell(chain, block)
            if tokens in (branches := self._branches.get(parent, ())) and len(tokens) == TOKEN_BYTES * chain.block_size:
                break
            self._branches[parent] = tokens, *branches[: REMEMBERED_BRANCHES - 1]
        _trim(self._branches)

    def fate(self, chain: Chain, block: int) -> str | None:
        """What became of this block of the chain, if a worker once held it."""
        return self._fates.get(chain.key(block))

    def divergence(self, chain: Chain, block: int) -> int | None:
        """The token of this block at which the chain parts from the most like it, unless it merely goes further."""
        tokens = _spell(chain, block)
        branches = self._branches.get(chain.parent_key(block), ())
        if not branches or any(tokens.startswith(branch) for branch in branches):
            return None
        return block * chain.block_size + max(count_shared(tokens, each) for each in branches) // TOKEN_BYTES

    def _record_fate(self, keys: Iterable[BlockKey], fate: str) -> None:
        self._fates.update(dict.fromkeys(keys, fate))
        _trim(self._fates)


def _spell(chain: Chain, block: int) -> bytes:
    return array("I", chain.block_tokens(block)).tobytes()


def _trim(table: OrderedDict[BlockKey, Any]) -> None:
    while len(table) > REMEMBERED_BLOCKS:
        table.popitem(last=False)
