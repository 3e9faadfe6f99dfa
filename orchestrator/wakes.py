"""Wakes the answers that have new tokens, in rounds that leave the event loop time for its other work.

A write to a client costs far more than a token does. So after each round there is a rest, in proportion to how long the
round took, and tokens that arrive meanwhile share a write. With few streams, rounds and rests last microseconds.
"""

import asyncio
import time

REST_PER_ROUND = 2.0
LONGEST_REST_S, OR_PER_STREAM_S = 0.05, 0.0002
"""A round can also be slow because something else held up the loop."""


class Wakes:
    def __init__(self) -> None:
        self._due: set[asyncio.Event] = set()
        self._is_busy = False

    def soon(self, event: asyncio.Event) -> None:
        self._due.add(event)
        if not self._is_busy:
            self._is_busy = True
            asyncio.get_running_loop().call_soon(self._start_round)

    def _start_round(self) -> None:
        due, self._due, self._is_busy = self._due, set(), bool(self._due)
        for event in due:
            event.set()
        if due:  # This comes after the tasks that were just woken.
            asyncio.get_running_loop().call_soon(self._rest, time.perf_counter(), len(due))

    def _rest(self, started_s: float, streams: int) -> None:
        rest_s = min(max(LONGEST_REST_S, streams * OR_PER_STREAM_S), (time.perf_counter() - started_s) * REST_PER_ROUND)
        asyncio.get_running_loop().call_later(rest_s, self._start_round)


class News:
    """Which of an answer's choices have unread tokens. Relays hold this, and not the answer, which would be a cycle."""

    def __init__(self, wakes: Wakes) -> None:
        self.came = asyncio.Event()
        self._wakes = wakes
        self._choices: set[int] = set()
        self._is_first = True

    def tell(self, choices: range) -> None:
        self._choices.update(choices)
        if self._is_first:  # A first token does not wait its turn.
            self.came.set()
        else:
            self._wakes.soon(self.came)

    def take(self) -> set[int]:
        choices, self._choices = self._choices, set()
        self._is_first = self._is_first and not choices
        return choices
