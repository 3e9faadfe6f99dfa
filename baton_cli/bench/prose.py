"""Passages of real prose, cut to a length in tokens."""

import random
import re
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from baton.checkpoint import Checkpoint
from baton.config.schema import Config
from baton.errors import BatonError, ConfigError
from baton_cli.terminal import say

CHARS_PER_TOKEN = 4.4


class Prose:
    def __init__(self, path: Path | None, model: str) -> None:
        try:
            text = path.read_text(encoding="utf-8-sig") if path else _python_manual()
        except (OSError, UnicodeError) as error:
            raise BatonError(f"cannot read {path}: {error}") from None
        self._words = text.split()
        if len(self._words) < 1000:
            raise BatonError(f"{path} has {len(self._words)} words; distinct prompts need at least 1,000")
        self._tokenizer = None
        try:
            self._tokenizer = Tokenizer.from_str(Checkpoint.fetch(Config(model=model), weights=False).tokenizer_json)
        except ConfigError:
            say(f"note: no tokenizer for {model}, so prompt lengths are estimates; name one with --tokenizer", "yellow")

    def passage(self, tokens: int, chance: random.Random, label: str = "") -> str:
        """It starts at a random word, so no two share a prefix that a server could cache."""
        start = chance.randrange(len(self._words))
        text = label + " ".join(self._words[(start + index) % len(self._words)] for index in range(tokens))
        if self._tokenizer is None:
            return text[: int(tokens * CHARS_PER_TOKEN)]
        return text[: max(len(label), self._tokenizer.encode(text, add_special_tokens=False).offsets[tokens - 1][1])]


def _python_manual() -> str:
    """The paragraphs of the language reference that comes with Python, without its code and tables."""
    paragraphs = dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    return " ".join(each for each in paragraphs if re.match(r"[A-Z]", each) and not re.search(r"[=*|-]{3}", each))
