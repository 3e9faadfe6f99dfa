"""The process of a rank other than the first. Its one argument is the pipe that its orders come by."""

import contextlib
import os
import select
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path

import orjson

from baton import worker_pb2 as pb
from baton.checkpoint import Checkpoint
from baton.config.schema import Config, ServerConfig
from baton.errors import BatonError
from kvtransfer.transports import adopt
from worker_engine.parallel.followers import from_wire
from worker_engine.parallel.sharded import ShardedModel
from worker_engine.rank import Rank

REST_AFTER_S = 0.002


def follow(pipe: Connection) -> None:
    settings = orjson.loads(pipe.recv_bytes())
    config, servers = Config.model_validate(settings["config"]), ServerConfig.model_validate(settings["servers"])
    try:
        checkpoint = Checkpoint(Path(settings["folder"]), dummy=config.load_format == "dummy")
        rank = Rank(config, servers, checkpoint, settings["index"])
    except BatonError as error:
        pipe.send_bytes(str(error).encode())
        return
    assert isinstance(rank.model, ShardedModel)
    pipe.send_bytes(b"")
    rank.model.collectives.connect(pipe.recv_bytes().decode(), rank.ops.device)
    pipe.send_bytes(b"")
    while True:
        if not pipe.poll(REST_AFTER_S):
            rank.ops.rest()
        order = pb.RankOrder.FromString(pipe.recv_bytes())
        if order.pool_bytes:
            rank.use_pool(adopt(order.pool, order.pool_bytes, rank.ops.device))
        rank.clone_blocks(zip(order.clones[::2], order.clones[1::2], strict=True))
        if order.step:
            rank.model.run(from_wire(order.step))


def _exit_with_first_rank(descriptor: int) -> None:
    """Even while loading, or waiting in a collective."""
    hang_up = select.poll()
    hang_up.register(descriptor, select.POLLHUP)
    hang_up.poll()
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_first_rank, args=(int(sys.argv[1]),), daemon=True).start()
    with contextlib.suppress(EOFError):
        follow(Connection(int(sys.argv[1])))
