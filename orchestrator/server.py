"""A whole orchestrator, put together and listening."""

import contextlib
import gc
from collections.abc import AsyncIterator
from typing import NamedTuple

from aiohttp import web

from baton.checkpoint import Checkpoint
from baton.config.schema import Config
from baton.errors import BatonError
from baton.protocol import join_address
from orchestrator.api.access import Access
from orchestrator.api.app import create_app
from orchestrator.api.inference import Inference
from orchestrator.fleet import Fleet
from orchestrator.grammar_check import GrammarCheck
from orchestrator.intake import Intake
from orchestrator.metrics import Metrics
from orchestrator.prompts import Prompts
from orchestrator.relay import Track
from orchestrator.request_log import RequestLog

BACKLOG = 4096
SHUTDOWN_S = 1.0


class Orchestrator(NamedTuple):
    fleet: Fleet
    port: int


@contextlib.asynccontextmanager
async def run_orchestrator(config: Config, token: str) -> AsyncIterator[Orchestrator]:
    """It starts with no workers; the caller enrols them in its fleet."""
    checkpoint = Checkpoint.fetch(config, weights=False)
    prompts, metrics = Prompts(config, checkpoint), Metrics()
    fleet = Fleet(config, token, checkpoint.tokenizer_digest, metrics)
    inference = Inference(
        Track(config, fleet, metrics),
        prompts,
        Intake(checkpoint, prompts),
        GrammarCheck(checkpoint),
        RequestLog(config.request_log),
    )
    app = create_app(inference, Access(config.hostname))
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=SHUTDOWN_S)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, config.hostname, config.port, backlog=BACKLOG).start()
        except OSError as error:
            raise BatonError(
                f"cannot listen on {join_address(config.hostname, config.port)}: {error.strerror}"
            ) from None
        gc.freeze()
        yield Orchestrator(fleet, runner.addresses[0][1])
    finally:
        await runner.cleanup()
        await fleet.close()
        await inference.check_grammar.close()
        inference.request_log.close()
