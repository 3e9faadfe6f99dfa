"""OpenAI's transcriptions and translations."""

import asyncio
import html
import io
import math
import re
import secrets
from collections.abc import AsyncIterator
from typing import Literal

from aiohttp import BodyPartReader, http_exceptions, web
from pydantic import Field

from baton.errors import BadRequest, TooLarge
from baton.record import Sequence
from orchestrator.answer import Answer
from orchestrator.api.inference import Inference, stream
from orchestrator.api.wire import event, json_response, logits_field, openai_error
from orchestrator.audio.decoding import decode
from orchestrator.audio.languages import NAMES
from orchestrator.audio.recording import Recording
from orchestrator.audio.speech import Speech, Task
from orchestrator.audio.transcription import Listening, Segment, Transcription
from orchestrator.text.template import Json

MAX_FILE_BYTES = 200 << 20
MAX_FIELD_BYTES = 1 << 20
MAX_FIELDS = 64
READ_BYTES = 1 << 18


class AudioRequest(Listening):
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["segment"]] = Field([], validation_alias="timestamp_granularities[]")


async def serve(inference: Inference, task: Task, http: web.Request) -> web.StreamResponse:
    with inference.answering(http) as answer:
        if not (speech := inference.intake.speech):
            raise BadRequest("this model takes no audio; serve a Whisper model", param="model")
        capacity = inference.track.fleet.capacity()
        fields, file = await _read_form(http)
        inference.model_of(fields)
        request = AudioRequest.parse(fields)
        _check_format(request)
        recording = await asyncio.to_thread(Recording, await decode(file))
        file.close()
        transcription = Transcription(request, task, recording, speech, inference.intake.records, capacity)
        answer.accept(f"transcr-{secrets.token_hex(16)}")
        news = transcription.segments(answer, timed=request.response_format not in ("json", "text"))
        if request.stream:
            return await stream(http, _events(news, answer), lambda error: event(openai_error(error)), answer)

        segments = [segment async for some in news for segment in some]
        if request.response_format in ("srt", "vtt"):
            return _subtitles(segments, request.response_format)
        if request.response_format == "text":
            return web.Response(text=_text(segments) + "\n")
        reply: Json = {"text": _text(segments), "usage": _usage(answer)}
        if request.response_format == "verbose_json":
            reply |= {
                "task": task,
                "language": NAMES["en" if task == "translate" else transcription.language or "en"],
                "duration": round(recording.duration_s, 3),
                "segments": [{"id": index, **segment._asdict()} for index, segment in enumerate(segments)],
                "usage": {"type": "duration", "seconds": math.ceil(recording.duration_s)},
            }
        if request.wants_sequences:
            reply |= await asyncio.to_thread(_sequences, transcription.sequences, request, speech)
        return json_response(reply)


def _check_format(request: AudioRequest) -> None:
    if request.stream and request.response_format not in ("json", "text"):
        raise BadRequest("stream needs the response_format json or text", param="stream")
    if request.wants_sequences and (request.stream or "json" not in request.response_format):
        raise BadRequest("n, token ids and logits need json or verbose_json, unstreamed", param="response_format")


async def _read_form(http: web.Request) -> tuple[Json, io.BytesIO]:
    """An empty field counts as absent."""
    if http.content_type != "multipart/form-data":
        raise BadRequest("the request must be multipart/form-data, with the audio as file")
    if (http.content_length or 0) > MAX_FILE_BYTES + MAX_FIELD_BYTES:
        raise TooLarge(f"file is larger than the limit of {MAX_FILE_BYTES:,} bytes", param="file")
    fields: Json = {}
    file, count = io.BytesIO(), 0
    try:
        async for part in await http.multipart():
            if (count := count + 1) > MAX_FIELDS or not isinstance(part, BodyPartReader):
                raise BadRequest(f"the form must have at most {MAX_FIELDS} fields, and no nested parts")
            if (name := str(part.name)) == "file":
                file = await _read_part(part, MAX_FILE_BYTES)
            elif text := (await _read_part(part, MAX_FIELD_BYTES)).read().decode():
                fields[name] = [*fields.get(name, []), text] if name.endswith("[]") else text
    except (ValueError, http_exceptions.BadHttpMessage, web.RequestPayloadError) as error:
        raise BadRequest(f"the form cannot be read: {error}") from None
    if not file.getbuffer().nbytes:
        raise BadRequest("file is missing or empty", param="file")
    return fields, file


async def _read_part(part: BodyPartReader, limit: int) -> io.BytesIO:
    data = io.BytesIO()
    while not part.at_eof():
        data.write(await part.read_chunk(READ_BYTES))
        if data.tell() > limit:
            raise TooLarge(f"{str(part.name)[:100]} is larger than the limit of {limit:,} bytes")
    data.seek(0)
    return data


async def _events(news: AsyncIterator[list[Segment]], answer: Answer) -> AsyncIterator[bytes]:
    """A segment is sent once its window is settled, since the window may be tried again or found to have no speech."""
    segments: list[Segment] = []
    async for some in news:
        events = []
        for segment in some:
            delta = segment.text.rstrip() if segments else segment.text.strip()
            events.append(event({"type": "transcript.text.delta", "delta": delta}))
            segments.append(segment)
        yield b"".join(events)
    yield event({"type": "transcript.text.done", "text": _text(segments), "usage": _usage(answer)})
    yield b"data: [DONE]\n\n"


def _text(segments: list[Segment]) -> str:
    return "".join(segment.text.rstrip() for segment in segments).lstrip()


def _usage(answer: Answer) -> Json:
    heard, _, written = answer.usage
    return {"type": "tokens", "input_tokens": heard, "output_tokens": written, "total_tokens": heard + written}


def _sequences(sequences: list[Sequence], request: AudioRequest, speech: Speech) -> Json:
    """The best one's fields, and the others as its alternatives."""

    def describe(sequence: Sequence) -> Json:
        fields: Json = {"token_ids": sequence.tokens} if request.return_token_ids else {}
        if request.return_generation_logits:
            fields["generation_logits"] = logits_field(sequence.scores[len(sequence.scores) - len(sequence.tokens) :])
        return fields

    def text(sequence: Sequence) -> str:
        phrases = speech.phrases(sequence.tokens, timed=False)
        return "".join(speech.tokenizer.decode(phrase.tokens) for phrase in phrases).strip()

    best, *others = sequences or [Sequence()]
    alternatives = [{"text": text(each), **describe(each)} for each in others]
    return describe(best) | ({"alternatives": alternatives} if request.n > 1 else {})


def _subtitles(segments: list[Segment], form: str) -> web.Response:
    def clock(seconds: float) -> str:
        minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
        text = f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
        return text.replace(".", ",") if form == "srt" else text

    cues = ["WEBVTT\n\n"] if form == "vtt" else []
    for number, segment in enumerate(segments, 1):
        line = " ".join(segment.text.split())  # A blank line, an arrow or a tag would be read as the file's own.
        line = html.escape(line, quote=False) if form == "vtt" else re.sub("-+>", "->", line)
        cues.append(f"{number}\n" * (form == "srt") + f"{clock(segment.start)} --> {clock(segment.end)}\n{line}\n\n")
    return web.Response(text="".join(cues), content_type="text/vtt" if form == "vtt" else "text/plain")
