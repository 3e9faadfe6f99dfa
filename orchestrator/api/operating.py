"""The routes by which a cluster is watched and changed."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, TypeVar

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ConfigDict, Field

from baton.config.schema import MAX_INSTANCES, RoleName
from baton.errors import BadRequest
from orchestrator.api.access import Level
from orchestrator.api.wire import json_response, parse_body, read_body
from orchestrator.changes import Changes
from orchestrator.overview import Overview
from orchestrator.schemas import Body
from orchestrator.status_page import status_page

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
Route = tuple[str, str, Level, Handler]


class Order(Body):
    model_config = ConfigDict(extra="forbid")  # A misspelt field must not widen a change to every worker.


class Scale(Order):
    role: RoleName
    count: Annotated[int, Field(ge=0, le=MAX_INSTANCES)]


class Drain(Order):
    worker: str


class Switch(Order):
    worker: str
    role: RoleName


class Restart(Order):
    workers: list[str] = []


class Rollout(Order):
    model: str | None = None
    revision: str | None = None
    back: bool = False


AnOrder = TypeVar("AnOrder", bound=Order)


def routes(overview: Overview, changes: Changes) -> list[Route]:
    async def metrics(request: web.Request) -> web.Response:
        return web.Response(body=await overview.metrics(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def slots(request: web.Request) -> web.Response:
        return json_response(overview.slots())

    def roll(order: Rollout) -> Awaitable[str]:
        if order.back == bool(order.model or order.revision):
            raise BadRequest("a rollout takes a model or a revision, or else goes back")
        return changes.roll_back() if order.back else changes.roll_out(order.model, order.revision)

    return [
        ("GET", "/", Level.OPEN, status_page),
        ("GET", "/metrics", Level.METRICS, metrics),
        ("GET", "/prometheus/metrics", Level.METRICS, metrics),
        ("GET", "/slots", Level.ADMIN, slots),
        _view("/status", lambda _: overview.status()),
        _view("/cluster_info", lambda _: overview.cluster_info()),
        _view("/requests/{id:.+}", lambda request: overview.request(request.match_info["id"])),
        _change("scale", Scale, lambda order: changes.scale(order.role, order.count)),
        _change("drain", Drain, lambda order: changes.drain(order.worker)),
        _change("switch", Switch, lambda order: changes.switch(order.worker, order.role)),
        _change("restart", Restart, lambda order: changes.restart(order.workers)),
        _change("rollout", Rollout, roll),
    ]


def _view(path: str, look: Callable[[web.Request], Awaitable[object]]) -> Route:
    async def handler(request: web.Request) -> web.Response:
        return json_response(await look(request))

    return "GET", path, Level.ADMIN, handler


def _change(name: str, kind: type[AnOrder], make: Callable[[AnOrder], Awaitable[str]]) -> Route:
    async def handler(request: web.Request) -> web.Response:
        order = kind.parse(parse_body(await read_body(request)))
        return json_response({"result": await asyncio.shield(make(order))})  # A client that leaves does not halve it.

    return "POST", f"/_control/{name}", Level.CONTROL, handler
