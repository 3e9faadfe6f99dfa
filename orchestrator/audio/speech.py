"""A Whisper model's own language of tokens: how it is asked, and how it marks time."""

from dataclasses import dataclass
from hashlib import sha256
from typing import Literal, NamedTuple, Self

from baton import worker_pb2 as pb
from baton.checkpoint import Checkpoint
from baton.errors import BadRequest, ConfigError
from orchestrator.audio.languages import CODES
from orchestrator.prompts import Prompt
from orchestrator.text.tokenizer import Tokenizer

Task = Literal["transcribe", "translate"]


class Phrase(NamedTuple):
    """Times are in ticks from the window's start."""

    start: int
    stop: int | None
    """None if the model left it open."""
    tokens: list[int]


@dataclass(frozen=True)
class Speech:
    tokenizer: Tokenizer
    window_ticks: int
    longest_context: int
    languages: dict[str, int]
    """Tokens by code; none if it knows only English."""
    suppressed: list[int]
    suppressed_first: list[int]

    @classmethod
    def of(cls, checkpoint: Checkpoint, tokenizer: Tokenizer) -> Self | None:
        """None for a model that does not hear."""
        if not checkpoint.is_whisper:
            return None
        if "<|notimestamps|>" not in tokenizer.added:
            raise ConfigError(f"{checkpoint.folder} holds no tokenizer.json with Whisper's special tokens")
        settings = checkpoint.config | checkpoint.generation_config
        languages = {code: token for code in CODES.values() if (token := tokenizer.added.get(f"<|{code}|>"))}
        return cls(
            tokenizer,
            window_ticks=settings["max_source_positions"],
            longest_context=settings["max_target_positions"] // 2 - 1,
            languages=languages if settings.get("is_multilingual", True) else {},
            suppressed=settings.get("suppress_tokens") or [],
            suppressed_first=settings.get("begin_suppress_tokens") or [],
        )

    def token(self, name: str) -> int:
        return self.tokenizer.added[f"<|{name}|>"]

    @property
    def no_speech(self) -> int:
        return self.token("nospeech" if "<|nospeech|>" in self.tokenizer.added else "nocaptions")

    @property
    def first_timestamp(self) -> int:
        return self.token("notimestamps") + 1

    def language(self, given: str, task: Task) -> str | None:
        """The code for a code, a locale or an English name. None if it is to be detected."""
        if not self.languages and task == "translate":
            raise BadRequest("this model knows only English, and cannot translate", param="model")
        name = given.strip().lower()
        code = CODES.get(name) or name.replace("_", "-").partition("-")[0]
        if code in ("", "auto"):
            return None if self.languages else "en"
        if code not in (known := self.languages or ["en"]):
            raise BadRequest(f"language {given!r} is not one of this model's: {', '.join(known)}", param="language")
        return code

    def context(self, text: str) -> list[int]:
        """The end of a client's `prompt`, in which nothing counts as a special token."""
        text = text.strip()[-self.longest_context * self.tokenizer.longest_token_chars :].replace("<|", "< |")
        tokens = self.tokenizer.encode(" " + text, add_special_tokens=False)[-self.longest_context :]
        return [self.token("startofprev"), *tokens] if text else []

    def orders(self, language: str, task: Task, *, timed: bool) -> list[int]:
        """What follows the start of the transcript."""
        names = [language, task] if self.languages else []
        return [self.token(name) for name in (names if timed else [*names, "notimestamps"])]

    def prompt(self, sound: memoryview, block_size: int, context: list[int], orders: list[int]) -> Prompt:
        """Whole blocks stand for the sound, so that no block has both cross- and self-attention KV."""
        medium = pb.Medium(digest=sha256(sound).digest(), stop=-(-self.window_ticks // block_size) * block_size)
        tokens = [*[0] * medium.stop, *context, self.token("startoftranscript"), *orders]
        return Prompt(tokens, self.tokenizer, media=[medium], files={medium.digest: sound})

    def rules(self, *, timed: bool) -> pb.SpeechRules:
        return pb.SpeechRules(
            suppressed=self.suppressed,
            suppressed_first=self.suppressed_first,
            end_of_text=self.token("endoftext"),
            first_timestamp=self.first_timestamp if timed else 0,
        )

    def phrases(self, tokens: list[int], *, timed: bool) -> list[Phrase]:
        phrases, start, words = [], 0, list[int]()
        for token in tokens:
            if token < self.token("endoftext"):
                words.append(token)
            elif timed and (tick := token - self.first_timestamp) >= 0:
                phrases += [Phrase(start, tick, words)] if words else []
                start, words = tick, []
        return [*phrases, Phrase(start, None, words)] if words else phrases
