"""The one way that an inference request is served, whichever API it came by."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol, TypeVar

from aiohttp import web

from baton.errors import ApiError, NotFound
from orchestrator.answer import Answer
from orchestrator.api.wire import json_response, parse_body, read_body
from orchestrator.choice import Delta
from orchestrator.fleet import Capacity
from orchestrator.grammar_check import GrammarCheck
from orchestrator.intake import Intake, Question
from orchestrator.prompts import Prompts
from orchestrator.relay import Track
from orchestrator.request_log import RequestLog
from orchestrator.text.template import Json
from orchestrator.text.tokenizer import given_up_if_slow

KEEP_ALIVE_S = 15.0
INLINE_BODY_BYTES = 64 << 10
"""A larger body, or one with much text that is new, is read on a thread, so that it does not hold up other streams."""
MAX_HEADER_CHARS = 256
STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

T = TypeVar("T")


class Exchange(Protocol):
    """One request, and how its API words the answer."""

    id: str
    question: Question
    streams: bool

    def events(self, answer: Answer, delta: Delta) -> Iterable[bytes]: ...

    def last_events(self, answer: Answer) -> Iterable[bytes]: ...

    def error_event(self, error: ApiError) -> bytes: ...

    def whole(self, answer: Answer, choices: list[Delta]) -> Json: ...


Api = Callable[[Json, str, Intake, Capacity], Exchange]
"""Takes the request's fields and the model's name."""


@dataclass(frozen=True)
class Inference:
    track: Track
    prompts: Prompts
    intake: Intake
    check_grammar: GrammarCheck
    request_log: RequestLog

    async def serve(self, api: Api, request: web.Request) -> web.StreamResponse:
        with self.answering(request) as answer:
            capacity = self.track.fleet.capacity()
            exchange = await self.read(request, lambda fields, model: api(fields, model, self.intake, capacity))
            if grammar := exchange.question.records[0].grammar:
                await self.check_grammar(grammar, exchange.question.grammar_param)
            answer.accept(exchange.id)
            answer.ask(exchange.question)
            if exchange.streams:
                return await stream(request, _events(exchange, answer), exchange.error_event, answer)
            return await _gather(exchange, answer)

    @contextlib.contextmanager
    def answering(self, request: web.Request) -> Iterator[Answer]:
        """However the request ends, its workers let go of it, and it is counted and logged."""
        outcome, answer = "error", Answer(self.track)
        try:
            with answer:
                yield answer
            outcome = "success" if answer.finished else "error"
        except (asyncio.CancelledError, ConnectionError):
            outcome = "cancelled"
            raise asyncio.CancelledError from None
        except ApiError as error:
            outcome = "rejected" if error.status < 500 else "error"
            raise
        finally:
            self.track.metrics.requests.labels(outcome).inc()
            if answer.choices:
                self.request_log.add(answer.id, _header(request, "X-Request-Id"), outcome, answer)
            if outcome == "success":
                self.track.metrics.request_duration.observe(time.monotonic() - answer.arrived_s)

    def model_of(self, fields: Json) -> str:
        names = self.track.config.model_names
        name: str = fields.get("model") or names[0]
        if isinstance(name, str) and name not in names:
            raise unknown_model(name, names)
        return name

    async def read(self, request: web.Request, understand: Callable[[Json, str], T]) -> T:
        """Calls `understand` with the request's fields and the name of the model."""
        body = await read_body(request)

        def work() -> T:
            fields = parse_body(body)
            return understand({"prompt_cache_key": _header(request, "X-Session-Id")} | fields, self.model_of(fields))

        if len(body) <= INLINE_BODY_BYTES and not self.prompts.pictures:
            with given_up_if_slow():
                return work()
        return await asyncio.to_thread(work)


def _header(request: web.Request, name: str) -> str | None:
    return request.headers.get(name, "")[:MAX_HEADER_CHARS].encode(errors="replace").decode() or None


def unknown_model(name: str, names: list[str]) -> NotFound:
    return NotFound(
        f"model {name[:200]!r} is not served here; ask for {names[0]!r}", param="model", code="model_not_found"
    )


async def _gather(exchange: Exchange, answer: Answer) -> web.StreamResponse:
    choices = [Delta(choice.index) for choice in answer.choices]
    while not answer.finished:
        for delta in await answer.read():
            choices[delta.index].extend(delta)
    found = [choice for choice in choices if choice.finish_reason]
    if answer.records[0].sampling.returns_logits:
        return json_response(await asyncio.to_thread(exchange.whole, answer, found))
    return json_response(exchange.whole(answer, found))


async def _events(exchange: Exchange, answer: Answer) -> AsyncIterator[bytes]:
    while not answer.finished:
        events = [event for delta in await answer.read() for event in exchange.events(answer, delta)]
        yield b"".join([*events, *exchange.last_events(answer)] if answer.finished else events)


async def stream(
    request: web.Request, events: AsyncIterator[bytes], error_event: Callable[[ApiError], bytes], answer: Answer
) -> web.StreamResponse:
    """`events` must yield, if only nothing, whenever a read of the answer returns."""
    response = web.StreamResponse(headers=STREAM_HEADERS)
    await response.prepare(request)
    loop = asyncio.get_running_loop()
    written_s, alarm = loop.time(), loop.call_later(KEEP_ALIVE_S, answer.interrupt)
    try:
        async for news in events:
            now_s = loop.time()
            if news or now_s - written_s > KEEP_ALIVE_S - 0.1:
                written_s = now_s
                await response.write(news or b": waiting\n\n")
            if now_s > alarm.when() - 0.1:
                alarm.cancel()
                alarm = loop.call_at(written_s + KEEP_ALIVE_S, answer.interrupt)
    except ApiError as error:
        await response.write(error_event(error))
    finally:
        alarm.cancel()
    return response
