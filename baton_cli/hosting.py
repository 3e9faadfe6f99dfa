"""Starting the processes of a cluster: all of them on Ray, or one at a time without it."""

import asyncio
import contextlib
import json
import os
import secrets
import shlex
import signal
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import uvloop

from baton import keys
from baton.checkpoint import Checkpoint
from baton.config.schema import ROLES, Config, RoleName
from baton.errors import ConfigError
from baton.protocol import join_address
from baton_cli.terminal import console, say, start_logging
from ctx_worker.role import ContextRole
from gen_worker.role import GenerationRole
from orchestrator.api.access import needed_variables
from worker_engine.models.spec import DecoderSpec

if TYPE_CHECKING:
    from worker_engine.worker import Worker


def serve_on_ray(config: Config) -> None:
    with _until_stopped(config):
        # What cannot be served is refused before the weights are downloaded.
        with console.status(f"Fetching {config.model}"):
            description = Checkpoint.fetch(config, weights=False)
        for role in ROLES:
            DecoderSpec.from_config(description.config, config.servers(role).max_seq_len)
        checkpoint = Checkpoint.fetch(config, weights=True)
        # Every process reads the very files that were fetched here, even if the hub's revision moves on.
        pinned = config.model_copy(
            update={"model": str(checkpoint.folder.absolute()), "served_model_name": config.model_names}
        )

        from baton_cli.embedded_ray import embedded_ray

        with contextlib.ExitStack() as stack:
            with _stage("Starting Ray"):
                stack.enter_context(embedded_ray())
            asyncio.run(_supervise(pinned))


async def _supervise(config: Config) -> None:
    from baton_cli.supervisor import Supervisor

    supervisor = Supervisor(config, next(iter(keys.given_keys(keys.CLUSTER_TOKEN)), secrets.token_urlsafe(32)))
    with _stage("Loading the model (a first start also compiles the kernels)"):
        port = await supervisor.start()
    _announce(config, port)
    await supervisor.keep_alive()


def serve_worker(config: Config, role: RoleName, host: str, port: int) -> None:
    with _until_stopped(config):
        with _stage(f"Loading {config.model}"):
            worker = start_worker(config, role, host, port, _shared_token())
        say(f"The {role} worker is listening on {worker.address}", "green")
        with contextlib.closing(worker):
            threading.Event().wait()


def start_worker(config: Config, role: RoleName, host: str, port: int, token: str, gpu_share: float = 1.0) -> "Worker":
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from worker_engine.worker import Worker

    policy = config.generation_servers.scheduler_config.capacity_scheduler_policy
    chosen = ContextRole() if role == "context" else GenerationRole(policy)
    return Worker(config, chosen, host=host, port=port, token=token, gpu_share=gpu_share)


def serve_orchestrator(config: Config) -> None:
    from orchestrator.link import Member
    from orchestrator.server import run_orchestrator

    async def serve() -> None:
        async with run_orchestrator(config, _shared_token()) as orchestrator:
            for role in ROLES:
                for index, address in enumerate(config.servers(role).urls):
                    await orchestrator.fleet.enrol(Member(f"{role}-{index}", role, address))
            _announce(config, orchestrator.port)
            await asyncio.Event().wait()

    if not config.generation_servers.urls:
        raise ConfigError("generation_servers.urls is empty; list the workers there, or let `baton serve` start them")
    with _until_stopped(config):
        uvloop.run(serve())


def _refuse_unimplemented(config: Config) -> None:
    """`baton check` knows these settings, but they cannot be served."""
    for setting, is_set in {
        "device: simulated": config.device == "simulated",
        "num_orchestrators above 1": config.num_orchestrators > 1,
        "tensor_parallel_size above 1": any(config.servers(role).tensor_parallel_size > 1 for role in ROLES),
    }.items():
        if is_set:
            raise ConfigError(f"{setting} is not implemented; remove it from the config")


@contextlib.contextmanager
def _until_stopped(config: Config) -> Iterator[None]:
    """Ctrl-C, SIGTERM and a closed terminal all unwind the same way, and are a normal end."""
    _refuse_unimplemented(config)
    start_logging()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number == signal.SIGINT or signal.getsignal(number) is not signal.SIG_IGN:  # Respects nohup.
            signal.signal(number, _interrupt)
    with contextlib.suppress(KeyboardInterrupt):
        yield


def _interrupt(*_: object) -> None:
    raise KeyboardInterrupt


def _stage(doing: str) -> contextlib.AbstractContextManager[object]:
    if console.is_terminal:
        return console.status(doing)
    say(doing)
    return contextlib.nullcontext()


def _shared_token() -> str:
    token = keys.cluster_token()
    if not keys.given_keys(keys.CLUSTER_TOKEN):
        say(
            f"note: {keys.CLUSTER_TOKEN} is not set, so the one in {keys.key_file(keys.CLUSTER_TOKEN)} is used",
            "yellow",
        )
    return token


def _announce(config: Config, port: int) -> None:
    url = f"http://{join_address('localhost' if config.hostname in ('0.0.0.0', '::') else config.hostname, port)}"
    body = json.dumps({"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64})
    authorization = ""
    for variable in needed_variables(config.hostname):
        authorization = f' -H "Authorization: Bearer ${keys.API_KEY}"'
        if not keys.given_keys(variable):
            say(f"{variable} is not set; a generated one is in {keys.key_file(variable)}")
    say(f"Serving {config.model_names[0]} at {url}", "bold green")
    say(f"  baton chat --url {url}")
    say(f"  curl {url}/v1/chat/completions{authorization} -d {shlex.quote(body)}")
