"""Grammars, compiled by llguidance. The orchestrator compiles one to check it, and each worker to enforce it."""

import contextlib
import copy
import functools
from typing import Self

import orjson
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from baton.checkpoint import Checkpoint

CACHED_GRAMMARS = 128
# Each optional property is a few items, so the defaults would stop at a schema of some hundreds, in mid-answer.
LIMITS = LLParserLimits(max_items_in_row=100_000, step_max_items=1_000_000)


class GrammarError(Exception):
    """The grammar is invalid, unsupported or over budget."""


class Grammar:
    """A matcher that catches up with whatever tokens it is shown, so it cannot miss one, wherever it was built."""

    def __init__(self, start: LLMatcher, eos_tokens: list[int]) -> None:
        self._start = start
        self._eos_tokens = eos_tokens
        self._matcher, self._consumed, self._ended = start.deep_copy(), list[int](), False

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._matcher, twin._consumed = self._matcher.deep_copy(), self._consumed.copy()
        return twin

    def allowed(self, tokens: list[int]) -> bytes:
        """A bit for each token that may follow `tokens`."""
        self._follow(tokens)
        mask = self._matcher.compute_bitmask()
        _raise_error_of(self._matcher)
        return sum(1 << token for token in set(self._eos_tokens)).to_bytes(len(mask), "little") if self._ended else mask

    def forced(self, tokens: list[int]) -> list[int]:
        """The usual tokens of whatever text must follow."""
        self._follow(tokens)
        return [] if self._ended else self._matcher.compute_ff_tokens()

    def _follow(self, tokens: list[int]) -> None:
        if tokens[: len(self._consumed)] != self._consumed:  # It had drawn ahead, or was following another beam.
            self._matcher, self._consumed, self._ended = self._start.deep_copy(), [], False
        for token in tokens[len(self._consumed) :]:
            self._ended = self._ended or token in self._eos_tokens  # Only `ignore_eos` goes on from there.
            if not self._ended:
                self._matcher.consume_token(token)
            self._consumed.append(token)


class GrammarCompiler:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._compile = functools.lru_cache(CACHED_GRAMMARS)(self._compile_anew)

    def compile(self, source: str) -> Grammar:
        """Can take a second or two, without the GIL."""
        return Grammar(self._compile(source), self.tokenizer.eos_tokens)

    def warm_up(self) -> None:
        with contextlib.suppress(GrammarError):  # Only a guided request needs to hear of it.
            _ = self.tokenizer

    @functools.cached_property
    def tokenizer(self) -> LLTokenizer:
        checkpoint = self._checkpoint
        if not checkpoint.eos_tokens:
            raise GrammarError("the model has no eos_token_id, so a guided answer could not end")
        try:
            return LLTokenizer(
                _with_known_decoder(checkpoint.tokenizer_json), checkpoint.vocab_size, checkpoint.eos_tokens
            )
        except ValueError as error:
            raise GrammarError(f"guided decoding does not support this model's tokenizer: {error}") from None

    def _compile_anew(self, source: str) -> LLMatcher:
        matcher = LLMatcher(self.tokenizer, source, log_level=0, limits=LIMITS)
        _raise_error_of(matcher)
        if warnings := matcher.get_grammar_warnings():  # Each names a constraint that would be ignored.
            raise GrammarError(warnings[0])
        matcher.compute_bitmask()
        _raise_error_of(matcher)
        return matcher


def _with_known_decoder(source: str) -> str:
    """llguidance reads only byte-level and byte-fallback tokenizers. One of plain pieces reads like the latter."""
    tokenizer = orjson.loads(source)
    if (tokenizer.get("decoder") or {}).get("type") not in ("Fuse", "Metaspace"):
        return source
    decoders = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}]
    return orjson.dumps(tokenizer | {"decoder": {"type": "Sequence", "decoders": decoders}}).decode()


def _raise_error_of(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise GrammarError(matcher.get_error().split("<state>")[0].strip()[:1000])
