"""What one worker has pulled from each of its peers."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from baton import worker_pb2 as pb
from baton.protocol import HOST_TRANSPORT


@dataclass
class Pulled:
    transport: str = ""
    bytes: int = 0
    seconds: float = 0.0

    def add(self, transport: str, size_bytes: int, seconds: float) -> None:
        self.transport = transport
        self.bytes += size_bytes
        self.seconds += seconds


class Pulls:
    def __init__(self) -> None:
        self.by_address: dict[str, Pulled] = {}
        self._lenders: dict[int, str] = {}  # By leg.

    def expect(self, leg: int, lenders: Sequence[pb.Lender]) -> None:
        """A report does not say which of several lenders answered, so only legs with one are counted."""
        if len(lenders) == 1:
            self._lenders[leg] = lenders[0].address

    def forget(self, leg: int) -> None:
        self._lenders.pop(leg, None)

    def note(self, started: pb.Started) -> None:
        for transfer in started.transfers:
            if transfer.transport != HOST_TRANSPORT and (address := self._lenders.get(started.leg)):
                self.by_address.setdefault(address, Pulled()).add(transfer.transport, transfer.bytes, transfer.seconds)

    def keep_only(self, addresses: Container[str]) -> None:
        self.by_address = {address: each for address, each in self.by_address.items() if address in addresses}
