"""Routers choose one of a role's ready workers for a sequence."""

import asyncio
import itertools
from collections import OrderedDict
from collections.abc import Sequence, Sized
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

from baton import worker_pb2 as pb
from baton.block_keys import BlockKey
from baton.config.schema import RoleName, RouterType

LEG_TOKENS = 32
"""What one more sequence on a worker weighs, in tokens to compute."""
FETCH_COST = 1 / 4
"""What fetching a token's KV weighs beside computing it."""
MAX_GENERATION_AFFINITY = 2.5 * LEG_TOKENS
"""A fetch is paid once and a crowded batch at every step, so there no prefix is worth more than this."""
REMEMBERED_CONVERSATIONS = 100_000


@dataclass(eq=False)
class Pin:
    """The weights that an answer comes from. All its sequences share one."""

    weights_revision: str = ""
    request: asyncio.Task[object] | None = field(default_factory=asyncio.current_task)
    """The task that gives the answer. Until it is done, more sequences may come."""

    def needs(self, weights_revision: str) -> bool:
        return self.weights_revision == weights_revision and bool(self.request and not self.request.done())


class Fare(NamedTuple):
    """What a router knows of a sequence."""

    keys: list[BlockKey]
    conversation: bytes
    pin: Pin


class Candidate(Protocol):
    """What a router knows of a worker, real or simulated."""

    hello: pb.Hello
    role: RoleName

    @property
    def name(self) -> str: ...

    @property
    def legs(self) -> Sized: ...

    @property
    def prefill_tokens(self) -> int: ...

    def held_tokens(self, keys: list[BlockKey]) -> int: ...


Chosen = TypeVar("Chosen", bound=Candidate)


class Router(Protocol):
    def choose(self, links: Sequence[Chosen], fare: Fare) -> Chosen: ...


class RoundRobin:
    def __init__(self) -> None:
        self._turns = itertools.count()

    def choose(self, links: Sequence[Chosen], fare: Fare) -> Chosen:
        return links[next(self._turns) % len(links)]


class LoadBalancing:
    """The worker with the least to do. Workers that tie take turns."""

    def __init__(self) -> None:
        self._ties = RoundRobin()

    def cost(self, link: Candidate, fare: Fare) -> float:
        return link.prefill_tokens + LEG_TOKENS * len(link.legs)

    def choose(self, links: Sequence[Chosen], fare: Fare) -> Chosen:
        if len(links) == 1:
            return links[0]
        costs = {link: self.cost(link, fare) for link in links}
        least = min(costs.values())
        return self._ties.choose([link for link in links if costs[link] == least], fare)


class KvCacheAware(LoadBalancing):
    """Prefers the worker that holds the prefix, by what fetching it would cost: any other can borrow it."""

    def cost(self, link: Candidate, fare: Fare) -> float:
        held = link.held_tokens(fare.keys)
        saving = held * FETCH_COST
        if link.role == "generation" and held:
            share = held / (len(fare.keys) * link.hello.fingerprint.tokens_per_block)
            saving = min(saving, MAX_GENERATION_AFFINITY * share)
        return super().cost(link, fare) - saving


class Conversation(LoadBalancing):
    """A conversation stays where it began, for as long as that worker is ready."""

    def __init__(self) -> None:
        super().__init__()
        self._homes: OrderedDict[bytes, str] = OrderedDict()

    def choose(self, links: Sequence[Chosen], fare: Fare) -> Chosen:
        home = self._homes.pop(fare.conversation, None)
        link = next((link for link in links if link.name == home), None) or super().choose(links, fare)
        self._homes[fare.conversation] = link.name
        if len(self._homes) > REMEMBERED_CONVERSATIONS:
            self._homes.popitem(last=False)
        return link


ROUTERS: dict[RouterType, type[Router]] = {
    "round_robin": RoundRobin,
    "load_balancing": LoadBalancing,
    "kv_cache_aware": KvCacheAware,
    "conversation": Conversation,
}
