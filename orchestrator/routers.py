"""Routers choose one of a role's ready workers for a sequence."""

import itertools
from typing import Protocol

from baton.config.schema import RouterType
from orchestrator.leg import Traveller
from orchestrator.link import Link


class Router(Protocol):
    def choose(self, links: list[Link], traveller: Traveller) -> Link: ...


class RoundRobin:
    def __init__(self) -> None:
        self._turns = itertools.count()

    def choose(self, links: list[Link], traveller: Traveller) -> Link:
        return links[next(self._turns) % len(links)]


class LoadBalancing:
    """The worker with the least to do. Workers that tie take turns."""

    def __init__(self) -> None:
        self._ties = RoundRobin()

    def cost(self, link: Link, traveller: Traveller) -> float:
        """In tokens to compute."""
        return link.prefill_tokens + len(link.legs)

    def choose(self, links: list[Link], traveller: Traveller) -> Link:
        costs = {link: self.cost(link, traveller) for link in links}
        least = min(costs.values())
        return self._ties.choose([link for link in links if costs[link] == least], traveller)


ROUTERS: dict[RouterType, type[Router]] = {
    "round_robin": RoundRobin,
    "load_balancing": LoadBalancing,
    "kv_cache_aware": LoadBalancing,
    "conversation": LoadBalancing,
}
