"""The orchestrators of one cluster. Whichever a client reaches asks the others for what only they have seen."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import grpc
import orjson

from baton import control_pb2 as control
from baton.control_pb2_grpc import PeerServicer, PeerStub, add_PeerServicer_to_server
from baton.protocol import GRPC_OPTIONS, TOKEN_HEADER, WRONG_TOKEN, has_token, join_address

ANSWER_S = 3.0


class Seat(NamedTuple):
    """An orchestrator's place among those of its cluster."""

    number: int = 0
    of: int = 1
    joins_port: bool = False
    """Whether another of them may already listen on this host."""

    @property
    def name(self) -> str:
        return f"orchestrator-{self.number}"


class Peers(PeerServicer):
    def __init__(self, name: str, token: str) -> None:
        """The only orchestrator of a cluster has no name."""
        self.name = name
        self.topics: dict[str, Callable[[str], Any]] = {}
        """How this one answers, in JSON."""
        self._token = token
        self._addresses = {name: ""}
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._server: grpc.aio.Server | None = None

    async def listen(self, host: str) -> str:
        self._server = grpc.aio.server(options=GRPC_OPTIONS)
        add_PeerServicer_to_server(self, self._server)
        address = join_address(host, self._server.add_insecure_port(join_address(host, 0)))
        await self._server.start()
        return address

    async def meet(self, addresses: dict[str, str]) -> None:
        """By name, this one included."""
        self._addresses = addresses
        gone = [self._channels.pop(address) for address in self._channels.keys() - addresses.values()]
        await asyncio.gather(*(channel.close(grace=ANSWER_S) for channel in gone))

    async def ask(self, topic: str, argument: str = "") -> dict[str, Any]:
        """The answers by name, in one order whoever asks. One that does not come in time is left out."""
        found: dict[str, Any] = {}

        async def ask_one(name: str, address: str) -> None:
            if name == self.name:
                found[name] = self.topics[topic](argument)
                return
            if address not in self._channels:
                self._channels[address] = grpc.aio.insecure_channel(address, GRPC_OPTIONS)
            with contextlib.suppress(grpc.aio.AioRpcError):
                inquiry, stub = control.Inquiry(topic=topic, argument=argument), PeerStub(self._channels[address])
                findings = await stub.Query(inquiry, timeout=ANSWER_S, metadata=((TOKEN_HEADER, self._token),))
                found[name] = orjson.loads(findings.json)

        asked = self._addresses
        await asyncio.gather(*(ask_one(*each) for each in asked.items()))
        return {name: found[name] for name in asked if name in found}

    async def Query(self, inquiry: control.Inquiry, context: Any) -> control.Findings:
        if not has_token(context.invocation_metadata(), self._token):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, WRONG_TOKEN)
        return control.Findings(json=orjson.dumps(self.topics[inquiry.topic](inquiry.argument)))

    async def close(self) -> None:
        await self.meet({self.name: ""})
        if self._server:
            await self._server.stop(None)
