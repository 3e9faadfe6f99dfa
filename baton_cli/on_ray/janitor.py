"""Cleans up after the launcher, however it ends.

When the launcher is killed, Ray's agents linger for minutes and its folder stays. So a small process waits for a
pipe from the launcher to close, and then removes the folder and every process that inherited the launcher's mark.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

MARK = "BATON_LAUNCH_FOLDER"


@contextlib.contextmanager
def tended_folder() -> Iterator[Path]:
    """A temporary folder. Neither it nor any process started meanwhile outlives the block."""
    folder = tempfile.mkdtemp(prefix="baton-", dir="/tmp")  # $TMPDIR may be too deep for the sockets that Ray makes.
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, folder], stdin=subprocess.PIPE, start_new_session=True
    ):
        os.environ.update({MARK: folder, "SPT_NOENV": "1"})  # Or Ray would erase the mark as it renames a process.
        yield Path(folder)


def _clean_up(folder: str) -> None:
    while marked := [
        each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get(MARK) == folder
    ]:
        for process in marked:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(marked, timeout=0.05)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sys.stdin.read()
    _clean_up(sys.argv[1])
