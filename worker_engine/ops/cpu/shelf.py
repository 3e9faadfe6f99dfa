"""A model's matrices as panels, in memory that the workers of one host share."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from baton.errors import ConfigError
from kvtransfer.segment import LIBC, Segment
from worker_engine.ops.cpu.panels import PAIR, round_up, to_panels
from worker_engine.ops.cpu.vectors import LANES
from worker_engine.ops.quantized import Quantized, Weight


class Panels(NamedTuple):
    """All but the first two are the fields of an instruction."""

    outputs: int
    depth: int
    weight: int
    extra: int
    scales: int
    span: int
    second_panel: int
    expert_bytes: int = 0


class Shelf:
    """Every worker writes the same bytes to the same places, so none need wait for another."""

    def __init__(self, identity: object, most_bytes: int, dtype: torch.dtype) -> None:
        self.quantized_as: torch.dtype | None = None
        self._segment = Segment.join(f"weights-{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}", most_bytes)
        self._used_bytes = 0
        self._dtype = dtype

    def put(self, weights: Sequence[Weight], biases: Sequence[Tensor]) -> Panels:
        """Of one weight, a pair is two neighbouring panels. Of two, it is a panel of each."""
        (outputs, depth), quantized = weights[0].shape, [each for each in weights if isinstance(each, Quantized)]
        if len(quantized) < len(weights):
            pairs = _pair([(each.widen() if isinstance(each, Quantized) else each).to(self._dtype) for each in weights])
            scales = span = 0
        else:
            self._note_format(quantized[0].values.dtype)
            pairs = _pair([each.codes() for each in quantized])
            pairs = pairs[:, :, :1] | pairs[:, :, 1:] << 4 if self.quantized_as == torch.uint8 else pairs
            scales, span = self._write(_pair([each.scales for each in quantized])), quantized[0].span
        bias = self._write(_pair([each.float()[:, None] for each in biases])) if biases else 0
        LIBC.malloc_trim(0)  # Or the copies of earlier matrices would stay in the heap, between small things.
        return Panels(outputs, depth, self._write(pairs), bias, scales, span, (pairs.shape[2] - 1) * LANES)

    def use_huge_pages(self) -> None:
        self._segment.use_huge_pages(self._used_bytes)

    def _note_format(self, dtype: torch.dtype) -> None:
        if self.quantized_as not in (None, dtype):
            raise ConfigError("the model's matrices are quantised in two different ways, which is not implemented")
        self.quantized_as = dtype

    def _write(self, values: Tensor) -> int:
        start, self._used_bytes = self._used_bytes, self._used_bytes + round_up(values.nbytes, 64)
        target = torch.from_numpy(self._segment.bytes[start : start + values.nbytes])
        return target.view(values.dtype).view(values.shape).copy_(values).data_ptr()


def _pair(sides: Sequence[Tensor]) -> Tensor:
    """`[pairs, depth, 2, ...16]`. The panels are interleaved, since memory is read fastest as one stream."""
    if len(sides) == 1:
        return to_panels(sides[0], PAIR).unflatten(0, (-1, 2)).transpose(1, 2)
    return torch.stack([to_panels(side, LANES) for side in sides], dim=2)
