"""Between hosts: raw bytes over TCP, straight from one pool into the other.

The borrower sends a digest of the cluster token and a ticket. The lender answers with the ranges that it offered
under that ticket, and nothing else, so no offset is ever taken from the wire.
"""

import contextlib
import hashlib
import hmac
import secrets
import socket
import threading
from collections.abc import Iterator, Sequence

import torch

from kvtransfer.memory import Range, TransferError

TICKET_BYTES = 16
TIMEOUT_S = 10.0
STAGING_BYTES = 16 << 20


class TcpPort:
    def __init__(self, host: str, token: str) -> None:
        self._proof = _proof(token)
        self._offers: dict[bytes, list[torch.Tensor]] = {}
        self._listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, name="transfer-port", daemon=True).start()

    @contextlib.contextmanager
    def offer(self, blocks: torch.Tensor, ranges: Sequence[Range]) -> Iterator[bytes]:
        """Yields a ticket for the ranges' sources."""
        ticket = secrets.token_bytes(TICKET_BYTES)
        self._offers[ticket] = [blocks[source : source + size] for source, _, size in ranges]
        try:
            yield ticket
        finally:
            del self._offers[ticket]

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            with contextlib.suppress(OSError):
                connection, _ = self._listener.accept()
                threading.Thread(target=self._send, args=(connection,), name="transfer-send", daemon=True).start()

    def _send(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            connection.settimeout(TIMEOUT_S)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            proof, ticket = bytearray(len(self._proof)), bytearray(TICKET_BYTES)
            _receive(connection, memoryview(proof))
            _receive(connection, memoryview(ticket))
            if hmac.compare_digest(proof, self._proof):
                for part, staged in _on_host(self._offers.get(bytes(ticket), [])):
                    if staged is not part:
                        staged.copy_(part)
                    connection.sendall(staged.view(-1).numpy().data)


def pull(address: tuple[str, int], token: str, ticket: bytes, blocks: torch.Tensor, ranges: Sequence[Range]) -> None:
    try:
        with socket.create_connection(address, TIMEOUT_S) as connection:
            connection.sendall(_proof(token) + ticket)
            for part, staged in _on_host([blocks[target : target + size] for _, target, size in ranges]):
                _receive(connection, staged.view(-1).numpy().data)
                if staged is not part:
                    part.copy_(staged)
    except OSError as error:
        raise TransferError(f"TCP transfer from {address[0]} failed: {error}") from error


def _on_host(spans: list[torch.Tensor]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The spans in parts, each with plain host memory for it: itself, or a buffer, which for a GPU is pinned."""
    if not spans:
        return
    count, on_gpu = max(1, STAGING_BYTES // spans[0][0].nbytes), spans[0].is_cuda
    staging = torch.empty(count, *spans[0].shape[1:], dtype=torch.uint8, pin_memory=on_gpu)
    with torch.cuda.Stream(spans[0].device) if on_gpu else contextlib.nullcontext():
        for span in spans:
            for part in span.split(count):
                yield part, part if part.is_cpu and part.is_contiguous() else staging[: len(part)]


def _receive(connection: socket.socket, buffer: memoryview) -> None:
    while buffer:
        if not (count := connection.recv_into(buffer)):
            raise ConnectionError("the peer closed the connection early")
        buffer = buffer[count:]


def _proof(token: str) -> bytes:
    return hashlib.sha256(b"baton-transfer" + token.encode()).digest()
