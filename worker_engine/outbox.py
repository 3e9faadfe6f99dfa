"""What a worker has yet to tell one orchestrator. Steps that follow each other closely share a message."""

import contextlib
import threading
import time
from collections.abc import Iterator

from baton import worker_pb2 as pb
from baton.pace import Pace
from baton.protocol import HEARTBEAT_S


class Outbox:
    def __init__(self) -> None:
        self._report: pb.Report | None = None
        self._is_closed = False
        self._changed = threading.Condition(threading.Lock())

    @contextlib.contextmanager
    def writing(self) -> Iterator[pb.Report]:
        with self._changed:
            self._report = self._report or pb.Report()
            yield self._report
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def __iter__(self) -> Iterator[pb.Report | None]:
        """Gives None when a heartbeat is due."""
        pace = Pace()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._report or self._is_closed, HEARTBEAT_S)
                if self._is_closed:
                    return
                report, self._report = self._report, None
            yield report
            if rest_s := pace.rest_s(len(report.started) if report else 0):
                time.sleep(rest_s)
