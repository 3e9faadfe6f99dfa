"""Guesses at a sequence's next tokens, so that one step can check several.

A guess is kept only if it equals the token that is drawn anyway, so drafting never changes an answer.
"""

from dataclasses import dataclass

from baton.chain import Chain

NGRAM_SIZES = 4, 3, 2
SEARCHED_TOKENS = 8192
MISSES_BEFORE_PAUSE = 4
LONGEST_PAUSE_STEPS = 32


@dataclass
class NgramDrafter:
    """Guesses that what followed the last few tokens before will follow them again. It backs off when it misses."""

    _text: str = ""  # A character for each recent token, so that `str.rfind` can do the searching.
    _seen: int = 0
    _length: int = 2
    _misses: int = 0
    _pause_steps: int = 0

    def propose(self, chain: Chain, limit: int) -> list[int]:
        if self._pause_steps:
            self._pause_steps -= 1
            return []
        new = chain.tokens(max(self._seen, chain.known - SEARCHED_TOKENS), chain.known)
        self._text = text = (self._text + "".join(map(chr, new)))[-SEARCHED_TOKENS:]
        self._seen = chain.known
        for size in NGRAM_SIZES:
            if (at := text.rfind(text[-size:], 0, -1)) >= 0:
                sequel, count = text[at + size :], min(limit, self._length)
                return [ord(sequel[index % len(sequel)]) for index in range(count)]  # A short sequel is a loop.
        return []

    def learn(self, accepted: int) -> None:
        self._length = 2 * accepted + 1
        self._misses = 0 if accepted else self._misses + 1
        if self._misses >= MISSES_BEFORE_PAUSE:
            self._pause_steps = min(2 ** (self._misses - MISSES_BEFORE_PAUSE), LONGEST_PAUSE_STEPS)
