"""The Ray actors. Each only houses what also runs without Ray; no request, token or block passes through."""

import asyncio
import contextlib
import threading
import time

from baton.config.schema import Config, RoleName
from baton.protocol import split_address
from baton_cli.hosting import start_worker
from baton_cli.terminal import start_logging
from orchestrator.link import Member
from orchestrator.server import run_orchestrator


class WorkerActor:
    def start(self, config: Config, role: RoleName, address: str, token: str, gpu_share: float) -> str:
        start_logging()
        self._worker = start_worker(config, role, *split_address(address), token, gpu_share)
        return self._worker.address

    def live(self) -> None:
        """Ends only with the process."""
        threading.Event().wait()


class OrchestratorActor:
    async def start(self, config: Config, token: str) -> int:
        start_logging()
        self._stack = contextlib.AsyncExitStack()
        self._fleet, port = await self._stack.enter_async_context(run_orchestrator(config, token))
        return port

    async def enrol(self, member: Member) -> str:
        """Returns once the worker has answered: with nothing, or with why it is refused."""
        await self._fleet.enrol(member)
        link = self._fleet.links[member.name]
        while link.state == "connecting" and time.monotonic() - link.heard_s < 10:
            await asyncio.sleep(0.02)
        return "" if link.state == "ready" else link.problem

    async def problem(self) -> str:
        return self._fleet.problem()

    async def silences_s(self) -> dict[str, float]:
        """By address, for the workers that the orchestrator has given up on."""
        return {
            link.address: time.monotonic() - link.heard_s
            for link in self._fleet.links.values()
            if link.state != "ready"
        }
