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
        self._nodes: dict[BlockKey, Node] = {}  # For each key that either tier holds, as of the last `events`.
        self._children: dict[BlockKey, set[BlockKey]] = {}
        self._truncated: set[BlockKey] = set()

    def publish(self, chain: Chain, index: int, block: int) -> None:
        """The device's `block` now holds the full block `index` of `chain`."""
        key, node = chain.key(index), Node(chain.parent_key(index), array("I", chain.block_tokens(index)).tobytes())
        self.device.publish(block, key)
        self._nodes[key] = node
        self._children.setdefault(node.parent, set()).add(key)

    def release(self, chain: Chain, blocks: Sequence[int]) -> None:
        """A sequence lets go of its device blocks."""
        if self.host.size:
            self._offload(chain, list(takewhile(self.device.will_keep, blocks)))
        self.device.touch(blocks)
        self.device.unpin(blocks)

    def lease(self, pool: BlockPool, blocks: list[int]) -> Lease:
        pool.pin(blocks)
        self._leases.add(lease := Lease(pool, blocks))
        return lease

    def lend(self, keys: Sequence[BlockKey]) -> Lease:
        """The leading keys, from the tier that has the first."""
        pool = self.device if keys and keys[0] in self.device else self.host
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
        self._truncated.update(keys[kept:])
        return sum(pool.drop(key) for key in keys[kept:] for pool in (self.device, self.host))

    def events(self) -> pb.CacheEvents | None:
        """What has changed since the last call."""
        if not self.device.changed and not self.host.changed:
            return None
        events = pb.CacheEvents()
        for key in self._nodes.keys() & (self.device.changed | self.host.changed):
            if key in self.device or key in self.host:
                events.stored.append(key)
                continue
            (events.truncated if key in self._truncated else events.evicted).append(key)
            self._truncated.discard(key)
            siblings = self._children[parent := self._nodes.pop(key).parent]
            siblings.remove(key)
            if not siblings:
                del self._children[parent]
        self.device.changed.clear()
        self.host.changed.clear()
        return events if self.device.reuse else None

    def holdings(self) -> pb.CacheEvents:
        return pb.CacheEvents(stored=self._nodes if self.device.reuse else ())

    def audit(self, held_by_jobs: Iterable[int]) -> None:
        for pool, owned in ((self.device, list(held_by_jobs)), (self.host, [])):
            pool.audit(owned + [block for lease in self._leases if lease.pool is pool for block in lease.blocks])

    def _offload(self, chain: Chain, blocks: list[int]) -> None:
        """As much of the sequence's head as the host has room for."""
        keys = chain.keys(0, len(blocks) * chain.block_size)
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
