"""What each worker asks of Ray, and what to say when it cannot be had."""

import asyncio
import math
import socket
from typing import Any

import ray

from baton.build import build_id
from baton.config.schema import ROLES, Config, RoleName
from baton.errors import BatonError, ConfigError
from baton.protocol import WILDCARDS, split_address
from baton_cli.on_ray.actors import Site, started
from orchestrator.api.access import is_loopback

PROCESS_START_S = 20.0
BUSY_HOST_S = 120.0

Resources = dict[str, float]


class NoRoom(BatonError):
    """The cluster lacks the resources or the memory for one more process."""


def gpu_share(config: Config, workers: int, gpus: int) -> float:
    """A whole GPU each if there are enough. Otherwise equal fractions, rounded down as Ray counts them."""
    if config.device == "cuda" and not gpus:
        raise ConfigError("device is cuda, but no GPU was found; check the driver, or set device: cpu")
    return 0 if config.device in ("cpu", "simulated") or not gpus else math.floor(1e4 / math.ceil(workers / gpus)) / 1e4


def demand(config: Config, role: RoleName, cluster: Resources) -> Resources:
    """One worker's. Unless the config names its share, the GPUs are divided among as many workers as there may be."""
    asked = dict(config.servers(role).resources)
    if "GPU" not in asked:
        ranks = {each: config.servers(each).tensor_parallel_size for each in ROLES}
        in_all = sum(config.servers(each).num_instances * ranks[each] for each in ROLES)
        share = gpu_share(
            config, config.autoscaling.max_workers if config.autoscaling else in_all, int(cluster.get("GPU", 0))
        )
        asked["GPU"] = ranks[role] if share and ranks[role] > 1 else share  # NCCL gives each rank a GPU of its own.
    return {name: amount for name, amount in asked.items() if amount}


def shortfall(config: Config, cluster: Resources) -> str:
    """What the config's workers together need and the cluster does not have."""
    needed: Resources = {}
    for role in ROLES:
        for name, amount in demand(config, role, cluster).items():
            needed[name] = needed.get(name, 0) + amount * config.servers(role).num_instances
    return lacking(needed, cluster)


def lacking(needed: Resources, there: Resources) -> str:
    short = [name for name, amount in needed.items() if amount > there.get(name, 0) + 1e-6]
    return " and ".join(f"{needed[name]:g} of {name}, and there is {there.get(name, 0):g}" for name in short)


def on_node(ip: str) -> Resources:
    return {f"node:{ip}": 0.001}


def named_host(url: str) -> str:
    """The address of the machine that an entry of `urls` names; empty if it leaves that open."""
    if not url or is_loopback(host := split_address(url)[0]) or host in WILDCARDS:
        return ""
    try:
        return socket.gethostbyname(host)
    except OSError as error:
        raise ConfigError(f"urls names the host {host}, which cannot be found: {error.strerror}") from None


def create(kind: type, resources: Resources, *arguments: object) -> Any:
    custom = {name: amount for name, amount in resources.items() if name not in ("CPU", "GPU", "memory")}
    options = {"num_cpus": resources.get("CPU", 0), "num_gpus": resources.get("GPU", 0), "resources": custom}
    remote: Any = ray.remote(kind)
    return remote.options(**options, memory=resources.get("memory"), scheduling_strategy="SPREAD").remote(*arguments)


async def landed(name: str, actor: Any, resources: Resources, wait_s: float) -> Site:
    """Waits for Ray to place the actor, and refuses a node that runs other code than this one."""
    landing = asyncio.ensure_future(started(name, actor, actor.site.remote()))
    try:
        await asyncio.wait([landing], timeout=wait_s)
        if not landing.done() and not lacking(resources, ray.cluster_resources()):
            await asyncio.wait([landing], timeout=PROCESS_START_S)  # It may have its place, and be slow to start.
        if not landing.done() and not lacking(resources, ray.available_resources()):
            await asyncio.wait([landing], timeout=BUSY_HOST_S)  # Nothing is lacking, so the host may be busy.
        if not landing.done():
            missing = lacking(resources, ray.available_resources())
            need = f"{missing} free" if missing else f"all of {resources} on one"
            if not resources:
                raise BatonError(f"Ray has not started a process for {name}; is the host overloaded?")
            raise NoRoom(f"{name} found no node in {wait_s:g} s (placement_wait_s): it needs {need}")
        site: Site = landing.result()
    finally:
        landing.cancel()
    if site.ip != ray.util.get_node_ip_address() and site.build != build_id():
        raise BatonError(
            f"{site.host} ({site.ip}) runs a stale build of Baton, {site.build}, and the head runs {build_id()}; "
            "install the same checkout on both, as `ray up` does"
        )
    return site
