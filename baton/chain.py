"""One sequence of a record, seen as the chain of blocks that its prompt and tokens fill."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import reduce
from operator import attrgetter

from baton import worker_pb2 as pb
from baton.block_keys import BlockKey, block_keys, root_key, with_medium
from baton.record import Record, Sequence


@dataclass(eq=False)
class Chain:
    record: Record
    block_size: int
    place: int = field(default=0, kw_only=True)
    """Which of the record's sequences it is. A beam search is one chain, which forks after the prompt."""
    hashed: list[BlockKey] = field(default_factory=list, kw_only=True)
    """The keys of its leading full blocks, as far as they have been needed."""
    sequence: Sequence = field(init=False)
    known: int = field(init=False)
    """How many tokens it has. This and its neighbours are read many times for each token, and so are stored."""
    trunk: int = field(init=False)
    """How many leading tokens have keys, and so can be cached and lent. Beams change places, so theirs do not."""

    def __post_init__(self) -> None:
        self._measure()

    def commit(self, tokens: Iterable[int]) -> None:
        self.record.commit(self.sequence, tokens)
        self._measure()

    def branch(self, moves: pb.Moves, scores: Iterable[pb.Score] = ()) -> list[int]:
        parents = self.record.branch(moves, scores)
        self._measure()
        return parents

    @property
    def scores_prompt(self) -> bool:
        """Whether it needs logits within the prompt."""
        return not self.sequence.tokens and self.record.sampling.HasField("scored_from")

    @property
    def reusable(self) -> int:
        """How many leading tokens need no computing if their KV exists. The last always does, for its logits."""
        return self.record.sampling.scored_from if self.scores_prompt else min(self.known - 1, self.trunk)

    def reusable_keys(self) -> list[BlockKey]:
        return self.keys(0, self.reusable - self.reusable % self.block_size)

    def tokens(self, start: int, stop: int, sequence: Sequence | None = None) -> list[int]:
        prompt, own = self.record.prompt, (sequence or self.sequence).tokens
        if start >= (length := len(prompt)):
            return own[start - length : stop - length]
        return [*prompt[start:stop], *own[: max(0, stop - length)]]

    def media(self, start: int, stop: int) -> list[pb.Medium]:
        """Those that some of these tokens stand for."""
        media = self.record.media
        return media and media[bisect_right(media, start, key=_stop) : bisect_left(media, stop, key=_start)]

    def block_tokens(self, block: int) -> list[int]:
        """The block's tokens, with a mark of each medium's own in place of those that stand for it."""
        start = block * self.block_size
        tokens = self.tokens(start, start + self.block_size)
        for medium in self.media(start, start + len(tokens)):
            for position in range(max(start, medium.start), min(start + len(tokens), medium.stop)):
                tokens[position - start] = int.from_bytes(medium.digest[:4])
        return tokens

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def footprint(self, length: int) -> int:
        """The most slots that it takes at this length: beams are sure to share only the prompt's full blocks."""
        if length <= self.trunk or not self.record.beam_width:
            return length
        shared = self.trunk // self.block_size
        return (shared + self.record.beam_width * (self.blocks_for(length) - shared)) * self.block_size

    def keys(self, start_block: int, stop: int) -> list[BlockKey]:
        """The keys of the blocks from `start_block` up to token `stop`. A last, partial block has one too."""
        size, (full, rest) = self.block_size, divmod(stop, self.block_size)
        while (have := len(self.hashed)) < full:
            start = have * size
            self.hashed += self._hash(start, start + size if self.media(start, stop) else stop - rest, size)
        return self.hashed[start_block:full] + (self._hash(stop - rest, stop, rest) if rest else [])

    def key(self, block: int) -> BlockKey:
        return self.hashed[block] if block < len(self.hashed) else self.keys(block, (block + 1) * self.block_size)[0]

    def parent_key(self, block: int) -> BlockKey:
        return self.key(block - 1) if block else root_key(self.record.cache_salt)

    def _measure(self) -> None:
        record = self.record
        self.sequence = record.sequences[self.place]
        self.known = len(record.prompt) + len(self.sequence.tokens)
        self.trunk = len(record.prompt) if record.beam_width else self.known

    def _hash(self, start: int, stop: int, size: int) -> list[BlockKey]:
        parent = reduce(with_medium, self.media(start, stop), self.parent_key(start // self.block_size))
        prompt = self.record.prompt
        return block_keys(parent, prompt[start:stop] if stop <= len(prompt) else self.tokens(start, stop), size)


_start, _stop = attrgetter("start"), attrgetter("stop")
