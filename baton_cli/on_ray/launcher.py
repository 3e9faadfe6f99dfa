"""`baton serve` and `baton stop`. Ray is imported only once its settings are in the environment."""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable
from typing import Any

import huggingface_hub

from baton import keys
from baton.checkpoint import Checkpoint
from baton.config.schema import ROLES, Config
from baton.errors import BatonError, ConfigError
from baton_cli.hosting import Terminated, announce, until_stopped
from baton_cli.on_ray import weights
from baton_cli.on_ray.runtime import SUPERVISOR, WATCHMAN, embedded_ray, running_ray
from baton_cli.terminal import say, stage
from orchestrator.api.access import needed_variables

STOPPING_MARGIN_S = 10.0
EMBEDDED_WAIT_S = 20.0
"""No node will join an embedded Ray, so there is little to wait for."""


def serve(config: Config, address: str | None, *, detach: bool) -> None:
    if detach and not address:
        raise ConfigError("--detach needs a Ray cluster that outlives this command; add --address auto")
    with until_stopped(config), contextlib.ExitStack() as stack:
        with stage(f"Fetching {config.model}"):
            config = weights.pinned(config)
        if not address:  # Here the download shows its progress. On a Ray cluster, each node fetches for itself.
            Checkpoint.fetch(config, weights=True)
        secrets = _secrets(config)
        with stage("Joining Ray" if address else "Starting Ray"):
            counts_cpus = any("CPU" in config.servers(role).resources for role in ROLES)
            stack.enter_context(running_ray(address) if address else embedded_ray(counts_cpus=counts_cpus))
        if not address:
            _refuse_oversized(config)
            config = config.model_copy(update={"placement_wait_s": min(config.placement_wait_s, EMBEDDED_WAIT_S)})
        _supervise(config, secrets, detach=detach)


def stop(address: str) -> None:
    with running_ray(address):
        _dismiss(WATCHMAN)
        if not (supervisor := _find(SUPERVISOR)):
            say("Baton is not serving on this Ray cluster")
            return
        with stage("Finishing the requests in flight"):
            _result(supervisor.stop.remote())
        _dismiss(SUPERVISOR)
        say("Stopped", "green")


def _supervise(config: Config, secrets: dict[str, str], *, detach: bool) -> None:
    from baton_cli.on_ray.watchman import Watch, hire_watchman

    if _find(SUPERVISOR) or _find(WATCHMAN):
        raise BatonError("Baton is already serving on this Ray cluster; change it while it runs, or `baton stop` it")
    watch = Watch(config, secrets, detached=detach)
    with contextlib.ExitStack() as stack:
        if detach:  # Otherwise it ends with this process.
            stack.callback(_dismiss, SUPERVISOR)
        with stage("Loading the model (a first start also compiles the kernels)"):
            _result(watch.start())
        if detach:
            _result(hire_watchman(watch.config, secrets).ready.remote())
        stack.pop_all()
    try:
        announce(config, watch.config.port)
        if not detach:
            asyncio.run(watch.keep())
    except Terminated:
        say(f"Finishing the requests in flight, for at most {config.shutdown_timeout_s:g} s")
        with contextlib.suppress(BatonError, TimeoutError):  # The signal may have reached Ray's processes too.
            if watch.supervisor:
                _result(watch.supervisor.stop.remote(), config.shutdown_timeout_s + STOPPING_MARGIN_S)


def _result(call: Awaitable[Any], timeout_s: float | None = None) -> Any:
    """Waits in Python, where a signal is heard at once."""
    from ray.exceptions import RayError

    from baton_cli.on_ray.actors import exit_reason, plainly

    try:
        return asyncio.run(asyncio.wait_for(plainly(call), timeout_s))
    except RayError as error:
        raise BatonError(f"the supervisor was lost: {exit_reason(error)}") from None


def _find(name: str) -> Any:
    import ray

    with contextlib.suppress(ValueError):
        return ray.get_actor(name)
    return None


def _dismiss(name: str) -> None:
    import ray

    if actor := _find(name):
        ray.kill(actor)


def _refuse_oversized(config: Config) -> None:
    import ray

    from baton_cli.on_ray.placement import shortfall

    if missing := shortfall(config, ray.cluster_resources()):
        raise ConfigError(f"the workers need {missing} on this machine; lower num_instances or resources")


def _secrets(config: Config) -> dict[str, str]:
    """Settled here, so that every node has the same ones, now and after any restart."""
    found = {variable: ",".join(keys.needed_keys(variable)) for variable in needed_variables(config.hostname)}
    found[keys.CLUSTER_TOKEN] = next(iter(keys.given_keys(keys.CLUSTER_TOKEN)), secrets.token_urlsafe(32))
    return found | ({keys.HUB_TOKEN: token} if (token := huggingface_hub.get_token()) else {})
