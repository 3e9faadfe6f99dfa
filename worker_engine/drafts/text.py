"""Drafters that need no model."""

from worker_engine.batch import Chunk
from worker_engine.drafts.speculation import Drafter

NGRAM_SIZES = 8, 4, 3, 2, 1
BETTER_THAN_A_MODEL = 4
"""A match of so many tokens is."""
SEARCHED_TOKENS = 8192


class GrammarDrafter(Drafter):
    """Text that the grammar forces. It is still a guess, since the model may spell it in other tokens."""

    is_sure = True

    def propose(self, chunk: Chunk, limit: int) -> list[int]:
        job = chunk.job
        return job.constraints[0].forced(job.sequence.tokens)[:limit] if job.constraints else []


class NgramDrafter(Drafter):
    """Guesses that what followed the last few tokens before will follow them again: the further, the more match."""

    _text = ""  # A character for each recent token, so that `str.rfind` can do the searching.
    _seen = 0

    def __init__(self, shortest: int = 1) -> None:
        self._sizes = [size for size in NGRAM_SIZES if size >= shortest]

    def propose(self, chunk: Chunk, limit: int) -> list[int]:
        new = chunk.job.tokens(max(self._seen, chunk.stop - SEARCHED_TOKENS), chunk.stop)
        self._text = text = (self._text + "".join(map(chr, new)))[-SEARCHED_TOKENS:]
        self._seen = chunk.stop
        for size in self._sizes:
            if size < len(text) and (at := text.rfind(text[-size:], 0, -1)) >= 0:
                sequel, count = text[at + size :], min(limit, size + 1)
                return [ord(sequel[index % len(sequel)]) for index in range(count)]  # A short sequel is a loop.
        return []
