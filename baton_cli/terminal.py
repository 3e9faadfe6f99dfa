"""How the commands speak. Text from a model, a server or a file is shown as text, never as markup or escapes."""

import contextlib
import logging
import re

from rich.console import Console
from rich.text import Text

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def plain(text: str) -> str:
    """Without the control characters that would let it drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


def say(text: str, style: str = "") -> None:
    console.print(plain(text), style=style)


def stage(doing: str) -> contextlib.AbstractContextManager[object]:
    if console.is_terminal:
        return console.status(Text(plain(doing)))
    say(doing)
    return contextlib.nullcontext()


def start_logging() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    for package in ("baton_cli", "orchestrator", "worker_engine"):
        logging.getLogger(package).setLevel(logging.INFO)
