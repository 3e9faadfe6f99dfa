"""Text to tokens and back."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar

from tokenizers import Tokenizer as Backend
from tokenizers import decoders

from baton.checkpoint import Checkpoint
from baton.errors import ConfigError

BROKEN = "\ufffd"
CONTEXT_TOKENS = 4
MAX_PENDING_TOKENS = 64
QUICK_CHARS = 8 << 10

_only_if_quick = ContextVar("only_if_quick", default=False)


class _Slow(Exception):
    pass


@contextlib.contextmanager
def given_up_if_slow() -> Iterator[None]:
    """The block is left as soon as it asks for a long text to be tokenised."""
    reset = _only_if_quick.set(True)
    try:
        with contextlib.suppress(_Slow):
            yield
    finally:
        _only_if_quick.reset(reset)


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Its pool spins, and requests have threads already.
        source = checkpoint.tokenizer_json
        try:
            self.backend = Backend.from_str(source)
        except Exception as error:  # The library raises nothing narrower.
            raise ConfigError(f"cannot read {checkpoint.folder / 'tokenizer.json'}: {error}") from None
        self.backend.no_truncation()
        self.backend.no_padding()
        self.added = {token.content: index for index, token in self.backend.get_added_tokens_decoder().items()}
        self.longest_token_chars = max(map(len, self.backend.get_vocab()))
        self._byte_level = "ByteLevel" in repr(self.backend.decoder)
        self.token_bytes = functools.cache(self._token_bytes)
        self.whole_text = {skip: functools.cache(functools.partial(self._whole_text, skip)) for skip in (False, True)}

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return self.encode_each([text], add_special_tokens=add_special_tokens)[0]

    def encode_each(self, texts: list[str], *, add_special_tokens: bool = False) -> list[list[int]]:
        """Lets go of the GIL."""
        if _only_if_quick.get() and sum(map(len, texts)) > QUICK_CHARS:
            raise _Slow
        return [each.ids for each in self.backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)]

    def firm_boundaries(self, text: str) -> list[str]:
        """The added tokens in `text` that start a token wherever they stand, and leave what precedes them alone."""

        def can_swallow(other: str, token: str) -> bool:
            return any(token.startswith(other[at:]) or other.startswith(token, at) for at in range(1, len(other)))

        return [
            token.content
            for token in self.backend.get_added_tokens_decoder().values()
            if token.content in text
            and not (token.normalized or token.lstrip or token.single_word or token.content[0].isspace())
            if not any(can_swallow(other, token.content) for other in self.added)
        ]

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return str(self.backend.decode(list(tokens), skip_special_tokens=skip_special_tokens)) if tokens else ""

    def _whole_text(self, skip_special_tokens: bool, token: int) -> str:
        """What the token adds after any whole character. Empty unless that is sure, and is whole characters too."""
        is_sure = isinstance(self.backend.decoder, decoders.ByteLevel)
        text = self.decode([token], skip_special_tokens=skip_special_tokens) if is_sure else ""
        return "" if BROKEN in text else text

    def _token_bytes(self, token: int) -> bytes:
        """What the token adds in the middle of a text, which may be part of a character."""
        piece: str = self.backend.id_to_token(token) or ""
        if piece in self.added:
            return piece.encode()
        if self._byte_level:
            return b"".join(_BYTE_OF.get(char) or char.encode() for char in piece)
        return bytes.fromhex(piece[3:5]) if re.fullmatch("<0x[0-9A-F]{2}>", piece) else piece.replace("▁", " ").encode()


class Detokenizer:
    """Gives out text a token at a time, and never half a character."""

    def __init__(
        self, tokenizer: Tokenizer, context: Sequence[int], *, skip_special_tokens: bool, shown: Mapping[int, str]
    ) -> None:
        """The text continues `context`, which decides its leading space. `shown` are special tokens not to skip."""
        self._tokenizer = tokenizer
        self._skip = skip_special_tokens
        self._shown = shown
        self._whole_text = tokenizer.whole_text[skip_special_tokens]
        self._pending: list[int] = []
        context = list(context[-CONTEXT_TOKENS:])
        whole = not tokenizer.decode(context, skip_special_tokens=skip_special_tokens).endswith(BROKEN)
        self._stream = decoders.DecodeStream(context if whole else [], skip_special_tokens)

    def feed(self, token: int) -> str:
        if token in self._shown:
            return self._restart() + self._shown[token]
        if not self._pending and (whole := self._whole_text(token)):
            return whole
        self._pending.append(token)
        try:
            text: str | None = self._stream.step(self._tokenizer.backend, token)
        except Exception:  # A stray byte has changed how text that was already given out decodes.
            return self._restart()
        if text is None:
            return self._restart() if len(self._pending) > MAX_PENDING_TOKENS else ""
        self._pending.clear()
        return text

    def finish(self) -> str:
        """What is left, without a character that the end has cut short."""
        return self._restart().rstrip(BROKEN)

    def _restart(self) -> str:
        pending, self._pending = self._pending, []
        self._stream = decoders.DecodeStream([], self._skip)
        return self._tokenizer.decode(pending, skip_special_tokens=self._skip)


# Byte-level BPE spells a printable Latin-1 byte as itself, and each other byte as the next code point from 256.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
_BYTE_OF = {chr(byte): bytes([byte]) for byte in _PRINTABLE} | {
    chr(256 + index): bytes([byte]) for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
