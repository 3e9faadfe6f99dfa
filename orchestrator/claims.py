"""Which uncached blocks are about to be computed somewhere, so that requests that share them wait and then borrow."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from baton.block_keys import BlockKey

WORTH_WAITING_TOKENS = 128
"""For a shorter shared prefix, it does not pay to wait for a request that may itself be waiting in a queue."""


@dataclass(eq=False)
class Claim:
    keys: list[BlockKey]
    start: int
    """The keys from here on are claimed."""
    priority: int
    under_way: bool = False
    advanced: asyncio.Event = field(default_factory=asyncio.Event)


class Claims:
    def __init__(self) -> None:
        self._owners: dict[BlockKey, Claim] = {}

    def ahead_of(self, claim: Claim, block_size: int) -> Claim | None:
        """A claim, no less urgent, on enough of this one's leading blocks to wait for."""
        shared = list(takewhile(self._owners.__contains__, claim.keys[claim.start :]))
        if not shared or (owner := self._owners[shared[-1]]).priority > claim.priority:
            return None
        return owner if owner.under_way or len(shared) * block_size >= WORTH_WAITING_TOKENS else None

    @contextlib.contextmanager
    def hold(self, claim: Claim) -> Iterator[None]:
        for key in claim.keys[claim.start :]:
            self._owners.setdefault(key, claim)
        try:
            yield
        finally:
            self.advance(claim, len(claim.keys))

    def advance(self, claim: Claim, blocks: int) -> None:
        """Gives up the blocks before this count."""
        for key in claim.keys[claim.start : blocks]:
            if self._owners.get(key) is claim:
                del self._owners[key]
        claim.start, claim.under_way = max(claim.start, blocks), True
        claim.advanced.set()
        claim.advanced.clear()
