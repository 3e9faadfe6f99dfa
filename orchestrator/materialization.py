"""What a prompt's first prefill could reuse, what it did, and why not more."""

from dataclasses import dataclass, field
from typing import Self

from baton import worker_pb2 as pb
from baton.chain import Chain
from baton.protocol import HOST_TRANSPORT
from orchestrator.hindsight import EVICTED, Hindsight
from orchestrator.prompts import Prompt


@dataclass(frozen=True)
class Outlook:
    """How things stood when the sequence was sent to the worker."""

    best_tokens: int
    """The most that any worker held."""
    offered_tokens: int
    """The most that a lender did."""
    reuses_blocks: bool


@dataclass(frozen=True)
class Materialization:
    best_reuse_prompt_tokens: int = 0
    selected_reuse_prompt_tokens: int = 0
    sources: dict[str, int] = field(default_factory=dict)
    miss_reason: str | None = None
    planning_elapsed_ns: int = 0

    @classmethod
    def of(cls, started: pb.Started, outlook: Outlook, chain: Chain, prompt: Prompt, hindsight: Hindsight) -> Self:
        sources = {"device": started.device_tokens, "host": 0, "peer": 0}
        for transfer in started.transfers:
            sources["host" if transfer.transport == HOST_TRANSPORT else "peer"] += transfer.tokens
        selected = sum(sources.values())
        reason = _why_no_more(selected, outlook, chain, prompt, hindsight)
        # It may have waited for another request to compute more than anyone held.
        return cls(max(outlook.best_tokens, selected), selected, sources, reason, started.planning_ns)


def _why_no_more(reused: int, outlook: Outlook, chain: Chain, prompt: Prompt, hindsight: Hindsight) -> str | None:
    block = reused // chain.block_size
    if chain.scores_prompt and not chain.reusable:
        return "prompt logprobs need every token computed"
    if not outlook.reuses_blocks:
        return "block reuse is off"
    if reused + chain.block_size > chain.reusable:  # No further block could be whole and leave a token to compute.
        return None if reused else "never seen"
    if reused < outlook.best_tokens:
        return "fetch failed" if reused < outlook.offered_tokens else EVICTED
    if fate := hindsight.fate(chain, block):
        return fate
    token = hindsight.divergence(chain, block)
    place = None if token is None else prompt.describe_place(token)
    return f"diverged at {place}" if place else "never seen"
