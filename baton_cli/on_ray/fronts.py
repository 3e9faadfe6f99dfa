"""The orchestrators of a cluster: started on one port, kept running, and told who the workers are."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError

from baton.config.schema import Config
from baton.errors import BatonError
from baton.protocol import WILDCARDS
from baton_cli.on_ray import placement
from baton_cli.on_ray.actors import GREETING_S, OrchestratorActor, Roster, Secrets, post_mortem, started
from orchestrator.peers import Seat

log = logging.getLogger(__name__)

POLL_S = 0.5
SILENCE_S = 10.0
RETRY_S = 2.0


@dataclass(eq=False)
class Front:
    seat: Seat
    ip: str
    actor: Any = None
    serving: bool = False
    address: str = ""
    silences_s: dict[str, float] = field(default_factory=dict)


class Fronts:
    def __init__(self, config: Config, secrets: Secrets) -> None:
        self.config = config
        self._secrets = secrets
        self._roster = Roster([], {}, rolling=False)
        self._keepers: list[asyncio.Task[None]] = []
        ips = [ray.util.get_node_ip_address()]
        if config.hostname in WILDCARDS:  # Any other address is this node's alone.
            ips += sorted({node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]} - {*ips})
        count = config.num_orchestrators
        self._fronts = [Front(Seat(index, count), ips[index % len(ips)]) for index in range(count)]

    async def start(self) -> None:
        """They listen in turn, since the first settles the port."""
        for front in self._fronts:
            self._create(front)
        for front in self._fronts:
            await self._start(front)
        self._keepers = [asyncio.create_task(self._keep(front)) for front in self._fronts]

    async def publish(self, roster: Roster) -> None:
        self._roster = roster
        peers = {front.seat.name: front.address for front in self._fronts if front.serving}
        await self._ask_all(lambda actor: actor.follow.remote(roster, peers), SILENCE_S)

    async def greeting(self, worker: str) -> str:
        return max(await self._ask_all(lambda actor: actor.greeting.remote(worker), GREETING_S + SILENCE_S), default="")

    async def problem(self) -> str:
        return max(await self._ask_all(lambda actor: actor.problem.remote(), SILENCE_S), default="")

    def silence_s(self, address: str) -> float:
        """For how long no orchestrator has heard from a worker."""
        return min((front.silences_s.get(address, 0) for front in self._fronts if front.serving), default=0)

    async def finish(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await self._ask_all(lambda actor: actor.finish.remote(), self.config.shutdown_timeout_s + SILENCE_S)
        for front in self._fronts:
            if front.actor:
                ray.kill(front.actor)

    async def _ask_all(self, call: Callable[[Any], Any], timeout_s: float) -> list[Any]:
        """One that does not answer is left to its keeper, and its replacement is told everything."""
        calls = (asyncio.wait_for(call(front.actor), timeout_s) for front in self._fronts if front.serving)
        answers = await asyncio.gather(*calls, return_exceptions=True)
        return [answer for answer in answers if not isinstance(answer, BaseException)]

    def _create(self, front: Front) -> None:
        front.actor = placement.create(OrchestratorActor, placement.on_node(front.ip), self._secrets)

    async def _start(self, front: Front) -> None:
        name, supervisor = front.seat.name, ray.get_runtime_context().current_actor
        await placement.landed(name, front.actor, placement.on_node(front.ip), self.config.placement_wait_s)
        seat = front.seat._replace(joins_port=any(each.serving and each.ip == front.ip for each in self._fronts))
        port, front.address = await started(name, front.actor, front.actor.start.remote(self.config, seat, supervisor))
        self.config = self.config.model_copy(update={"port": port})
        front.serving, front.silences_s = True, {}
        await self.publish(self._roster)

    async def _keep(self, front: Front) -> None:
        while True:
            try:
                while True:
                    await asyncio.sleep(POLL_S)
                    front.silences_s = await asyncio.wait_for(front.actor.silences_s.remote(), SILENCE_S)
            except (RayError, TimeoutError) as error:
                reason = await post_mortem(front.actor, error) or f"it was silent for {SILENCE_S:g} s"
                log.warning("%s is being replaced: %s", front.seat.name, reason)
            front.serving = False
            await self.publish(self._roster)
            while not front.serving:
                ray.kill(front.actor)
                self._create(front)
                try:
                    await self._start(front)
                except BatonError as error:
                    log.error("%s; trying again", error)
                    await asyncio.sleep(RETRY_S)
