"""Waits for the machines of a `ray up` file. Ray sets them up in the background, and would leave one out in silence."""

import socket
import time
from pathlib import Path

import yaml

from baton.errors import BatonError
from baton_cli.on_ray.runtime import running_ray
from baton_cli.terminal import say

SSH_PORT = 22
UNREACHABLE_S = 20.0
INSTALLING_S = 1200.0
MONITOR_LOG = "/tmp/ray/session_latest/logs/monitor.out"


def await_nodes(cluster_file: Path) -> None:
    hosts = yaml.safe_load(cluster_file.read_bytes())["provider"].get("worker_ips", [])
    with running_ray("auto"):
        import ray

        say(f"Waiting for {', '.join(hosts) or 'no other node'}")
        began_s = time.monotonic()
        answered_s = dict.fromkeys(hosts, began_s)
        while answered_s:
            joined = {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
            for host in list(answered_s):
                if (ip := _knock(host)) in joined:
                    say(f"{host} has joined")
                    del answered_s[host]
                elif time.monotonic() - began_s > INSTALLING_S:
                    raise BatonError(f"{host} has not joined in {INSTALLING_S:g} s; see {MONITOR_LOG} on the head")
                elif ip:
                    answered_s[host] = time.monotonic()
                elif time.monotonic() - answered_s[host] > UNREACHABLE_S:
                    raise BatonError(
                        f"{host} cannot be reached by SSH from the head; mend it, or remove it from worker_ips"
                    )
            time.sleep(1)


def _knock(host: str) -> str | None:
    """Its address, if its SSH port is open."""
    try:
        with socket.create_connection((host, SSH_PORT), timeout=3) as connection:
            return str(connection.getpeername()[0])
    except OSError:
        return None
