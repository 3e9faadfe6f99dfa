"""`make bench`: the README's table. Starts Baton with its defaults, and measures it beside a server that is running.

The arguments are that server's URL, and then any for `baton bench`.
"""

import subprocess
import sys

from benchmarks.cluster import serving
from tests.test_baton_cli.launch import BATON

if __name__ == "__main__":
    peer, *options = sys.argv[1:]
    with serving() as launch:
        sys.exit(subprocess.call([*BATON, "bench", "--url", launch.api().url, "--url", peer, *options]))
