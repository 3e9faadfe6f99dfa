"""The orchestrator's one stream to a worker. It reconnects for ever, and trusts nothing from an earlier connection."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Literal, NamedTuple

import grpc

from baton import worker_pb2 as pb
from baton.block_keys import BlockKey
from baton.config.schema import RoleName
from baton.protocol import GRPC_OPTIONS, HEARTBEAT_S, TOKEN_HEADER, WORKER_SILENCE_S
from baton.worker_pb2_grpc import WorkerStub
from orchestrator.hindsight import Hindsight
from orchestrator.leg import Leg, Traveller, WorkerLost, deliver
from orchestrator.metrics import Metrics

log = logging.getLogger(__name__)

RECONNECT_S = 0.2

LinkState = Literal["connecting", "ready", "lost", "refused"]


class Member(NamedTuple):
    name: str
    role: RoleName
    address: str


class Link:
    def __init__(
        self, member: Member, token: str, metrics: Metrics, hindsight: Hindsight, on_hello: Callable[["Link"], str]
    ) -> None:
        """`on_hello` returns why the worker cannot be used, or nothing."""
        self.name, self.role, self.address = member
        self.state: LinkState = "connecting"
        self.problem = ""
        self.hello = pb.Hello()
        self.load = pb.Load()
        self.legs: dict[int, Leg] = {}
        self.keys: set[BlockKey] = set()
        """What the worker holds, in either tier."""
        self.heard_s = time.monotonic()
        self._hindsight = hindsight
        self._truncations: dict[int, asyncio.Future[int]] = {}
        self._token = token
        self._metrics = metrics
        self._on_hello = on_hello
        self._ids = itertools.count(1)
        self._orders = pb.Orders()
        self._has_orders = asyncio.Event()
        self._task = asyncio.create_task(self._maintain())

    @property
    def prefill_tokens(self) -> int:
        return sum(leg.prefill_tokens for leg in self.legs.values())

    def held_tokens(self, keys: list[BlockKey]) -> int:
        """How many tokens of the leading keys the worker holds."""
        return len(list(itertools.takewhile(self.keys.__contains__, keys))) * self.hello.fingerprint.tokens_per_block

    @contextlib.contextmanager
    def leg(self, traveller: Traveller, resume: pb.Resume, prefill_tokens: int) -> Iterator[Leg]:
        """Resumes a sequence on this worker. On leaving, the worker holds nothing for it."""
        leg = Leg(next(self._ids), self.name, traveller, prefill_tokens)
        self.legs[leg.id] = leg
        resume.leg = leg.id
        self._orders.resumes.append(resume)
        self._has_orders.set()
        if self.role == "generation":
            self._metrics.gen_request_bytes.inc(resume.ByteSize())
        try:
            yield leg
        finally:
            if self.legs.pop(leg.id, None):
                self._orders.cancels.append(leg.id)
                self._has_orders.set()

    def offer(self, offer: pb.Offer) -> None:
        if offer.leg in self.legs:
            self._orders.offers.append(offer)
            self._has_orders.set()

    def truncate(self, cuts: list[pb.Cut]) -> asyncio.Future[int]:
        """Gives the number of blocks that were freed."""
        order = self._orders.truncations.add(id=next(self._ids), cuts=cuts)
        self._has_orders.set()
        return self._truncations.setdefault(order.id, asyncio.Future())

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
            except Exception:
                log.exception("the stream to %s failed", self.name)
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
            self._lose_state()  # Before anything else can run, so that no leg is sent down a dead stream.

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
        deliver(report, self.legs)
        if report.HasField("cache"):
            self.keys.update(report.cache.stored)
            self.keys.difference_update(report.cache.evicted, report.cache.truncated)
            self._hindsight.note(report.cache)
        for truncation, blocks in report.freed.items():
            if not (freed := self._truncations.pop(truncation)).done():
                freed.set_result(blocks)

    def _lose_state(self) -> None:
        if self.state == "ready":
            self.state = "lost"
        self._hindsight.note_lost(self.keys)
        self.keys = set()
        while self._truncations:
            if not (freed := self._truncations.popitem()[1]).done():
                freed.set_result(0)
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
