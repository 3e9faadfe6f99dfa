"""A private Ray for one `baton serve`: on loopback, behind its own token, and contacting nothing."""

import contextlib
import logging
import os
import secrets
import signal
import site
from collections.abc import Iterator
from pathlib import Path

from baton_cli.janitor import tended_folder

OBJECT_STORE_BYTES = 80 << 20
"""About the least that Ray takes; nothing of ours passes through it."""

SETTINGS = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this makes the node's address loopback.
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
    "RAY_worker_niceness": "0",  # Ray would run a server at the priority of a batch job.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}


@contextlib.contextmanager
def embedded_ray() -> Iterator[None]:
    os.environ.update(SETTINGS, RAY_AUTH_TOKEN=secrets.token_hex(32), PYTHONUSERBASE=site.getuserbase())
    import ray  # Reads the settings as it is imported.

    home, on_sigterm = str(Path.home()), signal.getsignal(signal.SIGTERM)
    with tended_folder() as folder:
        # Ray asks cloud metadata servers where it is running, unless a file in its home tells it.
        (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ["HOME"] = str(folder)
        try:
            ray.init(
                address="local",
                num_cpus=0,  # Workers share the cores among themselves.
                object_store_memory=OBJECT_STORE_BYTES,
                include_dashboard=False,
                logging_level=logging.ERROR,
                runtime_env={"env_vars": {"HOME": home}},
                _temp_dir=str(folder),
            )
            os.environ["HOME"] = home
            signal.signal(signal.SIGTERM, on_sigterm)
            yield
        finally:
            for number in (signal.SIGINT, signal.SIGTERM):  # A second signal must not cut the cleaning up short.
                signal.signal(number, signal.SIG_IGN)
            ray.shutdown()
