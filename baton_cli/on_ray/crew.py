"""The workers of a cluster: started, kept running, replaced and retired.

Ray notices only the dead, and a frozen process is as useless. So each place has a keeper that replaces both.
"""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import time
from dataclasses import dataclass
from typing import Any

import ray

from baton import keys
from baton.config.schema import Config, RoleName
from baton.errors import BatonError, Conflict
from baton.protocol import split_address
from baton_cli.on_ray import placement
from baton_cli.on_ray.actors import Roster, Secrets, WorkerActor, post_mortem, started
from baton_cli.on_ray.fronts import POLL_S, RETRY_S, SILENCE_S, Fronts
from baton_cli.on_ray.placement import NoRoom, Resources
from orchestrator.changes import drain_worker
from orchestrator.link import Member

log = logging.getLogger(__name__)

GIB = 1 << 30


@dataclass(eq=False)
class Place:
    """Where one worker belongs, whichever process fills it."""

    name: str
    role: RoleName
    config: Config
    resources: Resources
    url: str = ""
    actor: Any = None
    address: str = ""
    """That of its last process, until another has started."""
    ip: str = ""
    memory_bytes: int = 0
    last_exit: str = ""
    keeper: asyncio.Task[None] | None = None


class Crew:
    def __init__(self, fronts: Fronts, secrets: Secrets) -> None:
        self.places: list[Place] = []
        self.rolling = False
        self._fronts = fronts
        self._secrets = secrets

    def of(self, role: RoleName) -> list[Place]:
        return [place for place in self.places if place.role == role]

    def open_place(self, role: RoleName, config: Config, url: str = "") -> Place:
        names = {place.name for place in self.places}
        name = next(name for index in itertools.count() if (name := f"{role}-{index}") not in names)
        resources = placement.demand(config, role, ray.cluster_resources())
        if ip := placement.named_host(url):
            resources |= placement.on_node(ip)
        self.places.append(place := Place(name, role, config, resources, url))
        return place

    async def publish(self) -> None:
        members = [Member(place.name, place.role, place.address) for place in self.places if place.address]
        await self._fronts.publish(Roster(members, {each.name: each.last_exit for each in self.places}, self.rolling))

    async def start(self, place: Place) -> None:
        place.actor = actor = placement.create(WorkerActor, place.resources, self._secrets)
        try:
            site = await placement.landed(place.name, actor, place.resources, place.config.placement_wait_s)
            port, gpu_share = split_address(place.url or ":0")[1], place.resources.get("GPU", 0)
            starting = actor.start.remote(place.config, place.role, site.ip, port, gpu_share)
            address, place.memory_bytes = await started(place.name, actor, starting)
            place.ip = site.ip
            self._refuse_crowding(place, site.host, site.memory_bytes)
            place.address = address
        except BaseException:
            self._kill(place)
            raise

    async def enrol(self, place: Place) -> None:
        """Returns once every orchestrator uses it. From then on it is kept running."""
        await self.publish()
        if problem := await self._fronts.greeting(place.name):
            raise BatonError(problem)
        place.keeper = asyncio.create_task(self._keep(place))

    async def add(self, role: RoleName, config: Config) -> str:
        place = self.open_place(role, config)
        try:
            await self.start(place)
            await self.enrol(place)
        except BatonError:
            await self.remove(place)
            raise
        return place.name

    async def remove(self, place: Place) -> None:
        await self._retire(place)
        self.places.remove(place)
        await self.publish()

    async def replace(self, old: Place, config: Config, reason: str) -> None:
        """The new process starts first if there is room for both. If it fails, the place goes on as it was."""
        new = dataclasses.replace(old, config=config, actor=None, address="", memory_bytes=0, keeper=None)
        if old.actor and not old.url and not placement.lacking(new.resources, ray.available_resources()):
            with contextlib.suppress(NoRoom):
                await self.start(new)
        try:
            if not new.actor:
                await self._retire(old)
                await self.start(new)
            new.last_exit = reason
            self.places[self.places.index(old)] = new
            if old.actor:
                old.name += "-old"
                self.places.append(old)
            await self.enrol(new)
        except BatonError:
            self._kill(new)
            old.name = new.name
            self.places = list(dict.fromkeys(old if place is new else place for place in self.places))
            old.keeper = old.keeper or asyncio.create_task(self._keep(old))
            await self.publish()
            raise
        if old in self.places:
            await self.remove(old)

    def disband(self) -> None:
        for place in self.places:
            if place.keeper:
                place.keeper.cancel()
            self._kill(place)

    async def _retire(self, place: Place) -> None:
        keeper, place.keeper = place.keeper, None
        if keeper:
            keeper.cancel()
            await asyncio.wait([keeper])
        if keeper and place.actor:
            draining = asyncio.create_task(drain_worker(place.name, place.address, keys.cluster_token()))
            dying = asyncio.create_task(self._until_lost(place))
            await asyncio.wait([draining, dying], return_when=asyncio.FIRST_COMPLETED)
            for task in (draining, dying):
                task.cancel()
                with contextlib.suppress(asyncio.CancelledError, Conflict):  # One that does not answer holds nothing.
                    await task
        self._kill(place)

    async def _keep(self, place: Place) -> None:
        while True:
            if place.actor:
                place.last_exit = await self._until_lost(place)
                log.warning("%s is being replaced: %s", place.name, place.last_exit)
                self._kill(place)
                await self.publish()
            try:
                await self.start(place)
                await self.publish()
            except BatonError as error:
                log.error("%s; trying again", error)
                await asyncio.sleep(RETRY_S)

    async def _until_lost(self, place: Place) -> str:
        life, since_s = asyncio.gather(place.actor.live.remote(), return_exceptions=True), time.monotonic()
        while min(self._fronts.silence_s(place.address), time.monotonic() - since_s) < SILENCE_S:
            await asyncio.wait([life], timeout=POLL_S)
            if life.done():
                return await post_mortem(place.actor, life.result()[0])
        return f"it was silent for {SILENCE_S:g} s: frozen, or on a node that was cut off"

    def _kill(self, place: Place) -> None:
        if place.actor:
            ray.kill(place.actor)
        place.actor, place.memory_bytes = None, 0

    def _refuse_crowding(self, new: Place, host: str, limit_bytes: int) -> None:
        """Pools take memory only as they fill, so the kill would come long after the start."""
        there = [each for each in dict.fromkeys([*self.places, new]) if each.ip == new.ip and each.memory_bytes]
        if (needed := sum(each.memory_bytes for each in there)) > limit_bytes:
            sizes = ", ".join(f"{each.name} {each.memory_bytes / GIB:,.1f}" for each in there)
            raise NoRoom(
                f"with full pools, the workers on {host} would take {needed / GIB:,.1f} GiB ({sizes}), and Ray kills "
                f"processes there at {limit_bytes / GIB:,.1f} GiB; lower kv_cache_config.max_tokens or host_cache_size"
            )
