"""A whole orchestrator, put together and listening."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

from baton import garbage
from baton.checkpoint import Checkpoint
from baton.config.schema import Config
from baton.errors import BatonError, ConfigError, Unavailable
from baton.protocol import join_address
from orchestrator.api.access import Access
from orchestrator.api.app import UNDER_WAY, create_app
from orchestrator.api.inference import Inference
from orchestrator.autoscaler import autoscale
from orchestrator.changes import Changes, Supervise
from orchestrator.fleet import Fleet
from orchestrator.grammar_check import GrammarCheck
from orchestrator.intake import Intake
from orchestrator.metrics import Metrics
from orchestrator.overview import Overview
from orchestrator.peers import Peers, Seat
from orchestrator.prompts import Prompts
from orchestrator.relay import Track
from orchestrator.request_log import RequestLog

BACKLOG = 4096
LAST_WORDS_S = 1.0


@dataclass(frozen=True)
class Orchestrator:
    config: Config
    fleet: Fleet
    peers: Peers
    overview: Overview
    runner: web.AppRunner
    port: int

    async def finish(self) -> None:
        """Takes no more requests, and waits for those in flight. At the deadline, they end with an error."""
        self.fleet.stopping = True
        for site in self.runner.sites:
            await site.stop()
        limit_s = self.config.shutdown_timeout_s
        await self._wait_for_requests(limit_s)
        self.fleet.give_up(Unavailable(f"the server is stopping, and shutdown_timeout_s ({limit_s:g}) has passed"))
        await self._wait_for_requests(LAST_WORDS_S)

    async def _wait_for_requests(self, timeout_s: float) -> None:
        if under_way := self.runner.app[UNDER_WAY]:
            await asyncio.wait(under_way, timeout=timeout_s)


@contextlib.asynccontextmanager
async def run_orchestrator(
    config: Config, token: str, seat: Seat | None = None, supervise: Supervise | None = None
) -> AsyncIterator[Orchestrator]:
    """It starts with no workers; the caller enrols them in its fleet."""
    seat, checkpoint = seat or Seat(), Checkpoint.fetch(config, weights=False)
    prompts, metrics = Prompts(config, checkpoint), Metrics()
    async with contextlib.AsyncExitStack() as stack:
        fleet, check_grammar = Fleet(config, token, checkpoint.tokenizer_digest, metrics), GrammarCheck(checkpoint)
        peers, track = Peers(seat.name if seat.of > 1 else "", token), Track(config, fleet, metrics)
        request_log = stack.enter_context(contextlib.closing(RequestLog(_log_path(config, seat), metrics)))
        for part in (check_grammar, fleet, peers):
            stack.push_async_callback(part.close)

        inference = Inference(track, prompts, Intake(config, checkpoint, prompts), check_grammar, request_log)
        overview, changes = Overview(track, request_log, peers), Changes(fleet, token, supervise)
        app = create_app(inference, overview, changes, Access(config.hostname))
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=LAST_WORDS_S)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await _listen(runner, config, seat)

        stack.callback(asyncio.create_task(overview.pulse.keep()).cancel)
        if seat.number == 0:
            stack.callback(asyncio.create_task(autoscale(config, fleet, overview, changes)).cancel)
        garbage.settle()
        yield Orchestrator(config, fleet, peers, overview, runner, runner.addresses[0][1])


async def _listen(runner: web.AppRunner, config: Config, seat: Seat) -> None:
    host, port, tls = config.hostname, config.port, _tls(config)
    try:
        if seat.of > 1 and not seat.joins_port:  # A port that can be shared would be shared with another cluster too.
            async with await asyncio.get_running_loop().create_server(asyncio.Protocol, host, port) as probe:
                port = probe.sockets[0].getsockname()[1]
        await web.TCPSite(runner, host, port, ssl_context=tls, backlog=BACKLOG, reuse_port=seat.of > 1).start()
    except OSError as error:
        raise BatonError(f"cannot listen on {join_address(host, port)}: {error.strerror}") from None


def _tls(config: Config) -> ssl.SSLContext | None:
    if not config.ssl_certfile:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    files = [Path(name).expanduser() for name in (config.ssl_certfile, config.ssl_keyfile) if name]
    try:
        context.load_cert_chain(files[0], files[-1], password="")  # Or OpenSSL would wait for one to be typed.
    except OSError as error:
        problem = "they must be a PEM certificate and its own key, with no passphrase"
        raise ConfigError(
            f"cannot serve TLS from {' and '.join(map(str, files))}: "
            f"{problem if isinstance(error, ssl.SSLError) else error.strerror}"
        ) from None
    return context


def _log_path(config: Config, seat: Seat) -> Path | None:
    """A file each, since two processes cannot rotate one."""
    path = Path(config.request_log).expanduser() if config.request_log else None
    return path.with_stem(f"{path.stem}-{seat.number}") if path and seat.number else path
