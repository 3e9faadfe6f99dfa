"""Choosing a token on the CPU: a row at a time, sorting only the tokens that could be kept."""

import numpy as np

from worker_engine.ops.interface import Draw

LOWEST = float(np.finfo(np.float32).min)
STRETCH = 256


def draw_token(logits: np.ndarray, draw: Draw) -> int:
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        logits = np.nan_to_num(logits, nan=LOWEST)
        best = int(logits.argmax())
    if not draw.temperature:
        return best
    with np.errstate(over="ignore"):
        weights = np.exp((logits - logits[best]) / np.float32(draw.temperature))
    if floor := max(_lightest_kept(weights, draw), draw.min_p):
        weights *= weights >= floor

    # A running sum is serial, so it is taken over stretches first, and then within one.
    stretch, rest = _locate(np.add.reduceat(weights, np.arange(0, len(weights), STRETCH)), draw.uniform)
    return stretch * STRETCH + _locate(weights[stretch * STRETCH :][:STRETCH], rest)[0]


def _lightest_kept(weights: np.ndarray, draw: Draw) -> float:
    """The weight of the last token that top-k and then top-p keep."""
    floor = 0.0
    if 0 < draw.top_k < len(weights):
        floor = float(np.partition(weights, -draw.top_k)[-draw.top_k])
        weights = weights[weights >= floor]
    if draw.top_p < 1:
        total = float(weights.sum())
        # Together, the tokens under this weight make up less than what top-p cuts.
        ranked = np.sort(weights[weights >= min(1, total * (1 - draw.top_p) / len(weights))])[::-1]
        last = int(np.searchsorted(ranked.cumsum(dtype=np.float64), draw.top_p * total))
        floor = float(ranked[min(last, len(ranked) - 1)])
    return floor


def _locate(weights: np.ndarray, fraction: float) -> tuple[int, float]:
    """Which weight holds the point `fraction` of the way through their sum, and how far into it the point is."""
    mass = weights.cumsum(dtype=np.float64)
    point = min(max(fraction, 0), 1 - 2**-40) * mass[-1]
    index = int(np.searchsorted(mass, point, side="right"))
    return index, 1 - (mass[index] - point) / weights[index]
