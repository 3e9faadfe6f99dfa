"""Changes to a running cluster. Each returns once it is done, with a sentence that says what happened.

Draining and switching need only the worker. Whatever starts or ends a process needs the supervisor of `baton serve`.
"""

import asyncio
from collections.abc import Awaitable, Callable

import grpc

from baton import control_pb2 as control
from baton.config.schema import RoleName
from baton.control_pb2_grpc import ControlStub
from baton.errors import Conflict, NotFound
from baton.protocol import GRPC_OPTIONS, TOKEN_HEADER
from orchestrator.fleet import Fleet
from orchestrator.link import Link

DRAIN_S = 600.0
"""Sequences that have nowhere else to go get this long to finish."""

Supervise = Callable[..., Awaitable[str]]
"""Takes the name of a change, and its arguments."""


class Changes:
    def __init__(self, fleet: Fleet, token: str, supervise: Supervise | None) -> None:
        self._fleet = fleet
        self._token = token
        self._supervise = supervise
        self._one_at_a_time = asyncio.Lock()

    async def scale(self, role: RoleName, count: int) -> str:
        if role == "generation" and not count:
            raise Conflict("a cluster needs a generation worker; `baton stop` or SIGTERM ends it")
        return await self._supervised("scale", role, count)

    async def drain(self, worker: str) -> str:
        async with self._one_at_a_time:
            link = self._spare(worker)
            if self._supervise:
                return await self._supervise("drain", worker)
            await drain_worker(worker, link.address, self._token)
            return f"{worker} is drained, and can be stopped"

    async def switch(self, worker: str, role: RoleName) -> str:
        async with self._one_at_a_time:
            if (link := self._find(worker)).role != role or link.state != "ready":
                self._refuse_shorter(self._spare(worker), role)
                if self._supervise:
                    await self._supervise("switch", worker, role)
                else:
                    await drain_worker(worker, link.address, self._token, next_role=role)
            return f"{worker} is a {role} worker"

    async def restart(self, workers: list[str]) -> str:
        return await self._supervised("restart", [self._find(worker).name for worker in workers])

    async def roll_out(self, model: str | None, revision: str | None) -> str:
        return await self._supervised("roll_out", model, revision)

    async def roll_back(self) -> str:
        return await self._supervised("roll_back")

    async def _supervised(self, change: str, *arguments: object) -> str:
        if not self._supervise:
            raise Conflict("only `baton serve` starts and ends workers; this cluster's were started by hand")
        return await self._supervise(change, *arguments)

    def _find(self, worker: str) -> Link:
        if worker not in self._fleet.links:
            raise NotFound(f"there is no worker {worker[:200]!r}; there are {', '.join(self._fleet.links)}")
        return self._fleet.links[worker]

    def _spare(self, worker: str) -> Link:
        if self._fleet.ready("generation") == [link := self._find(worker)]:
            raise last_generation_worker(worker)
        return link

    def _refuse_shorter(self, link: Link, role: RoleName) -> None:
        """Requests were admitted by the limits of the generation workers, and any of those may get them."""
        if role == "generation" and link.connected:
            capacity = self._fleet.capacity()
            needed, held = (
                min(capacity.max_seq_len, capacity.longest),
                min(link.hello.max_seq_len, link.hello.longest_tokens),
            )
            if held < needed:
                raise Conflict(
                    f"{link.name} holds sequences of {held:,} tokens, and generation workers must hold {needed:,}; "
                    "give both sections the same max_seq_len, and pools at least that large"
                )


def last_generation_worker(worker: str) -> Conflict:
    return Conflict(f"{worker} is the last generation worker; add another first, with `baton scale generation 2`")


async def drain_worker(worker: str, address: str, token: str, next_role: str = "") -> None:
    order = control.Draining(timeout_s=DRAIN_S, next_role=next_role)
    async with grpc.aio.insecure_channel(address, GRPC_OPTIONS) as channel:
        try:
            await ControlStub(channel).Drain(order, timeout=DRAIN_S * 1.1, metadata=((TOKEN_HEADER, token),))
        except grpc.aio.AioRpcError as error:
            raise Conflict(f"{worker} does not answer: {error.details()}") from None
