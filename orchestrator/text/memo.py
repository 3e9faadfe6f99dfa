"""Tokens and block keys of rendered conversations, so that a next turn pays only for what is new.

A tokenizer splits text at its special tokens before it does anything else, so the pieces between them tokenise
alone just as they do together. Each piece is remembered under the pieces before it.
"""

import itertools
import re
import threading
from array import array
from collections import OrderedDict
from typing import NamedTuple

from baton.block_keys import BlockKey, block_keys, root_key
from orchestrator.text.tokenizer import Tokenizer

REMEMBERED_TOKENS = 4_000_000
PIECE_OVERHEAD_TOKENS = 32

Place = tuple[object, str]
"""What comes before a piece, and its text."""


class Piece(NamedTuple):
    serial: object
    tokens: "array[int]"
    keys: list[BlockKey]
    """Of the blocks that it completes."""


class PromptMemo:
    def __init__(self, tokenizer: Tokenizer, template_text: str) -> None:
        """Text is cut before those special tokens that `template_text` mentions."""
        markers = [re.escape(token) for token in tokenizer.firm_boundaries(template_text)]
        self._cuts = re.compile("|".join(markers) or "(?!)")
        self._tokenizer = tokenizer
        self._pieces: OrderedDict[Place, Piece] = OrderedDict()
        self._weight = 0
        self._serials = itertools.count()
        self._lock = threading.Lock()

    def encode(self, text: str, cache_salt: str, block_size: int) -> tuple["array[int]", list[BlockKey]]:
        cuts = [0, *(marker.start() for marker in self._cuts.finditer(text)), len(text)]
        texts = [text[start:stop] for start, stop in itertools.pairwise(cuts)]
        tokens, keys = array("I"), [root_key(cache_salt)]
        path: list[tuple[Place, Piece]] = []
        before: object = cache_salt, block_size
        while len(path) < len(texts) and (piece := self._pieces.get(place := (before, texts[len(path)]))):
            tokens += piece.tokens
            keys += piece.keys
            path.append((place, piece))
            before = piece.serial
        for new, own in zip(texts[len(path) :], self._tokenizer.encode_each(texts[len(path) :]), strict=True):
            tokens.extend(own)
            piece = Piece(
                next(self._serials),
                array("I", own),
                block_keys(keys[-1], tokens[(len(keys) - 1) * block_size :], block_size),
            )
            keys += piece.keys
            path.append(((before, new), piece))
            before = piece.serial
        self._keep(path)
        return tokens, keys[1:]

    def _keep(self, path: list[tuple[Place, Piece]]) -> None:
        """The head is touched last, so that it is forgotten last."""
        with self._lock:
            for place, piece in reversed(path):
                if self._pieces.pop(place, None) is None:
                    self._weight += len(piece.tokens) + PIECE_OVERHEAD_TOKENS
                self._pieces[place] = piece
            while self._weight > REMEMBERED_TOKENS:
                self._weight -= len(self._pieces.popitem(last=False)[1].tokens) + PIECE_OVERHEAD_TOKENS
