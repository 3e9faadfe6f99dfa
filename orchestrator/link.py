"""The orchestrator's one stream to a worker. It reconnects for ever, and trusts nothing from an earlier connection."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any, Literal, NamedTuple, Protocol, cast

import grpc

from baton import control_pb2 as control
from baton import worker_pb2 as pb
from baton.block_keys import BlockKey
from baton.config.schema import RoleName
from baton.control_pb2_grpc import ControlStub
from baton.groups import count_held
from baton.pace import Pace
from baton.protocol import GRPC_OPTIONS, HEARTBEAT_S, TOKEN_HEADER, WORKER_SILENCE_S
from baton.worker_pb2_grpc import WorkerStub
from orchestrator.hindsight import Hindsight
from orchestrator.leg import Leg, Traveller, WorkerLost, deliver
from orchestrator.metrics import Metrics
from orchestrator.pulls import Pulls

log = logging.getLogger(__name__)

RECONNECT_S = 0.2
LARGE_ORDERS_BYTES = 16 << 20

LinkState = Literal["connecting", "ready", "draining", "drained", "lost", "refused"]


class Member(NamedTuple):
    name: str
    role: RoleName
    address: str


class Owner(Protocol):
    hindsight: Hindsight

    def admit(self, link: "Link") -> str:
        """Returns why the worker cannot be used, or nothing."""

    async def vacate(self, link: "Link") -> None:
        """Returns once no sequence needs the worker."""


class Link:
    def __init__(self, member: Member, token: str, metrics: Metrics, owner: Owner) -> None:
        self.member = member
        self.role = member.role
        """As listed, unless the worker has been switched."""
        self.state: LinkState = "connecting"
        self.problem = ""
        self.last_loss = ""
        self.hello = pb.Hello()
        self.standing = control.Standing()
        self.pulls = Pulls()
        self.load = pb.Load()
        self.legs: dict[int, Leg] = {}
        self.keys: set[BlockKey] = set()
        """What the worker holds, in either tier."""
        self.heard_s = time.monotonic()
        self._counted: tuple[object, int] = None, 0
        self._truncations: dict[int, asyncio.Future[int]] = {}
        self._metadata = ((TOKEN_HEADER, token),)
        self._metrics = metrics
        self._owner = owner
        self._ids = itertools.count(1)
        self._orders = pb.Orders()
        self._has_orders = asyncio.Event()
        self._task = asyncio.create_task(self._maintain())

    @property
    def name(self) -> str:
        return self.member.name

    @property
    def address(self) -> str:
        return self.member.address

    @property
    def connected(self) -> bool:
        return self.state in ("ready", "draining", "drained")

    @property
    def weights_revision(self) -> str:
        return self.hello.fingerprint.weights_revision

    @property
    def prefill_tokens(self) -> int:
        return sum(leg.prefill_tokens for leg in self.legs.values())

    def held_tokens(self, keys: list[BlockKey]) -> int:
        """How many tokens of the leading keys the worker holds."""
        if keys is not self._counted[0]:  # Routing one sequence asks several times.
            self._counted = keys, count_held(keys, self.keys, self.hello.fingerprint) if self.keys else 0
        return self._counted[1]

    @contextlib.contextmanager
    def leg(self, traveller: Traveller, resume: pb.Resume, prefill_tokens: int) -> Iterator[Leg]:
        """Resumes a sequence on this worker. On leaving, the worker holds nothing for it."""
        leg = Leg(next(self._ids), self.name, traveller, prefill_tokens)
        self.legs[leg.id] = leg
        resume.leg = leg.id
        self.pulls.expect(leg.id, resume.lenders)
        self._orders.resumes.append(resume)
        self._has_orders.set()
        if self.role == "generation":
            self._metrics.gen_request_bytes.inc(resume.ByteSize())
        try:
            yield leg
        finally:
            self.pulls.forget(leg.id)
            if self.legs.pop(leg.id, None):
                self._orders.cancels.append(leg.id)
                self._has_orders.set()

    def offer(self, offer: pb.Offer) -> None:
        if offer.leg in self.legs:
            self.pulls.expect(offer.leg, [offer.lender])
            self._orders.offers.append(offer)
            self._has_orders.set()

    def interrupt(self, error: Exception) -> None:
        """Raises `error` in every leg that has tokens left to draw here."""
        for leg in self.legs.values():
            if not leg.over and not leg.error:
                leg.error = error
                leg.changed.set()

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
        self._has_orders = has_orders = asyncio.Event()
        tasks = [asyncio.create_task(self._watch(silence))]
        try:
            standings = ControlStub(channel).Follow(metadata=self._metadata)
            if not (standing := await standings.read()):
                return ""
            async for report in WorkerStub(channel).Attach(self._send(has_orders), metadata=self._metadata):
                self.heard_s = time.monotonic()
                if report.HasField("hello"):
                    if problem := self._greet(standing, report.load):
                        return problem
                    tasks.append(asyncio.create_task(self._follow(standings)))
                self._receive(report)
            return ""
        finally:
            for task in tasks:
                task.cancel()
            self._has_orders = asyncio.Event()
            has_orders.set()
            self._lose_state()  # Before anything else can run, so that no leg is sent down a dead stream.

    async def _follow(self, standings: Any) -> None:
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # `_listen` learns of it too.
            while True:
                if self.state == "draining":
                    await self._owner.vacate(self)
                    self.state = "drained"
                await standings.write(control.Complied())
                if not (standing := await standings.read()):
                    return
                self._greet(standing, self.load)

    async def _send(self, has_orders: asyncio.Event) -> AsyncIterator[pb.Orders]:
        """Ends once the event is no longer the link's."""
        pace = Pace()
        while await has_orders.wait() and has_orders is self._has_orders:
            has_orders.clear()
            orders, self._orders = self._orders, pb.Orders()
            if len(orders.resumes) > 1 and orders.ByteSize() > LARGE_ORDERS_BYTES:  # They may carry files.
                for resume in orders.resumes:
                    yield pb.Orders(resumes=[resume])
                orders.ClearField("resumes")
            yield orders
            if rest_s := pace.rest_s(len(orders.resumes)):
                await asyncio.sleep(rest_s)

    async def _watch(self, silence: asyncio.Timeout) -> None:
        """Counts beats and not seconds, so that a stall of our own is not held against the worker."""
        missed = 0
        while missed * HEARTBEAT_S < WORKER_SILENCE_S:
            heard_s = self.heard_s
            await asyncio.sleep(HEARTBEAT_S)
            missed = missed + 1 if self.heard_s == heard_s else 0
            self._has_orders.set()
        silence.reschedule(0)

    def _greet(self, standing: control.Standing, load: pb.Load) -> str:
        known = self.hello.incarnation
        self.hello, self.standing = standing.hello, standing
        self.role = cast(RoleName, self.hello.role) if standing.switched else self.member.role
        self._metrics.greet(self.name, self.role, restarted=known not in ("", self.hello.incarnation))
        if known != self.hello.incarnation:
            # What a worker did before this orchestrator began was counted by the one before.
            self.load = load if standing.age_s > self._metrics.age_s else pb.Load()
        if problem := self._owner.admit(self):
            self.state = "refused"
            return problem
        self.state, self.problem = "draining" if standing.draining else "ready", ""
        log.info("%s is %s at %s, in the %s role", self.name, self.state, self.address, self.role)
        return ""

    def _receive(self, report: pb.Report) -> None:
        self._metrics.count_work(self.name, self.role, self.load, report.load)
        self.load = report.load
        for started in report.started:
            self._metrics.count_transfers(started)
            self.pulls.note(started)
        deliver(report, self.legs)
        for events in report.cache:
            self.keys.update(events.stored)
            self.keys.difference_update(events.evicted, events.truncated)
            self._counted = None, 0
            self._owner.hindsight.note(events)
        for truncation, blocks in report.freed.items():
            if not (freed := self._truncations.pop(truncation)).done():
                freed.set_result(blocks)

    def _lose_state(self) -> None:
        if self.connected:
            self.state = "lost"
        self._owner.hindsight.note_lost(self.keys)
        self.keys, self._counted = set(), (None, 0)
        while self._truncations:
            if not (freed := self._truncations.popitem()[1]).done():
                freed.set_result(0)
        legs, self.legs = self.legs.values(), {}
        loss = WorkerLost(self.name, legs)
        for leg in legs:
            leg.error = loss
            leg.changed.set()

    def _lose(self, problem: str) -> None:
        expected = self.standing.draining or (self.state == "connecting" and "token" not in problem)
        if self.state == "lost" and not self.problem:
            self.last_loss = "it was drained" if self.standing.draining else f"its stream was lost: {problem}"
        if not expected and not self.problem and not self._task.cancelling():
            log.warning("%s at %s cannot be used: %s", self.name, self.address, problem)
        self.problem = problem
