"""Which slice of a model each rank holds. The slices need not be equal, so any size up to the number of heads works."""

from dataclasses import replace
from typing import NamedTuple

from baton.errors import ConfigError
from worker_engine.models.spec import DecoderSpec


class Shard(NamedTuple):
    rank: int = 0
    ranks: int = 1

    def of(self, size: int, *units: int) -> range:
        """Its share of so many, cut at multiples of the first unit that leaves every rank some."""
        unit = next(unit for unit in (*units, 1) if size > unit * (self.ranks - 1) or unit == 1)
        count = -(-size // unit)
        return range(count * self.rank // self.ranks * unit, min(size, count * (self.rank + 1) // self.ranks * unit))

    def kv_heads(self, count: int) -> range:
        """With more ranks than KV heads, several ranks each keep a copy of one."""
        head = self.rank * count // self.ranks
        return self.of(count) if self.ranks <= count else range(head, head + 1)

    def heads(self, spec: DecoderSpec) -> range:
        """The query heads of its KV heads, or its share of them."""
        own, group = self.kv_heads(spec.kv_heads), spec.heads // spec.kv_heads
        twins = [rank for rank in range(self.ranks) if Shard(rank, self.ranks).kv_heads(spec.kv_heads) == own]
        part = Shard(twins.index(self.rank), len(twins)).of(len(own) * group)
        return range(own.start * group + part.start, own.start * group + part.stop)

    def narrow(self, spec: DecoderSpec) -> DecoderSpec:
        """The model as this rank's ops see it."""
        return replace(spec, heads=len(self.heads(spec)), kv_heads=len(self.kv_heads(spec.kv_heads)))


class Piece(NamedTuple):
    """KV heads that pass from one worker's rank to another's."""

    source: Shard
    target: Shard
    heads: range


def pieces(kv_heads: int, source_ranks: int, target_ranks: int) -> list[Piece]:
    """Each target rank gets each of its heads once."""
    found = []
    for target in (Shard(rank, target_ranks) for rank in range(target_ranks)):
        missing = target.kv_heads(kv_heads)
        for source in (Shard(rank, source_ranks) for rank in range(source_ranks)):
            if missing and missing.start in (held := source.kv_heads(kv_heads)):
                found.append(Piece(source, target, range(missing.start, min(missing.stop, held.stop))))
                missing = range(held.stop, missing.stop)
    return found


def check_parallel_size(spec: DecoderSpec, ranks: int) -> None:
    if ranks > 1 and spec.encoder:
        raise ConfigError("tensor_parallel_size above 1 is not implemented for models that hear or see")
    if ranks > spec.heads:
        raise ConfigError(f"tensor_parallel_size is {ranks}, but the model has only {spec.heads} attention heads")
