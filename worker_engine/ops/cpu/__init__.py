"""Batch-invariant Numba kernels: each output is summed in one order, whatever else is in the step.

Numba checks a cached function against its own file only, so the cache is kept in a folder named after all of them.
"""

import hashlib
from pathlib import Path

import numba

from baton.folders import cache_folder

_sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
numba.config.CACHE_DIR = str(cache_folder() / "kernels" / hashlib.sha256(_sources).hexdigest()[:16])
