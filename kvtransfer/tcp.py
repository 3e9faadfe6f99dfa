"""Between hosts: raw bytes over TCP, straight from one pool into the other.

The borrower sends a digest of the cluster token and a ticket. The lender answers with the ranges that it offered
under that ticket, and nothing else, so no offset is ever taken from the wire.
"""

import contextlib
import hashlib
import hmac
import secrets
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import torch

from kvtransfer.memory import Range, TransferError, is_plain

TICKET_BYTES = 16
TIMEOUT_S = 10.0
STAGING_BYTES = 16 << 20
BUFFERS_PER_CALL = 1024


class TcpPort:
    def __init__(self, host: str, token: str) -> None:
        self._proof = _proof(token)
        self._offers: dict[bytes, tuple[torch.Tensor, Sequence[Range]]] = {}
        self._listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, name="transfer-port", daemon=True).start()

    @contextlib.contextmanager
    def offer(self, blocks: torch.Tensor, ranges: Sequence[Range]) -> Iterator[bytes]:
        """Yields a ticket for the ranges' sources."""
        ticket = secrets.token_bytes(TICKET_BYTES)
        self._offers[ticket] = blocks, ranges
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
            _set_timeouts(connection)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            proof, ticket = bytearray(len(self._proof)), bytearray(TICKET_BYTES)
            _receive(connection, [memoryview(proof), memoryview(ticket)])
            if hmac.compare_digest(proof, self._proof) and (offer := self._offers.get(bytes(ticket))):
                blocks, ranges = offer
                for buffers in _on_host(blocks, [(source, size) for source, _, size in ranges], writes=False):
                    _move(buffers, connection.sendmsg)


def pull(address: tuple[str, int], token: str, ticket: bytes, blocks: torch.Tensor, ranges: Sequence[Range]) -> None:
    try:
        with socket.create_connection(address, TIMEOUT_S) as connection:
            _set_timeouts(connection)
            connection.sendall(_proof(token) + ticket)
            for buffers in _on_host(blocks, [(target, size) for _, target, size in ranges], writes=True):
                _receive(connection, buffers)
    except OSError as error:
        raise TransferError(f"TCP transfer from {address[0]} failed: {error}") from error


def _on_host(blocks: torch.Tensor, spans: list[tuple[int, int]], *, writes: bool) -> Iterator[list[memoryview]]:
    """Plain host memory for each span of blocks: itself, or in parts a buffer, which for a GPU is pinned."""
    if is_plain(blocks):
        data, size = blocks.view(-1).numpy().data, blocks[0].nbytes
        yield [data[start * size : (start + count) * size] for start, count in spans]
        return
    most = max(1, STAGING_BYTES // blocks[0].nbytes)
    staging = torch.empty(most, *blocks.shape[1:], dtype=torch.uint8, pin_memory=blocks.is_cuda)
    with torch.cuda.Stream(blocks.device) if blocks.is_cuda else contextlib.nullcontext():
        for part in (part for start, count in spans for part in blocks[start : start + count].split(most)):
            staged = staging[: len(part)]
            if not writes:
                staged.copy_(part)
            yield [staged.view(-1).numpy().data]
            if writes:
                part.copy_(staged)


def _set_timeouts(connection: socket.socket) -> None:
    """In the kernel. Python's own would return to it, and wait for the GIL, at every packet."""
    connection.setblocking(True)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(TIMEOUT_S), int(TIMEOUT_S % 1 * 1e6)))


def _receive(connection: socket.socket, buffers: list[memoryview]) -> None:
    _move(buffers, lambda some: connection.recvmsg_into(some, 0, socket.MSG_WAITALL)[0])


def _move(buffers: list[memoryview], call: Callable[[list[memoryview]], int]) -> None:
    """Calls for as many buffers at once as the kernel takes, until all their bytes have moved."""
    left = deque(buffers)
    while left:
        if not (count := call(list(islice(left, BUFFERS_PER_CALL)))):
            raise ConnectionError("the peer closed the connection early")
        while left and count >= len(left[0]):
            count -= len(left.popleft())
        if count:
            left[0] = left[0][count:]


def _proof(token: str) -> bytes:
    return hashlib.sha256(b"baton-transfer" + token.encode()).digest()
