"""The one way that an inference request is served, whichever API it came by."""

import asyncio
import time
from collections.abc import Callable, Iterable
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

KEEP_ALIVE_S = 15.0
INLINE_BODY_BYTES = 8 << 10
"""A larger body is read on a thread, so that it does not hold up other streams."""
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
        arrived_s, outcome, answer = time.monotonic(), "error", None
        try:
            capacity = self.track.fleet.capacity()
            exchange = await self.read(request, lambda fields, model: api(fields, model, self.intake, capacity))
            if grammar := exchange.question.records[0].grammar:
                await self.check_grammar(grammar, exchange.question.grammar_param)
            with Answer(self.track, exchange.question, arrived_s) as answer:
                response = await (_stream(request, exchange, answer) if exchange.streams else _gather(exchange, answer))
            outcome = "success" if answer.finished else "error"
            return response
        except (asyncio.CancelledError, ConnectionError):
            outcome = "cancelled"
            raise asyncio.CancelledError from None
        except ApiError as error:
            outcome = "rejected" if error.status < 500 else "error"
            raise
        finally:
            self.track.metrics.requests.labels(outcome).inc()
            if answer:
                self.request_log.add(exchange.id, _header(request, "X-Request-Id"), outcome, answer)
            if outcome == "success":
                self.track.metrics.request_duration.observe(time.monotonic() - arrived_s)

    async def read(self, request: web.Request, understand: Callable[[Json, str], T]) -> T:
        """Calls `understand` with the request's fields and the name of the model."""
        body, names = await read_body(request), self.track.config.model_names

        def work() -> T:
            fields = parse_body(body)
            name = fields.get("model") or names[0]
            if isinstance(name, str) and name not in names:
                raise unknown_model(name, names)
            return understand({"prompt_cache_key": _header(request, "X-Session-Id")} | fields, name)

        return work() if len(body) <= INLINE_BODY_BYTES else await asyncio.to_thread(work)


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
    return json_response(exchange.whole(answer, choices))


async def _stream(request: web.Request, exchange: Exchange, answer: Answer) -> web.StreamResponse:
    response = web.StreamResponse(headers=STREAM_HEADERS)
    await response.prepare(request)
    loop = asyncio.get_running_loop()
    written_s, alarm = loop.time(), loop.call_later(KEEP_ALIVE_S, answer.interrupt)
    try:
        while not answer.finished:
            events = b"".join([event for delta in await answer.read() for event in exchange.events(answer, delta)])
            now_s = loop.time()
            if events or now_s - written_s > KEEP_ALIVE_S - 0.1:
                written_s = now_s
                await response.write(events or b": waiting\n\n")
            if now_s > alarm.when() - 0.1:
                alarm.cancel()
                alarm = loop.call_at(written_s + KEEP_ALIVE_S, answer.interrupt)
        ending = b"".join(exchange.last_events(answer))
    except ApiError as error:
        ending = exchange.error_event(error)
    finally:
        alarm.cancel()
    await response.write(ending)
    return response
