"""Decode steps as CUDA graphs: one for each of a few batch sizes, with smaller batches padded up."""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from worker_engine.ops.interface import Step

LARGEST_GRAPH = 512

Forward = Callable[[Step], Tensor]
Replay = Callable[[], Tensor]


def graph_sizes(max_batch_size: int) -> list[int]:
    largest = min(max_batch_size, LARGEST_GRAPH)
    return [size for size in (1, 2, 4, *range(8, 64, 8), *range(64, largest, 32)) if size < largest] + [largest]


class DecodeGraphs:
    def __init__(
        self,
        model: Forward,
        max_batch_size: int,
        max_blocks: int,
        device: torch.device,
        capture: Callable[[Replay], Replay],
    ) -> None:
        self._sizes = graph_sizes(max_batch_size)
        largest = self._sizes[-1]
        # Tokens, positions, slots and lengths. A padding row stores nothing, and attends to one slot.
        self._padding = np.array([[0], [0], [-1], [1]], np.int32).repeat(largest, axis=1)
        self._rows = torch.tensor(self._padding, device=device)
        self._tables = torch.zeros(largest, max_blocks, dtype=torch.int32, device=device)
        self._counting = torch.arange(largest + 1, dtype=torch.int32, device=device)

        def run(size: int) -> Replay:
            tokens, positions, slots, lengths = self._rows[:, :size]
            row_starts, picked = self._counting[: size + 1], self._counting[:size]
            return lambda: model(Step(tokens, positions, slots, row_starts, lengths, self._tables[:size], picked))

        # Largest first, so that the others fit in the memory that it leaves in their shared pool.
        self._replays = {size: capture(run(size)) for size in reversed(self._sizes)}

    def covers(self, step: Step) -> bool:
        return len(step.tokens) == len(step.lengths) == len(step.picked) <= self._sizes[-1]

    def __call__(self, step: Step) -> Tensor:
        count, blocks = step.tables.shape
        rows = self._padding.copy()
        rows[:, :count] = step.tokens, step.positions, step.slots, step.lengths
        self._rows.copy_(torch.from_numpy(rows))
        self._tables[:count, :blocks].copy_(torch.from_numpy(step.tables))
        return self._replays[self._sizes[bisect_left(self._sizes, count)]]()[:count]


class Capturer:
    """Turns functions into graphs that share one memory pool and one output buffer."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._output: Tensor | None = None

    def __call__(self, run: Replay) -> Replay:
        eager = run()  # Also compiles the kernels, which a capture cannot do.
        if self._output is None:
            self._output = torch.empty_like(eager)
        graph, output = torch.cuda.CUDAGraph(), self._output[: len(eager)]
        with torch.cuda.graph(graph, pool=self._pool):
            output.copy_(run())

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
