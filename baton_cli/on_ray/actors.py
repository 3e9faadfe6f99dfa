"""The Ray actors that serve. Each only houses what also runs without Ray; no request, token or block passes through."""

import asyncio
import contextlib
import os
import socket
import threading
import time
from collections.abc import Awaitable
from typing import Any, NamedTuple, TypeVar

import psutil
import ray
from ray._common.utils import get_system_memory
from ray.exceptions import ActorUnavailableError, OutOfMemoryError, RayActorError, RayError, RayTaskError

from baton import keys
from baton.build import build_id
from baton.config.schema import Config, RoleName
from baton.errors import BatonError, Unavailable
from baton_cli.terminal import start_logging
from orchestrator.link import Member
from orchestrator.peers import Seat

GREETING_S = 10.0
POST_MORTEM_S = 2.0

T = TypeVar("T")

Secrets = dict[str, str]
"""By environment variable. They travel as arguments, since Ray logs a runtime environment."""


class Site(NamedTuple):
    """Where an actor has landed."""

    host: str
    ip: str
    build: str
    memory_bytes: int
    """Past this much in use, Ray kills processes there."""


class Roster(NamedTuple):
    """All that an orchestrator is told."""

    workers: list[Member]
    exits: dict[str, str]
    rolling: bool


class Actor:
    def __init__(self, secrets: Secrets) -> None:
        start_logging()
        os.environ.update(secrets)

    def site(self) -> Site:
        memory_bytes = int(get_system_memory() * float(os.environ.get("RAY_memory_usage_threshold", 0.95)))  # noqa: SIM112
        return Site(socket.gethostname(), ray.util.get_node_ip_address(), build_id(), memory_bytes)


class WorkerActor(Actor):
    def start(self, config: Config, role: RoleName, host: str, port: int, gpu_share: float) -> tuple[str, int]:
        """Returns its address, and the host memory that it will take."""
        from baton_cli.hosting import start_worker

        self._worker = start_worker(config, role, host, port, keys.cluster_token(), gpu_share)
        return self._worker.address, psutil.Process().memory_full_info().pss + self._worker.pool_bytes_on_host

    def live(self) -> None:
        """Ends only with the process."""
        threading.Event().wait()


class OrchestratorActor(Actor):
    async def start(self, config: Config, seat: Seat, supervisor: Any) -> tuple[int, str]:
        """Returns the HTTP port, and the address at which its peers reach it."""
        from orchestrator.server import run_orchestrator

        async def supervise(change: str, *arguments: object) -> str:
            try:
                return str(await plainly(supervisor.change.remote(change, *arguments)))
            except RayError as error:
                raise Unavailable(f"the supervisor was lost: {exit_reason(error)}") from None

        self._stack = contextlib.AsyncExitStack()
        running = run_orchestrator(config, keys.cluster_token(), seat, supervise)
        self._it = await self._stack.enter_async_context(running)
        return self._it.port, await self._it.peers.listen(self.site().ip) if seat.of > 1 else ""

    async def follow(self, roster: Roster, peers: dict[str, str]) -> None:
        self._it.fleet.rolling, self._it.overview.exits = roster.rolling, roster.exits
        await self._it.fleet.muster(roster.workers)
        if self._it.peers.name:
            await self._it.peers.meet(peers)

    async def greeting(self, worker: str) -> str:
        """Returns once the worker has answered: with nothing, or with why it cannot be used."""
        link, deadline_s = self._it.fleet.links[worker], time.monotonic() + GREETING_S
        while link.state not in ("ready", "refused") and time.monotonic() < deadline_s:
            await asyncio.sleep(0.02)
        return "" if link.state == "ready" else f"{worker} at {link.address} cannot be used: {link.problem}"

    async def problem(self) -> str:
        return self._it.fleet.problem()

    async def silences_s(self) -> dict[str, float]:
        """By address, for the workers that the orchestrator has given up on."""
        links = self._it.fleet.links.values()
        return {link.address: time.monotonic() - link.heard_s for link in links if not link.connected}

    async def finish(self) -> None:
        await self._it.finish()


async def plainly(call: Awaitable[T]) -> T:
    """An error that an actor meant for people, without the traceback that Ray puts around it."""
    try:
        return await call
    except RayTaskError as error:
        if isinstance(error.cause, BatonError):
            raise error.cause from None
        raise


async def started(name: str, actor: Any, starting: Awaitable[T]) -> T:
    try:
        return await plainly(starting)
    except BatonError as error:
        raise type(error)(f"{name}: {error}") from None
    except RayError as error:
        raise BatonError(f"{name} could not start: {await post_mortem(actor, error)}") from None


async def post_mortem(actor: Any, error: BaseException) -> str:
    """A call under way learns only that its connection closed. A later one learns why."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(POST_MORTEM_S):
            while isinstance(error, ActorUnavailableError):
                await asyncio.sleep(0.05)
                try:
                    await actor.site.remote()
                except RayError as later:
                    error = later
    return exit_reason(error)


def exit_reason(error: BaseException) -> str:
    """Ray tells a lost node from other deaths only in its wording."""
    said = str(error).lower()
    if isinstance(error, OutOfMemoryError):
        return "its host ran out of memory, and Ray killed it"
    if not isinstance(error, RayActorError):
        return str(error)
    if "node has died" in said or "node was terminated" in said:
        return "its node was lost"
    return "its process died: it crashed, or was killed by a signal or by the kernel for lack of memory"
