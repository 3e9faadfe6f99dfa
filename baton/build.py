"""Tells one installation's code from another's, where the version number would not."""

import functools
import hashlib
from pathlib import Path

PACKAGES = "baton", "baton_cli", "ctx_worker", "gen_worker", "kvtransfer", "orchestrator", "worker_engine"


@functools.cache
def build_id() -> str:
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(path for package in PACKAGES for path in (root / package).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
