"""Which blocks are free, cached or active. Plain integers: the bytes are elsewhere.

A block is active while pinned, cached while it is unpinned and has a key, and free otherwise. Several active blocks
may share a key, when sequences computed the same tokens at once; the last one to be unpinned stays cached.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

from baton.block_keys import BlockKey


class BlockPool:
    def __init__(self, size: int, *, reuse: bool = True) -> None:
        self.size = size
        self.reuse = reuse
        self.cached = 0
        self.ever_used = 0
        """The blocks from this one on have never been allocated."""
        self.changed: set[BlockKey] = set()
        """Keys that have come or gone, until the pool's owner clears it."""
        self._pins = [0] * size
        self._doomed: set[int] = set()
        self._free = list(reversed(range(size)))
        self._key_of: dict[int, BlockKey] = {}
        self._holders: dict[BlockKey, list[int]] = {}
        self._eviction_order: OrderedDict[int, None] = OrderedDict()  # Has every cached block; skips pinned ones.

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def available(self) -> int:
        return self.free + self.cached

    @property
    def active(self) -> int:
        return self.size - self.available

    def __contains__(self, key: BlockKey) -> bool:
        return key in self._holders

    def match(self, keys: Iterable[BlockKey]) -> list[int]:
        """The blocks that hold the leading keys."""
        blocks, block = [], -1
        for key in keys:
            block += 1  # Prompts mostly lie in runs, and the next block is nearer in memory than a large index is.
            if self._key_of.get(block) != key:
                if key not in self._holders:
                    break
                block = self._holders[key][0]
            blocks.append(block)
        return blocks

    def count_cached(self, blocks: Iterable[int]) -> int:
        """By how much pinning these would reduce `available`."""
        return [self._pins[block] for block in blocks].count(0)

    def allocate(self, count: int) -> list[int]:
        """Pinned blocks without keys. The caller has checked `available`."""
        while len(self._free) < count:
            block, _ = self._eviction_order.popitem(last=False)
            if not self._pins[block]:
                self.forget(block)
        blocks = [self._free.pop() for _ in range(count)]
        for block in blocks:
            self._pins[block] = 1
        self.ever_used = max(self.ever_used, self.size - len(self._free))
        return blocks

    def pin(self, blocks: Sequence[int]) -> None:
        self.cached -= self.count_cached(blocks)
        pins = self._pins
        for block in blocks:
            pins[block] += 1

    def unpin(self, blocks: Sequence[int]) -> None:
        pins = self._pins
        for block in reversed(blocks):
            pins[block] -= 1
            if pins[block]:
                continue
            if (key := self._key_of.get(block)) is None:
                self._free.append(block)
                continue
            self.cached += 1
            if block not in self._eviction_order:
                self._eviction_order[block] = None
            if not self.reuse or len(self._holders[key]) > 1 or block in self._doomed:
                self.forget(block)

    def touch(self, blocks: Sequence[int]) -> None:
        """Marks a sequence's blocks as just used, its head last: so tails go before heads, and shared prefixes last."""
        order = self._eviction_order
        for block in reversed(blocks):
            if block in order:
                order.move_to_end(block)
            elif block in self._key_of:
                order[block] = None

    def publish(self, block: int, key: BlockKey) -> None:
        """Lets others find a pinned block, whose bytes will not change again."""
        twins = self._holders.setdefault(key, [])
        twins.append(block)
        self._key_of[block] = key
        self.changed.add(key)
        if not self._pins[twins[0]]:
            self.forget(twins[0])

    def drop(self, key: BlockKey) -> int:
        """Frees the blocks with this key, and counts them. Pinned ones can still be found until they are unpinned."""
        cached = self.cached
        for block in list(self._holders.get(key, ())):
            if self._pins[block]:
                self._doomed.add(block)
            else:
                self.forget(block)
        return cached - self.cached

    def will_keep(self, block: int) -> bool:
        return self.reuse and block in self._key_of and block not in self._doomed

    def forget(self, block: int) -> None:
        """Takes the block's key away, so that it is freed: now, or when it is last unpinned."""
        if (key := self._key_of.pop(block, None)) is None:
            return
        self._eviction_order.pop(block, None)
        self._doomed.discard(block)
        self.changed.add(key)
        self._holders[key].remove(block)
        if not self._holders[key]:
            del self._holders[key]
        if not self._pins[block]:
            self.cached -= 1
            self._free.append(block)

    def audit(self, owned: Iterable[int]) -> None:
        """Raises unless the pins are exactly `owned`, and every block is in exactly one state."""
        pinned = Counter({block: pins for block, pins in enumerate(self._pins) if pins})
        cached = self._key_of.keys() - pinned
        assert pinned == Counter(owned), "a pin has no owner, or an owner has no pin"
        assert sorted([*self._free, *cached, *pinned]) == list(range(self.size)), "a block is lost or in two states"
        assert len(cached) == self.cached and cached <= self._eviction_order.keys(), "a cached block is uncounted"
        assert self._key_of == {block: key for key, blocks in self._holders.items() for block in blocks}
