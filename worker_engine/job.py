"""One sequence's stay on a worker.

A job has `known` tokens, of which `computed` have KV here. Prefill, decode and recomputation all just close the gap.
"""

from array import array
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Protocol

from baton import worker_pb2 as pb
from baton.block_keys import BlockKey, block_keys, root_key
from baton.record import Record, Sequence


class State(Enum):
    WAITING = auto()
    FETCHING = auto()
    RUNNING = auto()
    PARKED = auto()  # Handed off; it holds its blocks for the borrower.
    ENDED = auto()


class Constraint(Protocol):
    def allowed(self, tokens: list[int]) -> bytes:
        """A bit for each token that may follow `tokens`."""


@dataclass(eq=False)
class Job:
    record: Record
    block_size: int
    leg: int = 0
    owner: Any = None
    """Who is told what becomes of it."""
    lenders: list[pb.Lender] = field(default_factory=list)
    constraint: Constraint | None = None
    state: State = State.WAITING
    computed: int = 0
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    overtaken: int = 0
    """How many later arrivals have been admitted while it waited."""
    scores: list[pb.Score] = field(default_factory=list)
    """Those that will be reported with its next token."""
    _keys: list[BlockKey] = field(default_factory=list)

    @property
    def sequence(self) -> Sequence:
        return self.record.sequences[0]

    @property
    def known(self) -> int:
        return len(self.record.prompt) + len(self.sequence.tokens)

    @property
    def pending(self) -> int:
        return self.known - self.computed

    @property
    def longest(self) -> int:
        """How many tokens it may come to know."""
        return len(self.record.prompt) + self.record.sampling.max_tokens

    @property
    def rank(self) -> tuple[int, float]:
        return self.record.priority, self.record.arrived_s

    @property
    def scores_prompt(self) -> bool:
        """Whether it needs logits at every position, and so can reuse nothing."""
        return self.record.sampling.prompt_logprobs and not self.sequence.tokens

    def tokens(self, start: int, stop: int) -> list[int]:
        prompt = self.record.prompt
        return prompt[start:stop] + self.sequence.tokens[max(0, start - len(prompt)) : max(0, stop - len(prompt))]

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def keys(self, start_block: int, stop: int) -> list[BlockKey]:
        """The keys of the blocks from `start_block` up to token `stop`. A last, partial block has one too."""
        full, rest = divmod(stop, self.block_size)
        if (have := len(self._keys)) < full:
            self._keys += block_keys(self._parent_key(have), self.tokens(have * self.block_size, stop), self.block_size)
        part = block_keys(self._parent_key(full), self.tokens(stop - rest, stop), rest) if rest else []
        return self._keys[start_block:full] + part

    def key(self, block: int) -> BlockKey:
        return self.keys(block, (block + 1) * self.block_size)[0]

    def _parent_key(self, block: int) -> BlockKey:
        return self._keys[block - 1] if block else root_key(self.record.cache_salt)
