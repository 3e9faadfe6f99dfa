"""Keeps a cluster's actors running.

Ray notices only the dead, and a frozen process is as useless. So the supervisor replaces both, in the one way.
"""

import asyncio
import contextlib
import logging
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from baton.config.schema import ROLES, Config, RoleName
from baton.errors import BatonError, ConfigError
from baton_cli.actors import OrchestratorActor, WorkerActor
from orchestrator.link import Member

log = logging.getLogger(__name__)

POLL_S = 0.5
SILENCE_S = 10.0
RETRY_S = 2.0

T = TypeVar("T")


@dataclass
class Place:
    """Where one worker belongs, whichever process fills it."""

    name: str
    role: RoleName
    listen_on: str
    actor: Any = None
    address: str = ""


class Supervisor:
    def __init__(self, config: Config, token: str) -> None:
        self._config = config
        self._token = token
        self._places = [
            Place(f"{role}-{index}", role, address)
            for role in ROLES
            for index, address in enumerate(
                config.servers(role).urls or ["127.0.0.1:0"] * config.servers(role).num_instances
            )
        ]
        self._gpu_share = gpu_share(config, len(self._places), int(ray.cluster_resources().get("GPU", 0)))
        self._orchestrator: Any = None
        self._silences_s: dict[str, float] = {}

    async def start(self) -> int:
        """Returns the HTTP port once every worker is ready. A process that cannot start ends the whole start."""
        await asyncio.gather(self._start_orchestrator(), *map(self._start_worker, self._places))
        problems = [*await asyncio.gather(*map(self._enrol, self._places)), await self._orchestrator.problem.remote()]
        if any(problems):
            raise BatonError(next(filter(None, problems)))
        return self._config.port

    async def keep_alive(self) -> None:
        await asyncio.gather(self._keep_orchestrator(), *map(self._keep_worker, self._places))

    async def _start_orchestrator(self) -> None:
        self._orchestrator = ray.remote(OrchestratorActor).options(num_cpus=0).remote()
        port = await _started("the orchestrator", self._orchestrator.start.remote(self._config, self._token))
        self._config = self._config.model_copy(update={"port": port})

    async def _start_worker(self, place: Place) -> None:
        place.actor = ray.remote(WorkerActor).options(num_cpus=0, num_gpus=self._gpu_share).remote()
        starting = place.actor.start.remote(self._config, place.role, place.listen_on, self._token, self._gpu_share)
        place.address = await _started(place.name, starting)

    async def _enrol(self, place: Place) -> str:
        with contextlib.suppress(RayError):  # The orchestrator's replacement is told of every worker.
            if place.address:
                return str(await self._orchestrator.enrol.remote(Member(place.name, place.role, place.address)))
        return ""

    async def _keep_orchestrator(self) -> None:
        while True:
            with contextlib.suppress(RayError, TimeoutError):
                while True:
                    await asyncio.sleep(POLL_S)
                    self._silences_s = await asyncio.wait_for(self._orchestrator.silences_s.remote(), SILENCE_S)
            self._silences_s = {}
            await _replace("the orchestrator", lambda: self._orchestrator, self._start_orchestrator)
            await asyncio.gather(*map(self._enrol, self._places))

    async def _keep_worker(self, place: Place) -> None:
        while True:
            life = asyncio.gather(place.actor.live.remote(), return_exceptions=True)
            while not life.done() and self._silences_s.get(place.address, 0) < SILENCE_S:
                await asyncio.wait([life], timeout=POLL_S)
            place.address = ""
            await _replace(place.name, lambda: place.actor, lambda: self._start_worker(place))
            await self._enrol(place)
            self._silences_s.pop(place.address, None)


def gpu_share(config: Config, workers: int, gpus: int) -> float:
    """A whole GPU each if there are enough. Otherwise equal fractions, rounded down as Ray counts them."""
    if config.device == "cuda" and not gpus:
        raise ConfigError("device is cuda, but no GPU was found; check the driver, or set device: cpu")
    return 0 if config.device == "cpu" or not gpus else math.floor(1e4 / math.ceil(workers / gpus)) / 1e4


async def _started(name: str, starting: Awaitable[T]) -> T:
    try:
        return await starting
    except RayTaskError as error:
        if isinstance(error.cause, BatonError):
            raise error.cause from None
        raise BatonError(f"{name} could not start: {error}") from None
    except RayError as error:
        cause = "its process died; is the host out of memory?" if isinstance(error, RayActorError) else error
        raise BatonError(f"{name} could not start: {cause}") from None


async def _replace(name: str, actor: Callable[[], Any], start: Callable[[], Awaitable[None]]) -> None:
    log.warning("%s is dead or silent, and is being replaced", name)
    while True:
        ray.kill(actor())
        try:
            return await start()
        except BatonError as error:
            log.error("%s; trying again", error)
            await asyncio.sleep(RETRY_S)
