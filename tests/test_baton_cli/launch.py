"""Runs `baton` as a user would, and keeps track of every process that comes of it."""

import contextlib
import os
import secrets
import subprocess
import sys
from pathlib import Path

import psutil

from tests.cluster import Api, wait_until

ROOT = Path(__file__).parents[2]
BATON = [sys.executable, "-m", "baton_cli"]


def baton(*arguments, **options):
    return subprocess.run([*BATON, *map(str, arguments)], capture_output=True, text=True, timeout=200, **options)


class Launched(contextlib.AbstractContextManager):
    def __init__(self, log, *arguments, command=BATON, env=None, **options):
        self._mark, self._log = secrets.token_hex(8), log
        environment = os.environ | (env or {}) | {"BATON_TEST_LAUNCH": self._mark}
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [*command, *map(str, arguments)],
                stdout=output,
                stderr=output,
                env=environment,
                start_new_session=True,
                **options,
            )

    def __exit__(self, *_):
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    @property
    def output(self):
        return self._log.read_text()

    def processes(self):
        """Those alive that descend from it, orphans included."""
        everyone = psutil.process_iter(["environ", "cmdline"])
        return [each for each in everyone if (each.info["environ"] or {}).get("BATON_TEST_LAUNCH") == self._mark]

    def wait_for(self, text):
        wait_until(lambda: text in self.output or self.process.poll() is not None, timeout_s=200)
        assert text in self.output, self.output

    def api(self):
        self.wait_for("/v1/")
        return Api(self.output.partition("  curl ")[2].partition("/v1/")[0])


def serving(folder, settings, *arguments, **options):
    """`baton serve` on a free port, with these lines as its config."""
    (config := folder / "baton.yaml").write_text(f"port: 0\n{settings}")
    return Launched(folder / "log", "serve", "-c", config, *arguments, **options)
