"""The actor that owns a cluster's processes, and makes one change to them at a time. They all end with it."""

import asyncio
import logging

from baton import keys
from baton.config.schema import ROLES, Config, RoleName
from baton.errors import ApiError, BatonError, Conflict, NotFound
from baton_cli.on_ray import weights
from baton_cli.on_ray.actors import Actor, Secrets
from baton_cli.on_ray.crew import Crew, Place
from baton_cli.on_ray.fronts import Fronts
from orchestrator.changes import drain_worker, last_generation_worker

log = logging.getLogger(__name__)


class Supervisor(Actor):
    def __init__(self, config: Config, secrets: Secrets, last_exit: str) -> None:
        """`last_exit` is why the cluster before this one ended, if there was one."""
        super().__init__(secrets)
        self._config = config
        self._config_before: Config | None = None
        self._fronts = Fronts(config, secrets)
        self._crew = Crew(self._fronts, secrets)
        self._changing = asyncio.Lock()
        self._stopped = asyncio.Event()
        self._starting = asyncio.ensure_future(self._start(last_exit))

    async def ready(self) -> int:
        """Returns the HTTP port once every worker is ready. A process that cannot start ends the whole start."""
        await self._starting
        return self._fronts.config.port

    async def stop(self) -> None:
        """Once the requests in flight have finished."""
        self._starting.cancel()
        await self._fronts.finish()
        self._crew.disband()
        self._stopped.set()

    async def stopped(self) -> None:
        await self._stopped.wait()

    async def change(self, name: str, *arguments: object) -> str:
        await self._starting
        async with self._changing:
            try:
                result = str(await getattr(self, f"_{name}")(*arguments))
            except BatonError as error:
                raise (error if isinstance(error, ApiError) else Conflict(str(error))) from None
        log.info("%s", result)
        return result

    async def _start(self, last_exit: str) -> None:
        for role in ROLES:
            servers = self._config.servers(role)
            for url in servers.urls or [""] * servers.num_instances:
                self._crew.open_place(role, self._config, url).last_exit = last_exit
        await asyncio.gather(self._fronts.start(), *map(self._crew.start, self._crew.places))
        await asyncio.gather(*map(self._crew.enrol, self._crew.places))
        if problem := await self._fronts.problem():
            raise BatonError(problem)

    async def _scale(self, role: RoleName, count: int) -> str:
        """Grows by doubling, so that a count that cannot fit is found out before it has swamped the hosts."""
        for place in sorted(self._crew.of(role), key=lambda place: not place.actor)[count:]:
            await self._crew.remove(place)
        while (there := len(self._crew.of(role))) < count:
            wave = (self._crew.add(role, self._config) for _ in range(min(count - there, there or 1)))
            for failure in await asyncio.gather(*wave, return_exceptions=True):
                if isinstance(failure, BaseException):
                    raise Conflict(f"{role} stays at {len(self._crew.of(role))}: {failure}") from failure
        return f"{role} has {count}: {', '.join(place.name for place in self._crew.of(role)) or 'none'}"

    async def _drain(self, worker: str) -> str:
        await self._crew.remove(self._spare(worker))
        return f"{worker} is drained, and has left the cluster"

    async def _switch(self, worker: str, role: RoleName) -> str:
        place = self._spare(worker)
        await drain_worker(worker, place.address, keys.cluster_token(), next_role=role)
        place.role = role
        await self._crew.publish()
        return f"{worker} is a {role} worker"

    async def _restart(self, workers: list[str]) -> str:
        places = [self._find(worker) for worker in dict.fromkeys(workers)] or self._in_turn()
        await self._replace(places, self._config, "it was restarted")
        return f"restarted {', '.join(place.name.removesuffix('-old') for place in places)}"

    async def _roll_out(self, model: str | None, revision: str | None) -> str:
        return await self._roll(await asyncio.to_thread(weights.successor, self._config, model, revision))

    async def _roll_back(self) -> str:
        if not self._config_before:
            raise Conflict("nothing has been rolled out since the start, so there is nothing to go back to")
        return await self._roll(self._config_before)

    async def _roll(self, config: Config) -> str:
        try:
            await self._replace(self._in_turn(), config, "other weights were rolled out")
        except BatonError as error:
            moved = [place for place in self._in_turn() if place.config is config]
            await self._replace(moved, self._config, "a rollout was undone")
            raise Conflict(f"every worker is back on {weights.describe(self._config)}: {error}") from None
        self._config_before, self._config = self._config, config
        self._fronts.config = config.model_copy(update={"port": self._fronts.config.port})
        return f"every worker runs {weights.describe(config)}"

    async def _replace(self, places: list[Place], config: Config, reason: str) -> None:
        self._crew.rolling = True
        try:
            await self._crew.publish()
            for place in places:
                await self._crew.replace(place, config, reason)
        finally:
            self._crew.rolling = False
            await self._crew.publish()

    def _in_turn(self) -> list[Place]:
        """The roles advance in step, so that both old and new weights have both. A generation worker is the last."""
        progress = {
            place: (index + 1) / len(self._crew.of(role))
            for role in ROLES
            for index, place in enumerate(self._crew.of(role))
        }
        return sorted(progress, key=progress.__getitem__)

    def _find(self, worker: str) -> Place:
        for place in self._crew.places:
            if place.name == worker:
                return place
        raise NotFound(f"{worker} has left the cluster")

    def _spare(self, worker: str) -> Place:
        """An orchestrator has checked this, but another change may have come between."""
        if self._crew.of("generation") == [place := self._find(worker)]:
            raise last_generation_worker(worker)
        return place
