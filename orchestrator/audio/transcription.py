"""One recording's way through the cluster: a record for each window, a few at a time, read back in order."""

import math
import zlib
from collections import deque
from collections.abc import AsyncIterator
from typing import Annotated, NamedTuple

from pydantic import Field

from baton.errors import BadRequest
from baton.record import Record, Sequence
from orchestrator.answer import Answer
from orchestrator.audio.recording import TICK_S, Recording
from orchestrator.audio.speech import Phrase, Speech, Task
from orchestrator.choice import Choice, Reading
from orchestrator.fleet import Capacity
from orchestrator.intake import Question
from orchestrator.prompts import Prompt
from orchestrator.records import Records
from orchestrator.schemas import Decoding, Label, Temperature

WINDOWS_AT_ONCE = 8
RETRY_TEMPERATURES = 0.2, 0.4, 0.6, 0.8, 1.0
NO_SPEECH_ABOVE, UNSURE_BELOW = 0.6, -1.0
"""A window has no words if the model thinks so, and is also unsure of those that it wrote."""
STEADY_NO_SPEECH_ABOVE = 0.2
"""Less doubt is enough if the sound never swells or fades, as hiss and hum do not."""
LONG_RECORDING_BEAMS = 5
UNHEARD_TICKS = 50
"""So much speech after a window's last timestamp is listened to again."""
SEAM_TICKS = 15
"""How far from a timestamp the pause that it means may lie."""


class Listening(Decoding):
    language: Label = ""
    prompt: str = ""
    temperature: Temperature = 0
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    """For each window."""

    @property
    def wants_sequences(self) -> bool:
        return self.n > 1 or self.return_token_ids or self.return_generation_logits


class Segment(NamedTuple):
    """In the terms of OpenAI's `verbose_json`."""

    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class Attempt(NamedTuple):
    ticks: range
    temperature: float
    choices: list[Choice]


class Transcription:
    def __init__(
        self, request: Listening, task: Task, recording: Recording, speech: Speech, records: Records, capacity: Capacity
    ) -> None:
        """Refuses what cannot be done, so that nothing is refused once a stream has begun."""
        self.language = speech.language(request.language, task)
        self.sequences: list[Sequence] = []
        """The latest window's choices."""
        self._request, self._task, self._recording = request, task, recording
        self._speech, self._records, self._capacity = speech, records, capacity
        self._context = speech.context(request.prompt)
        self._fits_a_window = len(recording.whole) <= speech.window_ticks
        if request.wants_sequences and not self._fits_a_window:
            problem = f"n, token ids and logits are for one window of at most {speech.window_ticks * TICK_S:g} s"
            raise BadRequest(f"{problem}, and file has {recording.duration_s:.1f} s", param="file")
        is_undecided = not request.temperature and "use_beam_search" not in request.model_fields_set
        if is_undecided and not self._fits_a_window and capacity.pool >= LONG_RECORDING_BEAMS * capacity.max_seq_len:
            # A window that is full of speech is where greedy decoding slips most.
            self._request = request.model_copy(update={"use_beam_search": True, "best_of": LONG_RECORDING_BEAMS})
        self._timed = False
        self._open(range(1), "en", request.temperature)

    async def segments(self, answer: Answer, *, timed: bool) -> AsyncIterator[list[Segment]]:
        """Yields whenever a read of the answer returns. Unless `timed`, a short clip is one segment."""
        recording, self._timed = self._recording, timed or not self._fits_a_window
        as_it_is = not self._timed and not recording.is_silent(recording.whole)
        windows = deque([recording.whole] if as_it_is else recording.windows(self._speech.window_ticks))
        if windows and not self.language:
            async for _ in self._detect_language(answer, windows[0]):
                yield []
        attempts: deque[Attempt] = deque()
        while windows or attempts:
            while windows and len(attempts) < WINDOWS_AT_ONCE:
                attempts.append(self._attempt(answer, windows.popleft(), self._request.temperature))
            if not answer.has_read(attempts[0].choices):
                await answer.read()
                yield []
                continue
            segments, again = self._judge(attempts.popleft())
            if again:
                attempts.appendleft(self._attempt(answer, *again))
            yield segments

    async def _detect_language(self, answer: Answer, ticks: range) -> AsyncIterator[None]:
        """The likeliest first token that is a language. It leaves the window's KV cached for what comes next."""
        codes = {token: code for code, token in self._speech.languages.items()}
        request = Decoding(temperature=0, cache_salt=self._request.cache_salt, priority=self._request.priority)
        prompt = self._speech.prompt(self._recording.sound(ticks), self._capacity.block_size, [], [])
        record = self._records.open(request, prompt, "file", self._capacity, max_tokens=1)
        record.sampling.logit_bias.update(dict.fromkeys(codes, 1e4))
        choices = self._ask(answer, prompt, record, n=1)
        while not answer.has_read(choices):
            await answer.read()
            yield None
        self.language = codes.get(choices[0].sequence.tokens[0], "en")

    def _attempt(self, answer: Answer, ticks: range, temperature: float) -> Attempt:
        prompt, record = self._open(ticks, str(self.language), temperature)
        return Attempt(ticks, temperature, self._ask(answer, prompt, record, self._request.n))

    def _open(self, ticks: range, language: str, temperature: float) -> tuple[Prompt, Record]:
        speech, request = self._speech, self._request
        if temperature != request.temperature:  # A retry is seeded, so that the same file gives the same text.
            changes = {"temperature": temperature, "use_beam_search": False, "seed": request.seed or 0}
            request = request.model_copy(update=changes)
        orders = speech.orders(language, self._task, timed=self._timed)
        prompt = speech.prompt(self._recording.sound(ticks), self._capacity.block_size, self._context, orders)
        record = self._records.open(request, prompt, "file", self._capacity, request.max_tokens, trim=True)
        sampling = record.sampling
        sampling.speech.CopyFrom(speech.rules(timed=self._timed))
        # Whether there is speech at all shows in what the model expects after the start of the transcript.
        sampling.top_logprobs, sampling.scored_from = 0, len(prompt.tokens) - len(orders) - 1
        sampling.watched_tokens.append(speech.no_speech)
        return prompt, record

    def _ask(self, answer: Answer, prompt: Prompt, record: Record, n: int) -> list[Choice]:
        return answer.ask(Question([prompt], [record], n, "", self._capacity.block_size, Reading(prompt.tokenizer)))

    def _judge(self, attempt: Attempt) -> tuple[list[Segment], tuple[range, float] | None]:
        """What is settled, and any ticks to try next, with their temperature."""
        request, ticks = self._request, attempt.ticks
        self.sequences = [choice.sequence for choice in attempt.choices if choice.exists]
        best = self.sequences[0]
        logprob = sum(score.logprob for score in best.scores[-len(best.tokens) :]) / len(best.tokens)
        no_speech = math.exp(best.scores[0].top_logprobs[-1])
        is_hiss = no_speech > STEADY_NO_SPEECH_ABOVE and self._recording.is_steady(ticks)
        if is_hiss or (no_speech > NO_SPEECH_ABOVE and logprob < UNSURE_BELOW):
            return [], None
        is_looping = best.finish_reason == "length" and not (request.max_tokens or request.wants_sequences)
        if is_looping and (hotter := [each for each in RETRY_TEMPERATURES if each > attempt.temperature]):
            return [], (ticks, hotter[0])

        phrases = self._speech.phrases(best.tokens, timed=self._timed)
        if unheard := None if request.wants_sequences else self._unheard(ticks, phrases):
            phrases = [phrase for phrase in phrases if phrase.stop is not None]
        texts = [self._speech.tokenizer.decode(phrase.tokens) for phrase in phrases]
        spelled = "".join(texts).encode()
        measures = attempt.temperature, logprob, len(spelled) / len(zlib.compress(spelled)), no_speech
        segments = [
            Segment(
                2 * ticks.start,
                self._time_s(ticks, phrase.start),
                self._time_s(ticks, phrase.stop),
                text,
                phrase.tokens,
                *measures,
            )
            for phrase, text in zip(phrases, texts, strict=True)
            if text.strip()
        ]
        return segments, (unheard, request.temperature) if unheard else None

    def _unheard(self, ticks: range, phrases: list[Phrase]) -> range | None:
        """The window's end, if the model stopped while there was still speech."""
        heard = max((phrase.stop or 0 for phrase in phrases), default=0)
        if heard <= SEAM_TICKS or self._recording.count_loud(ticks[heard:], beside=ticks[:heard]) < UNHEARD_TICKS:
            return None
        return range(self._recording.pause(ticks[heard] - SEAM_TICKS, ticks[heard] + SEAM_TICKS), ticks.stop)

    def _time_s(self, ticks: range, tick: int | None) -> float:
        within = len(ticks) if tick is None else min(tick, len(ticks))
        return round(min((ticks.start + within) * TICK_S, self._recording.duration_s), 3)
