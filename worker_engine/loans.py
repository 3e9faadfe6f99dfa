"""Both ends of a loan of blocks between workers.

The lender pins blocks for as long as the `Borrow` call lasts, and the call's deadline bounds that. A pull counts only
if the lender confirms, after the last byte, that the lease held. All of it runs beside the step loop.
"""

import contextlib
import logging
from collections.abc import Container, Iterator
from queue import SimpleQueue
from typing import NamedTuple

import grpc

from baton import worker_pb2 as pb
from baton.block_keys import BlockKey
from baton.protocol import GRPC_OPTIONS, TOKEN_HEADER, fingerprint_mismatch, split_address
from baton.worker_pb2_grpc import WorkerStub
from kvtransfer.memory import TransferError
from kvtransfer.transports import Transports
from worker_engine.engine import Engine
from worker_engine.parallel.shard import pieces
from worker_engine.tier import ranges

log = logging.getLogger(__name__)

LEASE_S = 5.0
SLOWEST_BYTES_PER_S = 10e6
"""A lease lasts `LEASE_S`, plus what its bytes would take at this rate."""


class Want(NamedTuple):
    keys: list[BlockKey]
    targets: list[int]


class Delivery(NamedTuple):
    counts: list[int]
    """For each want, how many leading blocks arrived."""
    transport: str
    deferred: Container[int] = ()
    """The wants to ask for again, since a loan is from one tier."""


class Loans:
    def __init__(self, engine: Engine, transports: Transports, token: str) -> None:
        self._engine = engine
        self._runner = engine.runner
        self._transports = transports
        self._metadata = ((TOKEN_HEADER, token),)
        tiers = self._runner.device_tier, self._runner.host_tier
        self._tiers = [(tier, list(map(transports.endpoint, tier.memories))) for tier in tiers]
        self._channels: dict[str, grpc.Channel] = {}

    def lend(self, asks: Iterator[pb.Ask], context: grpc.ServicerContext) -> Iterator[pb.Loan]:
        ask = next(asks, pb.Ask())
        if mismatch := fingerprint_mismatch(self._runner.fingerprint, ask.fingerprint):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"the workers differ in {mismatch}")
        wants = [want.keys[:] for want in ask.wants]
        with self._engine.scheduling() as scheduler:
            cache = scheduler.cache
            pools = list(map(cache.tier_of, wants))
            pool = pools[0] if pools else cache.device
            leases = [cache.lend(keys if own is pool else []) for keys, own in zip(wants, pools, strict=True)]
        try:
            tier, endpoints = self._tiers[pool is cache.host]
            loan = pb.Loan(
                counts=[len(lease.blocks) for lease in leases],
                blocks=[block for lease in leases for block in lease.blocks],
                endpoints=endpoints,
                deferred=[index for index, own in enumerate(pools) if own is not pool],
            )
            with contextlib.ExitStack() as offers:
                lent, offer = ranges(loan.blocks, loan.blocks), self._transports.port.offer
                for piece in pieces(tier.layout.kv_heads, tier.ranks, ask.ranks):
                    loan.tickets.append(offers.enter_context(offer(tier.blocks(piece.source, piece.heads), lent)))
                yield loan
                held = next(asks, None) is not None
        finally:
            with self._engine.scheduling() as scheduler:
                scheduler.cache.take_back(*leases)
        yield pb.Loan(held=held)

    def close(self) -> None:
        for channel in self._channels.values():
            channel.close()

    def borrow(self, address: str, wants: list[Want]) -> Delivery | None:
        """All in one lease. None if the lender has failed."""
        if address not in self._channels:
            self._channels[address] = grpc.insecure_channel(address, GRPC_OPTIONS)
        asks: SimpleQueue[pb.Ask | None] = SimpleQueue()
        runner, keys = self._runner, [pb.Keys(keys=want.keys) for want in wants]
        asks.put(pb.Ask(fingerprint=runner.fingerprint, wants=keys, ranks=runner.device_tier.ranks))
        timeout_s = LEASE_S + sum(len(want.keys) for want in wants) * runner.block_bytes / SLOWEST_BYTES_PER_S
        answers = WorkerStub(self._channels[address]).Borrow(iter(asks.get, None), timeout_s, self._metadata)
        try:
            loan = next(answers)
            targets = [block for want, count in zip(wants, loan.counts, strict=True) for block in want.targets[:count]]
            transport = self._pull(split_address(address)[0], loan, targets)
            asks.put(pb.Ask())
            return Delivery(loan.counts[:], transport, set(loan.deferred)) if next(answers).held else None
        except (grpc.RpcError, TransferError) as error:
            self._channels.pop(address, None)  # If it comes back, it is a new process.
            reason = error.details() if isinstance(error, grpc.Call) else error
            log.warning("blocks from %s did not arrive, and will be computed: %s", address, reason)
            return None
        finally:
            asks.put(None)
            answers.cancel()

    def _pull(self, host: str, loan: pb.Loan, targets: list[int]) -> str:
        """Each rank's heads come straight from the lender's ranks that have them."""
        tier, wanted, transport = self._runner.device_tier, ranges(loan.blocks, targets), ""
        for piece, ticket in zip(
            pieces(tier.layout.kv_heads, len(loan.endpoints), tier.ranks), loan.tickets, strict=True
        ):
            source, target = tier.layout.columns(piece.source, piece.heads), tier.blocks(piece.target, piece.heads)
            transport = self._transports.pull(host, loan.endpoints[piece.source.rank], ticket, source, target, wanted)
        return transport
