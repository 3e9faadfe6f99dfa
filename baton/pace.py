"""Spaces out one stream's messages, since a message costs both ends far more than its contents do.

A few in a row go at once. After that they are further apart the more requests the stream carries, and so only a worker
whose steps are long anyway ever has a step's tokens held back.
"""

import math
import time

BURST = 4
LEAST_GAP_S, MOST_GAP_S = 0.003, 0.015
RECENT_S = 0.3
GAP_PER_RECENT_REQUEST_S = 0.0006


class Pace:
    def __init__(self) -> None:
        self._sent_s = self._free_s = self._requests = 0.0

    def rest_s(self, requests: int) -> float:
        """How long to wait after sending a message in which so many requests began."""
        now_s = time.monotonic()
        self._requests = self._requests * math.exp((self._sent_s - now_s) / RECENT_S) + requests
        gap_s = min(max(LEAST_GAP_S, self._requests * GAP_PER_RECENT_REQUEST_S), MOST_GAP_S)
        self._sent_s, self._free_s = now_s, max(self._free_s, now_s - BURST * LEAST_GAP_S) + gap_s
        return max(0.0, self._free_s - now_s)
