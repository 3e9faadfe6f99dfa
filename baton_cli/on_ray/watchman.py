"""Starts the cluster afresh if its supervisor is lost.

Ray could restart the supervisor by itself. But short of memory, Ray first kills the actors that it can restart, and
the whole cluster would go where one worker was enough.
"""

import asyncio
import logging
from typing import Any

import ray
from ray.exceptions import RayError

from baton.config.schema import Config
from baton.errors import BatonError
from baton_cli.on_ray.actors import Secrets, plainly, post_mortem
from baton_cli.on_ray.fronts import RETRY_S
from baton_cli.on_ray.placement import on_node
from baton_cli.on_ray.runtime import SUPERVISOR, WATCHMAN
from baton_cli.on_ray.supervisor import Supervisor
from baton_cli.terminal import start_logging

log = logging.getLogger(__name__)


class Watch:
    def __init__(self, config: Config, secrets: Secrets, *, detached: bool) -> None:
        self.config = config
        self.supervisor: Any = None
        self._secrets = secrets
        self._lifetime = "detached" if detached else None

    async def start(self, last_exit: str = "") -> None:
        """Returns once the cluster serves, which it may already."""
        if not self.supervisor:  # Unless it is detached, it ends with the handle that made it.
            hire = _here(Supervisor, name=SUPERVISOR, lifetime=self._lifetime).remote
            self.supervisor = await asyncio.to_thread(hire, self.config, self._secrets, last_exit)
        self.config = self.config.model_copy(update={"port": await plainly(self.supervisor.ready.remote())})

    async def keep(self) -> None:
        """Returns once the cluster has been stopped."""
        last_exit = ""
        while True:
            try:
                await self.start(last_exit)
                await self.supervisor.stopped.remote()
                return
            except RayError as error:
                last_exit = f"the supervisor was lost: {await post_mortem(self.supervisor, error)}"
                log.warning("%s; the whole cluster is being replaced", last_exit)
            except BatonError as error:
                log.error("%s; trying again", error)
            ray.kill(self.supervisor)
            self.supervisor = None
            await asyncio.sleep(RETRY_S)


class Watchman:
    """Keeps the watch once the launcher has left. Nothing ends with it, so Ray may kill and restart it."""

    def __init__(self, config: Config, secrets: Secrets) -> None:
        start_logging()
        self._watching = asyncio.ensure_future(Watch(config, secrets, detached=True).keep())

    async def ready(self) -> None:
        """Ray gives an actor an event loop only if it has such a method."""


def hire_watchman(config: Config, secrets: Secrets) -> Any:
    return _here(Watchman, name=WATCHMAN, lifetime="detached", max_restarts=-1).remote(config, secrets)


def _here(kind: type, **options: object) -> Any:
    remote: Any = ray.remote(kind)
    return remote.options(num_cpus=0, resources=on_node(ray.util.get_node_ip_address()), get_if_exists=True, **options)
