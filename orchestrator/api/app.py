"""Every route, with the key that it needs."""

import asyncio
import functools
import logging
import time
from collections.abc import Callable

from aiohttp import web

from baton import __version__
from baton.errors import ApiError, QueueFull, Unavailable
from orchestrator import truncation
from orchestrator.api import generating, messages, operating, tokens
from orchestrator.api.access import Access, Level
from orchestrator.api.inference import Inference, unknown_model
from orchestrator.api.operating import Handler, Route
from orchestrator.api.wire import MAX_BODY_BYTES, json_response, openai_error
from orchestrator.changes import Changes
from orchestrator.fleet import Capacity
from orchestrator.overview import Overview
from orchestrator.prompts import Prompts
from orchestrator.text.template import Json

log = logging.getLogger(__name__)

UNDER_WAY = web.AppKey("under_way", set[asyncio.Future[None]])
"""A future for each request that runs the model, which is done when the request is."""


def create_app(inference: Inference, overview: Overview, changes: Changes, access: Access) -> web.Application:
    routes = Routes(inference)
    table: list[Route] = [
        *(("POST", path, Level.API, routes.tracked(each)) for path, each in generating.handlers(inference).items()),
        ("POST", "/v1/messages/count_tokens", Level.API, routes.count_tokens),
        ("POST", "/tokenize", Level.API, routes.tokenize),
        ("POST", "/detokenize", Level.API, routes.detokenize),
        ("POST", "/_control/kv_cache/truncate", Level.API, functools.partial(routes.truncate, truncation.of_messages)),
        ("POST", "/_resource_governor/truncate", Level.API, functools.partial(routes.truncate, truncation.of_messages)),
        (
            "POST",
            "/_control/kv_cache/truncate_tokens",
            Level.API,
            functools.partial(routes.truncate, truncation.of_tokens),
        ),
        ("GET", "/v1/models", Level.API, routes.models),
        ("GET", "/v1/models/{name:.+}", Level.API, routes.model),
        ("GET", "/health", Level.OPEN, routes.health),
        ("GET", "/live", Level.OPEN, routes.live),
        ("GET", "/version", Level.OPEN, routes.version),
        *operating.routes(overview, changes),
    ]
    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_word_errors])
    app[UNDER_WAY] = routes.under_way
    app.add_routes(web.route(method, path, _guard(access, level, handler)) for method, path, level, handler in table)
    return app


def _guard(access: Access, level: Level, handler: Handler) -> Handler:
    async def guarded(request: web.Request) -> web.StreamResponse:
        access.check(request, level)
        return await handler(request)

    return guarded


@web.middleware
async def _word_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as raised:
        error = raised
    except web.HTTPClientError as raised:
        error = ApiError(f"{request.method} {request.path[:200]}: {raised.reason}")
        error.status = raised.status
    except Exception:
        log.exception("a request to %s failed", request.match_info.route.resource)
        if request.writer.output_size:  # Too late for a status: dropping the connection is the error.
            raise
        error = ApiError("the orchestrator met a bug; its log has the details")
    word = messages.anthropic_error if request.path.startswith("/v1/messages") else openai_error
    response = json_response(word(error), error.status)
    if isinstance(error, QueueFull):
        response.headers["Retry-After"] = "1"
    return response


class Routes:
    """Those that generate nothing."""

    def __init__(self, inference: Inference) -> None:
        self._read, self._prompts = inference.read, inference.prompts
        self._track, self._fleet = inference.track, inference.track.fleet
        self._started_s = int(time.time())
        self.under_way: set[asyncio.Future[None]] = set()

    def tracked(self, handler: Handler) -> Handler:
        """A server that is stopping waits for such requests, and takes no more, even on an open connection."""

        async def tracking(request: web.Request) -> web.StreamResponse:
            if self._fleet.stopping:
                raise Unavailable(self._fleet.problem())
            self.under_way.add(ended := asyncio.Future[None]())
            try:
                return await handler(request)
            finally:
                self.under_way.remove(ended)
                ended.set_result(None)

        return tracking

    async def tokenize(self, request: web.Request) -> web.Response:
        limit = self._fleet.capacity().max_seq_len
        return json_response(await self._read(request, lambda fields, _: tokens.tokenize(fields, self._prompts, limit)))

    async def detokenize(self, request: web.Request) -> web.Response:
        return json_response(await self._read(request, lambda fields, _: tokens.detokenize(fields, self._prompts)))

    async def count_tokens(self, request: web.Request) -> web.Response:
        limit = self._fleet.capacity().max_seq_len
        return json_response(
            await self._read(request, lambda fields, _: messages.count_tokens(fields, self._prompts, limit))
        )

    async def truncate(
        self, understand: Callable[[Json, Prompts, Capacity], truncation.Truncation], request: web.Request
    ) -> web.Response:
        capacity = self._fleet.capacity()
        asked = await self._read(request, lambda fields, _: understand(fields, self._prompts, capacity))
        return json_response(await truncation.carry_out(asked, self._track))

    async def models(self, request: web.Request) -> web.Response:
        return json_response(
            {"object": "list", "data": [self._describe(name) for name in self._track.config.model_names]}
        )

    async def model(self, request: web.Request) -> web.Response:
        if (name := request.match_info["name"]) not in self._track.config.model_names:
            raise unknown_model(name, self._track.config.model_names)
        return json_response(self._describe(name))

    async def health(self, request: web.Request) -> web.Response:
        problem = self._fleet.problem()
        return json_response(
            *(({"status": "unavailable", "reason": problem}, 503) if problem else ({"status": "ok"}, 200))
        )

    async def live(self, request: web.Request) -> web.Response:
        return json_response({"status": "ok"})

    async def version(self, request: web.Request) -> web.Response:
        return json_response({"version": __version__})

    def _describe(self, name: str) -> Json:
        lengths = [link.hello.max_seq_len for link in self._fleet.ready("generation")]
        owner = {
            "created": self._started_s,
            "owned_by": "baton",
            "simulated": any(link.hello.device == "simulated" for link in self._fleet.links.values()),
        }
        return {"id": name, "object": "model", **owner, "max_model_len": min(lengths, default=None)}
