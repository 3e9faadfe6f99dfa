"""Every route, with the key that it needs."""

import functools
import logging
import os
import socket
import time
from collections.abc import Awaitable, Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from baton import __version__
from baton.errors import ApiError, QueueFull
from orchestrator import truncation
from orchestrator.api import generating, messages, tokens
from orchestrator.api.access import Access, Level
from orchestrator.api.inference import Inference, unknown_model
from orchestrator.api.wire import MAX_BODY_BYTES, json_response, openai_error
from orchestrator.fleet import Capacity
from orchestrator.prompts import Prompts
from orchestrator.text.template import Json

log = logging.getLogger(__name__)

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def create_app(inference: Inference, access: Access) -> web.Application:
    routes = Routes(inference)
    table: list[tuple[str, str, Level, Handler]] = [
        *(("POST", path, Level.API, handler) for path, handler in generating.handlers(inference).items()),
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
        ("GET", "/metrics", Level.METRICS, routes.metrics),
        ("GET", "/prometheus/metrics", Level.METRICS, routes.metrics),
        ("GET", "/cluster_info", Level.ADMIN, routes.cluster_info),
        ("GET", "/slots", Level.ADMIN, routes.slots),
        ("GET", "/requests/{id:.+}", Level.ADMIN, routes.request_entry),
    ]
    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_word_errors])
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
        self._request_log = inference.request_log
        self._started_s = int(time.time())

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

    async def request_entry(self, request: web.Request) -> web.Response:
        return json_response(self._request_log.find(request.match_info["id"]))

    async def slots(self, request: web.Request) -> web.Response:
        def tier(free: int, cached: int, active: int) -> Json:
            return {"free_blocks": free, "cached_blocks": cached, "active_blocks": active}

        workers = [
            {
                "id": link.name,
                "role": link.role,
                "tokens_per_block": link.hello.fingerprint.tokens_per_block,
                "reusable_tokens": len(link.keys) * link.hello.fingerprint.tokens_per_block,
                "device": tier(link.load.free_blocks, link.load.cached_blocks, link.load.active_blocks),
                "host": tier(link.load.host_free_blocks, link.load.host_cached_blocks, link.load.host_active_blocks),
            }
            for link in self._fleet.links.values()
            if link.state == "ready"
        ]
        return json_response({"workers": workers})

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

    async def metrics(self, request: web.Request) -> web.Response:
        loads = [(link.name, link.role, link.load) for link in self._fleet.links.values() if link.state == "ready"]
        body = self._track.metrics.render(loads, len(self._track.relays))
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def cluster_info(self, request: web.Request) -> web.Response:
        workers = [
            {
                "id": link.name,
                "role": link.role,
                "host": link.hello.host or None,
                "pid": link.hello.pid or None,
                "state": link.state,
                "problem": link.problem or None,
                "address": link.address,
                "incarnation": link.hello.incarnation or None,
                "device": link.hello.device or None,
                "pool_tokens": link.hello.pool_tokens or None,
            }
            for link in self._fleet.links.values()
        ]
        return json_response(
            {"workers": workers, "orchestrators": [{"host": socket.gethostname(), "pid": os.getpid()}]}
        )

    def _describe(self, name: str) -> Json:
        lengths = [link.hello.max_seq_len for link in self._fleet.ready("generation")]
        owner = {"created": self._started_s, "owned_by": "baton"}
        return {"id": name, "object": "model", **owner, "max_model_len": min(lengths, default=None)}
