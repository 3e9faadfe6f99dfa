"""Secrets come from the environment, or else from a 0600 file that is generated once."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

from baton.folders import state_folder

CLUSTER_TOKEN = "BATON_CLUSTER_TOKEN"
API_KEY = "BATON_API_KEY"
METRICS_KEY = "BATON_METRICS_KEY"
ADMIN_KEY = "BATON_ADMIN_KEY"
HUB_TOKEN = "HF_TOKEN"


def key_file(variable: str) -> Path:
    return state_folder() / variable.removeprefix("BATON_").lower()


def given_keys(variable: str) -> list[str]:
    """The variable may list several, for rotation, separated by commas or spaces."""
    return os.environ.get(variable, "").replace(",", " ").split()


def known_keys(variable: str) -> list[str]:
    """Those given, or else the generated one if it exists."""
    path = key_file(variable)
    return given_keys(variable) or (path.read_text().split() if path.exists() else [])


def needed_keys(variable: str) -> list[str]:
    """Those known, generating one if there is none."""
    if not known_keys(variable):
        with tempfile.NamedTemporaryFile("w", dir=state_folder()) as draft, contextlib.suppress(FileExistsError):
            print(secrets.token_urlsafe(32), file=draft, flush=True)
            os.link(draft.name, key_file(variable))  # Of processes that start together, one wins, with a whole file.
    return known_keys(variable)


def cluster_token() -> str:
    return needed_keys(CLUSTER_TOKEN)[0]
