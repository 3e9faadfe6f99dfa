"""One sequence of a record, seen as the chain of blocks that its prompt and tokens fill."""

from dataclasses import dataclass, field

from baton.block_keys import BlockKey, block_keys, root_key
from baton.record import Record, Sequence


@dataclass(eq=False)
class Chain:
    record: Record
    block_size: int
    place: int = field(default=0, kw_only=True)
    """Which of the record's sequences it is."""
    hashed: list[BlockKey] = field(default_factory=list, kw_only=True)
    """The keys of its leading full blocks, as far as they have been needed."""

    @property
    def sequence(self) -> Sequence:
        return self.record.sequences[self.place]

    @property
    def known(self) -> int:
        return len(self.record.prompt) + len(self.sequence.tokens)

    @property
    def scores_prompt(self) -> bool:
        """Whether it needs logits at every position."""
        return self.record.sampling.prompt_logprobs and not self.sequence.tokens

    @property
    def reusable(self) -> int:
        """How many leading tokens need no computing if their KV exists. The last always does, for its logits."""
        return 0 if self.scores_prompt else self.known - 1

    def reusable_keys(self) -> list[BlockKey]:
        return self.keys(0, self.reusable - self.reusable % self.block_size)

    def tokens(self, start: int, stop: int) -> list[int]:
        prompt = self.record.prompt
        return prompt[start:stop] + self.sequence.tokens[max(0, start - len(prompt)) : max(0, stop - len(prompt))]

    def block_tokens(self, block: int) -> list[int]:
        return self.tokens(block * self.block_size, (block + 1) * self.block_size)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def keys(self, start_block: int, stop: int) -> list[BlockKey]:
        """The keys of the blocks from `start_block` up to token `stop`. A last, partial block has one too."""
        full, rest = divmod(stop, self.block_size)
        if (have := len(self.hashed)) < full:
            self.hashed += block_keys(self.parent_key(have), self.tokens(have * self.block_size, stop), self.block_size)
        part = block_keys(self.parent_key(full), self.tokens(stop - rest, stop), rest) if rest else []
        return self.hashed[start_block:full] + part

    def key(self, block: int) -> BlockKey:
        return self.keys(block, (block + 1) * self.block_size)[0]

    def parent_key(self, block: int) -> BlockKey:
        return self.key(block - 1) if block else root_key(self.record.cache_salt)
