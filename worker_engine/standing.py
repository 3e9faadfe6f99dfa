"""A worker's standing: its role, and whether it is draining. Every orchestrator follows it."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

import grpc

from baton import control_pb2 as control
from baton import worker_pb2 as pb
from baton.build import build_id
from baton.control_pb2_grpc import ControlServicer
from baton.protocol import WRONG_TOKEN, has_token
from worker_engine.engine import Engine

LINGER_S = 0.5
"""A drained worker stays until nobody has borrowed from it for this long: moved sequences come for their blocks."""


class Standing(ControlServicer):
    def __init__(self, engine: Engine, hello: pb.Hello, token: str, take_role: Callable[[str], None]) -> None:
        self._engine = engine
        self._hello = hello
        self._token = token
        self._take_role = take_role
        self._started_s = time.monotonic()
        self._current = control.Standing(hello=hello, build=build_id())
        self._complied: dict[grpc.ServicerContext, control.Standing | None] = {}
        self._changed = threading.Condition()
        self._one_drain = threading.Lock()

    def Follow(self, answers: Iterator[control.Complied], context: grpc.ServicerContext) -> Iterator[control.Standing]:
        self._authenticate(context)
        self._note(context, None)
        context.add_callback(lambda: self._note(context, None))
        with contextlib.suppress(grpc.RpcError):
            while context.is_active():
                told = self._current
                told.age_s = time.monotonic() - self._started_s
                yield told
                if next(answers, None) is None:
                    return
                self._note(context, told)
                with self._changed:
                    while self._current is told and context.is_active():
                        self._changed.wait()

    def Drain(self, order: control.Draining, context: grpc.ServicerContext) -> control.Drained:
        self._authenticate(context)
        with self._one_drain:
            self.drain(order.timeout_s)
            if order.next_role:
                self._take_role(order.next_role)
                self._announce(order.timeout_s, draining=False, switched=True)
        return control.Drained()

    def drain(self, timeout_s: float) -> None:
        deadline_s = time.monotonic() + timeout_s
        self._announce(timeout_s, draining=True, switched=self._current.switched)
        busy_s = time.monotonic()
        while (now_s := time.monotonic()) < min(busy_s + LINGER_S, deadline_s):
            with self._engine.scheduling() as scheduler:
                busy_s = now_s if scheduler.pool.active else busy_s
            time.sleep(LINGER_S / 10)

    def _announce(self, timeout_s: float, *, draining: bool, switched: bool) -> None:
        with self._changed:
            self._current = new = control.Standing(
                hello=self._hello, build=build_id(), draining=draining, switched=switched
            )
            self._changed.notify_all()
            self._changed.wait_for(lambda: all(each is new for each in self._complied.values()), timeout_s)

    def _note(self, follower: grpc.ServicerContext, complied: control.Standing | None) -> None:
        with self._changed:
            self._complied[follower] = complied
            if not follower.is_active():
                del self._complied[follower]
            self._changed.notify_all()

    def _authenticate(self, context: grpc.ServicerContext) -> None:
        if not has_token(context.invocation_metadata(), self._token):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, WRONG_TOKEN)
