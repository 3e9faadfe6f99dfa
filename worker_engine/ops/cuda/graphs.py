"""Decode steps as CUDA graphs: one for each of a few batch sizes, with smaller batches padded up."""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from worker_engine.models.spec import DecoderSpec
from worker_engine.ops.interface import Sizes
from worker_engine.ops.step import Sight, Step

LARGEST_GRAPH = 512

Forward = Callable[[Step], Tensor]
Replay = Callable[[], Tensor]


def graph_sizes(max_batch_size: int) -> list[int]:
    largest = min(max_batch_size, LARGEST_GRAPH)
    return [size for size in (1, 2, 4, *range(8, 64, 8), *range(64, largest, 32)) if size < largest] + [largest]


class DecodeGraphs:
    def __init__(
        self,
        decoder: Forward,
        spec: DecoderSpec,
        sizes: Sizes,
        device: torch.device,
        capture: Callable[[Replay], Replay],
    ) -> None:
        self._sizes = graph_sizes(sizes.max_batch_size)
        largest = self._sizes[-1]
        # Tokens, positions, and each sight's lengths and slots. A padding row attends to one slot, and stores nothing.
        self._padding = np.array([0, 0, *[1, -1] * 3], np.int32)[:, None].repeat(largest, axis=1)
        self._rows = torch.tensor(self._padding, device=device)
        self._tables = [
            torch.zeros(largest, -(-length // sizes.block_size), dtype=torch.int32, device=device)
            for length in (spec.max_seq_len, spec.max_seq_len * (len(spec.windows) - 1), spec.source_len)
        ]
        self._counting = torch.arange(largest + 1, dtype=torch.int32, device=device)

        def run(size: int) -> Replay:
            tokens, positions, *rows = self._rows[:, :size]
            first, second, across = (
                Sight(self._counting[: size + 1], lengths, tables[:size], slots)
                for lengths, slots, tables in zip(rows[::2], rows[1::2], self._tables, strict=True)
            )
            return lambda: decoder(Step(tokens, positions, self._counting[:size], (first, second), across))

        # Largest first, so that the others fit in the memory that it leaves in their shared pool.
        self._replays = {size: capture(run(size)) for size in reversed(self._sizes)}

    def covers(self, step: Step) -> bool:
        """Steps whose rows all need logits: they decode, or check drafts."""
        decodes = len(step.tokens) == len(step.picked) and not len(step.features)
        return decodes and len(step.tokens) <= self._sizes[-1]

    def __call__(self, step: Step) -> Tensor:
        count, rows = len(step.tokens), self._padding.copy()
        rows[:2, :count] = step.tokens, step.positions
        sights = *step.behind, step.across
        for sight, lengths, slots, tables in zip(sights, rows[2::2], rows[3::2], self._tables, strict=True):
            if len(sight.lengths):  # A graph has a run for each row.
                sizes = np.diff(sight.row_starts)
                later_rows = 0 if sight is step.across else sight.row_starts[1:].repeat(sizes) - np.arange(1, count + 1)
                lengths[:count], slots[: len(sight.slots)] = sight.lengths.repeat(sizes) - later_rows, sight.slots
                tables[:count, : sight.tables.shape[1]].copy_(torch.from_numpy(sight.tables.repeat(sizes, axis=0)))
        self._rows.copy_(torch.from_numpy(rows))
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
