"""Baton through HTTP: an orchestrator, and one generation worker that prefills for itself."""

import contextlib
import random
import secrets
import statistics
from collections.abc import Iterator
from pathlib import Path

import uvloop

from baton import keys
from baton_cli.bench.prose import Prose
from baton_cli.bench.workloads import Client
from baton_cli.server import connect
from benchmarks.gpu.subject import Load, write_config
from tests.cluster import free_port, wait_until
from tests.test_baton_cli.launch import Launched


@contextlib.contextmanager
def serving(folder: Path, quantization: str | None) -> Iterator[str]:
    port, env = free_port(), {keys.CLUSTER_TOKEN: secrets.token_hex(16)}
    workers = {"context_servers": {"num_instances": 0}, "generation_servers": {"urls": [f"localhost:{port}"]}}
    config = write_config(folder, quantization, port=0, **workers)
    with (
        Launched(folder / "worker.log", "worker", "generation", "-c", config, "--port", port, env=env) as worker,
        Launched(folder / "orchestrator.log", "orchestrator", "-c", config, env=env) as orchestrator,
    ):
        worker.wait_for("is listening")
        wait_until((api := orchestrator.api()).healthy)
        yield api.url


def measure(url: str, load: Load) -> float:
    """A short run first, so that no kernel is compiled in the timed one. One user's figure is the median of three."""

    async def run() -> float:
        async with connect(url) as server:
            prose, figures = Prose(None, server.model), []
            for each in [load._replace(tokens_out=min(8, load.tokens_out)), *[load] * (1 if load.users > 1 else 3)]:
                client = Client(server, prose, random.Random())
                total_s = await client.users(each.users, 1, each.tokens_in, each.tokens_out)
                figures.append(each.figure(client.timings[0].ttft_s, total_s))
            return statistics.median(figures[1:])

    return uvloop.run(run())
