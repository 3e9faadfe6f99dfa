"""The options that several commands take."""

from pathlib import Path
from typing import Annotated, Any

import typer

from baton.config.reader import read_config
from baton.config.schema import Config
from baton_cli.terminal import say

DEFAULT_URL = "http://localhost:8000"
ConfigFile = Annotated[Path | None, typer.Option("--config", "-c", help="A YAML config.", show_default=False)]
ModelName = Annotated[str | None, typer.Option(help="The model to ask for.", show_default="the server's first")]


def read(path: Path | None, **overrides: Any) -> Config:
    config, notes = read_config(path, **overrides)
    for note in notes:
        say(f"note: {note}", "yellow")
    return config
