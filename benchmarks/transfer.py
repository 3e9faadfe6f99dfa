"""Each transport between two pools on this host, beside a plain memory copy and a plain socket."""

import socket
import statistics
import threading
import time
from collections.abc import Callable

import torch

from kvtransfer.memory import Columns, Range, allocate, copy
from kvtransfer.transports import Transports

BLOCK_BYTES, BLOCKS = 368_640, 512
ROUNDS = 41
"""The four take turns, and so share any noise."""
SIZE = BLOCK_BYTES * BLOCKS
WHOLE = Columns(1, BLOCK_BYTES, 0, BLOCK_BYTES)


def gigabytes_per_s(move: Callable[[], object]) -> float:
    started_s = time.perf_counter()
    move()
    return SIZE / (time.perf_counter() - started_s) / 1e9


def main() -> None:
    source, target = (allocate(SIZE, torch.device("cpu")) for _ in range(2))
    source.bytes.fill_(1)
    scattered = [Range(block, block * 7 % BLOCKS, 1) for block in range(BLOCKS)]
    listener = socket.create_server(("127.0.0.1", 0))
    sender, receiver = socket.create_connection(listener.getsockname()), listener.accept()[0]

    def plain_socket() -> None:
        threading.Thread(target=sender.sendall, args=(source.bytes.numpy().data,)).start()
        receiver.recv_into(target.bytes.numpy().data, SIZE, socket.MSG_WAITALL)

    lender = Transports("127.0.0.1", "token", tcp_only=False)
    mapped, by_tcp = (Transports("127.0.0.1", "token", tcp_only=forced) for forced in (False, True))
    with lender.port.offer(WHOLE.of(source.bytes), scattered) as ticket:
        loan = "127.0.0.1", lender.endpoint(source), ticket, WHOLE, WHOLE.of(target.bytes), scattered
        moves: dict[str, Callable[[], object]] = {
            "one memory copy": lambda: copy(source.bytes, target.bytes, [Range(0, 0, SIZE)]),
            "shared memory": lambda: mapped.pull(*loan),
            "one socket write": plain_socket,
            "tcp": lambda: by_tcp.pull(*loan),
        }
        rounds = [list(map(gigabytes_per_s, moves.values())) for _ in range(ROUNDS)]
    for name, speeds in zip(moves, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.median(speeds):.2f} GB/s")


if __name__ == "__main__":
    main()
