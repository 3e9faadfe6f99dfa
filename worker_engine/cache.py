"""A worker's blocks in both tiers: the device pool, and a pool in host memory behind it.

A sequence's blocks are copied to the host when it lets go of them, and stay pinned until they are there. So the
device can evict at once whenever it needs to, and what the host holds never depends on how fast a copy was.
"""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from baton import worker_pb2 as pb
from baton.block_keys import BlockKey
from baton.chain import Chain
from baton.groups import KEY_BYTES, in_group
from worker_engine.pool import BlockPool


@dataclass(eq=False)
class Lease:
    """A pin on some blocks, for as long as a copy reads or writes them."""

    pool: BlockPool
    blocks: list[int]


@dataclass(eq=False)
class Offload:
    keys: list[BlockKey]
    sources: Lease
    targets: Lease
    head: Lease
    """The blocks before these, which the host has already."""


class Node(NamedTuple):
    parent: BlockKey
    tokens: bytes


class Cache:
    def __init__(self, device: BlockPool, host_blocks: int = 0) -> None:
        self.device = device
        self.host = BlockPool(host_blocks)
        self.offloading: set[Offload] = set()
        self._unstarted: list[Offload] = []
        self._leases: set[Lease] = set()
        # The tree of what either tier holds, as of the last `events`, with the ancestors that lead to it.
        self._nodes: dict[BlockKey, Node] = {}
        self._children: dict[BlockKey, set[BlockKey]] = {}
        self._truncated: set[BlockKey] = set()

    def publish(self, chain: Chain, group: int, index: int, block: int) -> None:
        """The device's `block` now holds the group's KV for the full block `index` of `chain`."""
        self.device.publish(block, in_group([chain.key(index)], group)[0])
        while index >= 0 and (key := chain.key(index)) not in self._nodes:
            node = self._nodes[key] = Node(chain.parent_key(index), array("I", chain.block_tokens(index)).tobytes())
            self._children.setdefault(node.parent, set()).add(key)
            index -= 1

    def release(self, chain: Chain, group: int, first: int, blocks: Sequence[int]) -> None:
        """A sequence lets go of a group's device blocks, which start at the index `first`."""
        if self.host.size and (kept := list(takewhile(self.device.will_keep, blocks))):
            self._offload(in_group(chain.keys(first, (first + len(kept)) * chain.block_size), group), kept)
        self.let_go(blocks)

    def let_go(self, blocks: Sequence[int]) -> None:
        self.device.touch(blocks)
        self.device.unpin(blocks)

    def lease(self, pool: BlockPool, blocks: list[int]) -> Lease:
        pool.pin(blocks)
        self._leases.add(lease := Lease(pool, blocks))
        return lease

    def tier_of(self, keys: Sequence[BlockKey]) -> BlockPool:
        """That from which they would be lent: the one that has the first."""
        return self.host if keys and keys[0] not in self.device and keys[0] in self.host else self.device

    def lend(self, keys: Sequence[BlockKey]) -> Lease:
        """As many leading keys as one tier has."""
        pool = self.tier_of(keys)
        return self.lease(pool, pool.match(keys))

    def take_back(self, *leases: Lease) -> None:
        for lease in leases:
            self._leases.remove(lease)
            lease.pool.unpin(lease.blocks)

    def start_offloads(self) -> list[Offload]:
        offloads, self._unstarted = self._unstarted, []
        return offloads

    def finish_offload(self, offload: Offload, *, copied: bool) -> None:
        for key, source, target in zip(offload.keys, offload.sources.blocks, offload.targets.blocks, strict=True):
            if copied and self.device.will_keep(source):
                self.host.publish(target, key)
        self.host.touch(offload.head.blocks + offload.targets.blocks)
        self.take_back(offload.sources, offload.targets, offload.head)
        self.offloading.remove(offload)

    def truncate(self, cut: pb.Cut) -> int:
        """Returns how many blocks that freed at once."""
        start = array("I", cut.tokens).tobytes()
        keys = [key for key in self._children.get(cut.parent, ()) if self._nodes[key].tokens.startswith(start)]
        kept = len(keys) if cut.keep_children else 0
        for key in keys:
            keys += self._children.get(key, ())
        dropped = [key for key in _in_any_group(keys[kept:]) if self._holds(key)]
        self._truncated.update(dropped)
        return sum(pool.drop(key) for key in dropped for pool in (self.device, self.host))

    def events(self) -> pb.CacheEvents | None:
        """What has changed since the last call."""
        if not self.device.changed and not self.host.changed:
            return None
        events = pb.CacheEvents()
        for key in self.device.changed | self.host.changed:
            if key[:KEY_BYTES] in self._nodes:  # A partial block has no node.
                fate = events.truncated if key in self._truncated else events.evicted
                (events.stored if self._holds(key) else fate).append(key)
        for key in [*events.truncated, *events.evicted]:
            self._truncated.discard(key)
            self._prune(key[:KEY_BYTES])
        self.device.changed.clear()
        self.host.changed.clear()
        return events if self.device.reuse else None

    def holdings(self) -> pb.CacheEvents:
        return pb.CacheEvents(stored=filter(self._holds, _in_any_group(list(self._nodes))) if self.device.reuse else ())

    def audit(self, held_by_jobs: Iterable[int]) -> None:
        for pool, owned in ((self.device, list(held_by_jobs)), (self.host, [])):
            pool.audit(owned + [block for lease in self._leases if lease.pool is pool for block in lease.blocks])

    def _holds(self, key: BlockKey) -> bool:
        return key in self.device or key in self.host

    def _prune(self, key: BlockKey) -> None:
        while key in self._nodes and key not in self._children and not any(map(self._holds, _in_any_group([key]))):
            siblings = self._children[parent := self._nodes.pop(key).parent]
            siblings.remove(key)
            if not siblings:
                del self._children[parent]
            key = parent

    def _offload(self, keys: list[BlockKey], blocks: list[int]) -> None:
        """As many of the leading ones as the host has room for."""
        head = self.lease(self.host, self.host.match(keys))
        start = len(head.blocks)
        stop = min(len(keys), start + self.host.available)
        if start == stop:
            self.host.touch(head.blocks)
            self.take_back(head)
            return
        self._leases.add(targets := Lease(self.host, self.host.allocate(stop - start)))
        offload = Offload(keys[start:stop], self.lease(self.device, blocks[start:stop]), targets, head)
        self.offloading.add(offload)
        self._unstarted.append(offload)


def _in_any_group(keys: list[BlockKey]) -> list[BlockKey]:
    return keys + in_group(keys, 1)
