"""The Ray that hosts a cluster: one that is running, or a private one on loopback that contacts nothing."""

import contextlib
import functools
import logging
import os
import secrets
import signal
import site
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from baton.errors import BatonError
from baton.protocol import split_address
from baton_cli.on_ray.janitor import tended_folder

NAMESPACE, SUPERVISOR, WATCHMAN = "baton", "supervisor", "watchman"
OBJECT_STORE_BYTES = 80 << 20
"""About the least that Ray takes; nothing of ours passes through it."""

SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DEDUP_LOGS": "0", "RAY_COLOR_PREFIX": "0"}
EMBEDDED_SETTINGS = {
    "RAY_AUTH_MODE": "token",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this makes the node's address loopback.
    "RAY_worker_niceness": "0",  # Ray would run a server at the priority of a batch job.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_ROTATION_MAX_BYTES": str(50 << 20),
    "RAY_ROTATION_BACKUP_COUNT": "3",
}


@contextlib.contextmanager
def embedded_ray(*, counts_cpus: bool) -> Iterator[None]:
    """Workers share the cores among themselves, and Ray keeps an idle process for each CPU that it counts."""
    os.environ.update(SETTINGS | EMBEDDED_SETTINGS)
    os.environ.update(RAY_AUTH_TOKEN=secrets.token_hex(32), PYTHONUSERBASE=site.getuserbase())
    from ray._private import services

    # A signal to the launcher's process group must not reach Ray, which has to outlast the requests in flight.
    services.ConsolePopen = functools.partial(subprocess.Popen, process_group=0)  # type: ignore[assignment, misc]
    home = str(Path.home())
    with tended_folder() as folder:
        # Ray asks cloud metadata servers where it is running, unless a file in its home tells it.
        (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ["HOME"] = str(folder)
        with _connected(
            address="local",
            num_cpus=None if counts_cpus else 0,
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            runtime_env={"env_vars": {"HOME": home}},
            _temp_dir=str(folder),
        ):
            os.environ["HOME"] = home
            yield


@contextlib.contextmanager
def running_ray(address: str) -> Iterator[None]:
    os.environ.update(SETTINGS)
    from ray._private.services import canonicalize_bootstrap_address
    from ray.exceptions import AuthenticationError

    with contextlib.ExitStack() as stack:
        try:
            found = canonicalize_bootstrap_address(address) or ""
            socket.create_connection(split_address(found), timeout=10).close()  # Ray itself would try for minutes.
            stack.enter_context(_connected(address=found))
        except AuthenticationError:
            raise BatonError(f"the Ray cluster at {found} needs its token, in ~/.ray/auth_token") from None
        except (OSError, ValueError):
            raise BatonError(
                f"no Ray cluster answers at {address}; run this on one of its nodes, after `ray up` or `ray start`"
            ) from None
        yield


@contextlib.contextmanager
def _connected(**options: Any) -> Iterator[None]:
    import ray  # Reads the settings as it is imported.

    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(namespace=NAMESPACE, logging_level=logging.ERROR, **options)
        signal.signal(signal.SIGTERM, on_sigterm)
        yield
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):  # A second signal must not cut the cleaning up short.
            signal.signal(number, signal.SIG_IGN)
        ray.shutdown()
