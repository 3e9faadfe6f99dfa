"""Running one process of a cluster, and what all the ways of serving share."""

import asyncio
import contextlib
import json
import os
import shlex
import signal
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import uvloop

from baton import keys
from baton.checkpoint import Checkpoint
from baton.config.schema import ROLES, Config, RoleName
from baton.errors import ConfigError
from baton.protocol import HEARTBEAT_S, WILDCARDS, join_address
from baton_cli.terminal import say, stage, start_logging
from ctx_worker.role import ContextRole
from gen_worker.role import GenerationRole
from orchestrator.api.access import needed_variables
from worker_engine.role import Role

if TYPE_CHECKING:
    from worker_engine.worker import Worker


class Terminated(KeyboardInterrupt):
    """SIGTERM, after which work in flight is finished. Ctrl-C, or a second signal, does not wait."""


def serve_worker(config: Config, role: RoleName, host: str, port: int) -> None:
    with until_stopped(config):
        with stage(f"Loading {config.model}"):
            worker = start_worker(config, role, host, port, _shared_token())
        with contextlib.closing(worker):
            with contextlib.suppress(Terminated):
                say(f"The {role} worker is listening on {worker.address}", "green")
                while True:  # A signal that lands on another thread is handled only when this one wakes.
                    time.sleep(HEARTBEAT_S)
            worker.standing.drain(config.shutdown_timeout_s)


def start_worker(config: Config, role: RoleName, host: str, port: int, token: str, gpu_share: float = 1.0) -> "Worker":
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from worker_engine.worker import Worker

    policy = config.generation_servers.scheduler_config.capacity_scheduler_policy
    roles: dict[str, Role] = {"context": ContextRole(), "generation": GenerationRole(policy)}
    return Worker(config, roles[role], roles, host=host, port=port, token=token, gpu_share=gpu_share)


def serve_orchestrator(config: Config) -> None:
    from orchestrator.link import Member
    from orchestrator.server import run_orchestrator

    async def serve() -> None:
        async with run_orchestrator(config, _shared_token()) as orchestrator:
            await orchestrator.fleet.muster(
                Member(f"{role}-{index}", role, address)
                for role in ROLES
                for index, address in enumerate(config.servers(role).urls)
            )
            loop, terminated = asyncio.get_running_loop(), asyncio.Event()
            loop.add_signal_handler(signal.SIGTERM, terminated.set)
            announce(config, orchestrator.port)
            await terminated.wait()
            loop.add_signal_handler(signal.SIGTERM, _interrupt, signal.SIGINT)
            await orchestrator.finish()

    if not config.generation_servers.urls:
        raise ConfigError("generation_servers.urls is empty; list the workers there, or let `baton serve` start them")
    if config.num_orchestrators > 1 or config.autoscaling:
        raise ConfigError("num_orchestrators and autoscaling start processes, which only `baton serve` can do")
    with until_stopped(config):
        uvloop.run(serve())


@contextlib.contextmanager
def until_stopped(config: Config) -> Iterator[None]:
    """Ctrl-C, SIGTERM and a closed terminal all unwind the same way, and are a normal end."""
    if config.device == "simulated":
        say("note: the device is simulated, so no model runs, and the answers are arbitrary words", "yellow")
    start_logging()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number == signal.SIGINT or signal.getsignal(number) is not signal.SIG_IGN:  # Respects nohup.
            signal.signal(number, _interrupt)
    with contextlib.suppress(KeyboardInterrupt):
        yield


def announce(config: Config, port: int) -> None:
    host = "localhost" if config.hostname in WILDCARDS else config.hostname
    url = f"{'https' if config.ssl_certfile else 'http'}://{join_address(host, port)}"
    body = json.dumps({"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64})
    needed = needed_variables(config.hostname)
    for variable in needed:
        if not keys.given_keys(variable):
            say(f"{variable} is not set; a generated one is in {keys.key_file(variable)}")
    authorization = f' -H "Authorization: Bearer ${keys.API_KEY}"' if keys.API_KEY in needed else ""
    say(f"Serving {config.model_names[0]} at {url}, which a browser can open too", "bold green")
    if Checkpoint.fetch(config, weights=False).is_whisper:
        say(f"  curl {url}/v1/audio/transcriptions{authorization} -F file=@recording.mp3")
        return
    say(f"  baton chat --url {url}")
    say(f"  curl {url}/v1/chat/completions{authorization} -d {shlex.quote(body)}")


def _interrupt(number: int, *_: object) -> None:
    raise Terminated if number == signal.SIGTERM else KeyboardInterrupt


def _shared_token() -> str:
    token = keys.cluster_token()
    if not keys.given_keys(keys.CLUSTER_TOKEN):
        say(
            f"note: {keys.CLUSTER_TOKEN} is not set, so the one in {keys.key_file(keys.CLUSTER_TOKEN)} is used",
            "yellow",
        )
    return token
