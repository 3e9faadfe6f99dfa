"""Where Baton keeps its own files, by the XDG convention."""

import os
from pathlib import Path

from baton.errors import BatonError


def cache_folder() -> Path:
    """For what can be made again, such as compiled kernels."""
    return _private_folder("XDG_CACHE_HOME", ".cache")


def state_folder() -> Path:
    """For what must survive a restart, such as generated keys."""
    return _private_folder("XDG_STATE_HOME", ".local/state")


def _private_folder(variable: str, default: str) -> Path:
    folder = Path(os.environ.get(variable) or Path.home() / default) / "baton"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise BatonError(f"cannot make {folder}: {error.strerror}; set {variable} to a writable folder") from None
    return folder
