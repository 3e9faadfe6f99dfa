"""The orchestrator's one stream to a worker. It reconnects for ever, and trusts nothing from an earlier connection."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Literal

import grpc

from baton import worker_pb2 as pb
from baton.config.schema import RoleName
from baton.errors import ApiError
from baton.protocol import GRPC_OPTIONS, HEARTBEAT_S, TOKEN_HEADER, WORKER_SILENCE_S
from baton.worker_pb2_grpc import WorkerStub
from orchestrator.leg import Leg, Traveller, WorkerLost
from orchestrator.metrics import Metrics

log = logging.getLogger(__name__)

RECONNECT_S = 0.2

LinkState = Literal["connecting", "ready", "lost", "refused"]


class Link:
    def __init__(
        self, name: str, role: RoleName, address: str, token: str, metrics: Metrics, on_hello: Callable[["Link"], str]
    ) -> None:
        """`on_hello` returns why the worker cannot be used, or nothing."""
        self.name = name
        self.role = role
        self.address = address
        self.state: LinkState = "connecting"
        self.problem = ""
        self.hello = pb.Hello()
        self.load = pb.Load()
        self.legs: dict[int, Leg] = {}
        self.heard_s = time.monotonic()
        self._token = token
        self._metrics = metrics
        self._on_hello = on_hello
        self._leg_ids = itertools.count(1)
        self._orders = pb.Orders()
        self._has_orders = asyncio.Event()
        self._task = asyncio.create_task(self._maintain())

    @property
    def prefill_tokens(self) -> int:
        return sum(leg.prefill_tokens for leg in self.legs.values())

    @contextlib.contextmanager
    def leg(self, traveller: Traveller, lenders: list[pb.Lender], prefill_tokens: int) -> Iterator[Leg]:
        """Resumes a sequence on this worker. On leaving, the worker holds nothing for it."""
        leg = Leg(next(self._leg_ids), traveller, prefill_tokens)
        self.legs[leg.id] = leg
        resume = self._orders.resumes.add(
            leg=leg.id, record=traveller.record.to_wire(traveller.sequence), lenders=lenders
        )
        self._has_orders.set()
        if self.role == "generation":
            self._metrics.gen_request_bytes.inc(resume.ByteSize())
        try:
            yield leg
        finally:
            if self.legs.pop(leg.id, None):
                self._orders.cancels.append(leg.id)
                self._has_orders.set()

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _maintain(self) -> None:
        while True:
            problem = "its stream ended"
            try:
                async with (
                    grpc.aio.insecure_channel(self.address, GRPC_OPTIONS) as channel,
                    asyncio.timeout(None) as silence,
                ):
                    problem = await self._listen(channel, silence) or problem
            except grpc.aio.AioRpcError as error:
                problem = str(error.details())
            except TimeoutError:
                problem = f"it was silent for {WORKER_SILENCE_S:g} s"
            finally:
                self._lose(problem)
            await asyncio.sleep(RECONNECT_S)

    async def _listen(self, channel: grpc.aio.Channel, silence: asyncio.Timeout) -> str:
        self._orders = pb.Orders()
        watch = asyncio.create_task(self._watch(silence))
        try:
            async for report in WorkerStub(channel).Attach(self._send(), metadata=((TOKEN_HEADER, self._token),)):
                self.heard_s = time.monotonic()
                if report.HasField("hello") and (problem := self._greet(report.hello)):
                    return problem
                self._receive(report)
            return ""
        finally:
            watch.cancel()
            self._lose_legs()  # Before anything else can run, so that no leg is sent down a dead stream.

    async def _send(self) -> AsyncIterator[pb.Orders]:
        self._has_orders = has_orders = asyncio.Event()
        while await has_orders.wait() and has_orders is self._has_orders:
            has_orders.clear()
            orders, self._orders = self._orders, pb.Orders()
            yield orders

    async def _watch(self, silence: asyncio.Timeout) -> None:
        """Counts beats and not seconds, so that a stall of our own is not held against the worker."""
        missed = 0
        while missed * HEARTBEAT_S < WORKER_SILENCE_S:
            heard_s = self.heard_s
            await asyncio.sleep(HEARTBEAT_S)
            missed = missed + 1 if self.heard_s == heard_s else 0
            self._has_orders.set()
        silence.reschedule(0)

    def _greet(self, hello: pb.Hello) -> str:
        if hello.incarnation != self.hello.incarnation:
            self.load = pb.Load()
        self.hello = hello
        if problem := self._on_hello(self):
            self.state = "refused"
            return problem
        log.info("%s is ready at %s", self.name, self.address)
        self.state, self.problem = "ready", ""
        return ""

    def _receive(self, report: pb.Report) -> None:
        self._metrics.count_work(self.name, self.role, self.load, report.load)
        self.load = report.load
        for started in report.started:
            self._metrics.count_transfers(started)
            if leg := self.legs.get(started.leg):
                leg.started = True
                leg.traveller.on_start(started)
                leg.changed.set()
        scores = {entry.leg: entry.scores for entry in report.scores}
        for leg_id, token in zip(report.token_legs, report.tokens, strict=True):
            if leg := self.legs.get(leg_id):
                leg.prefill_tokens = 0
                leg.traveller.on_token(token, scores.get(leg_id, ()))
                if leg.traveller.sequence.finish_reason:
                    del self.legs[leg_id]
                    leg.over = True
                    leg.changed.set()
        for leg_id in report.parked:
            if leg := self.legs.get(leg_id):
                leg.over = True
                leg.changed.set()
        for failure in report.failures:
            if leg := self.legs.pop(failure.leg, None):
                leg.error = ApiError(f"{self.name} failed the request: {failure.message}")
                leg.changed.set()

    def _lose_legs(self) -> None:
        if self.state == "ready":
            self.state = "lost"
        legs, self.legs = self.legs.values(), {}
        loss = WorkerLost(self.name, legs)
        for leg in legs:
            leg.error = loss
            leg.changed.set()

    def _lose(self, problem: str) -> None:
        expected = self.state == "connecting" and "token" not in problem
        if not expected and not self.problem and not self._task.cancelling():
            log.warning("%s at %s cannot be used: %s", self.name, self.address, problem)
        self.problem = problem
