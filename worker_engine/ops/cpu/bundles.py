"""Which rows of a step share a task of attention.

A span is some consecutive rows of one run. A long run is cut into several, and short runs that begin with the same
blocks are bundled, so that what they share is read once.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from worker_engine.ops.cpu.tape import Geometry
from worker_engine.ops.step import Sight

LEAST_SHARED_TOKENS = 128
TASKS_PER_CORE = 3
"""Bundles stay small enough to leave so many, or the cores would finish far apart."""


class Bundles(NamedTuple):
    spans: np.ndarray  # [spans, 2]: the run and the first row
    starts: np.ndarray  # [bundles + 1]: where each begins among the spans
    shared: np.ndarray  # [bundles]: how many leading positions its spans share


NO_BUNDLES = Bundles(np.zeros((0, 2), np.int32), np.zeros(1, np.int32), np.zeros(0, np.int32))


def bundle(sight: Sight, geometry: Geometry, cores: int = 0) -> Bundles:
    """Without a number of cores, each span stays alone."""
    rows = list(pairwise(sight.row_starts.tolist()))
    teams = list(_teams(sight, geometry, cores)) if len(rows) > 1 and cores else []
    taken = {run for runs, _ in teams for run in runs}
    bundles = [([(run, rows[run][0]) for run in runs], shared) for runs, shared in teams]
    for run, (start, stop) in enumerate(rows):
        if run not in taken:  # The longest go first.
            bundles += [([(run, row)], 0) for row in reversed(range(start, stop, geometry.task_tokens))]
    return Bundles(
        np.array([span for spans, _ in bundles for span in spans], np.int32).reshape(-1, 2),
        np.array(list(accumulate((len(spans) for spans, _ in bundles), initial=0)), np.int32),
        np.array([shared for _, shared in bundles], np.int32),
    )


def _teams(sight: Sight, geometry: Geometry, cores: int) -> Iterator[tuple[list[int], int]]:
    """Runs that fit in a task together, with how many positions they share."""
    size, counts = geometry.block_size, np.diff(sight.row_starts)
    settled, probe = (sight.lengths - counts) // size, (LEAST_SHARED_TOKENS - 1) // size
    kin = defaultdict(list)
    for run in np.flatnonzero((settled > probe) & (2 * counts <= geometry.task_tokens)).tolist():
        kin[sight.tables[run, probe]].append(run)
    most = max(2, len(counts) * geometry.kv_heads // (TASKS_PER_CORE * cores))
    for runs in kin.values():
        step = min(most, geometry.task_tokens // counts[runs].max()) if len(runs) > 1 else 1
        for team in (runs[at : at + step] for at in range(0, len(runs) - 1, step)):
            tables = sight.tables[team, : settled[team].min()]
            yield team, size * int(np.append((tables != tables[0]).any(axis=0), True).argmax())
