"""Matrices of 8- or 4-bit numbers with scales. They stay so in memory; products widen them as they go."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from worker_engine.models.spec import Quantization

FP8 = torch.float8_e4m3fn
FP8_LARGEST = 448.0
FP4_SIZES = 0, 0.5, 1, 1.5, 2, 3, 4, 6
"""What the three low bits of a 4-bit float stand for. The fourth is its sign."""
INT8_SPAN, FP4_SPAN = 64, 32


class Quantized(NamedTuple):
    values: (
        Tensor  # [outputs, inputs] of int8 or FP8; or [outputs, inputs / 2] of uint8, the first of two 4-bit floats low
    )
    scales: Tensor  # [outputs, spans], in float32
    span: int
    """How many consecutive inputs share a scale."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[-2], self.values.shape[-1] * self._per_byte

    def cut(self, outputs: slice, inputs: range) -> "Quantized":
        """Where the inputs start within a span, the spans become smaller."""
        values = self.values[outputs, inputs.start // self._per_byte : inputs.stop // self._per_byte]
        if self.scales.shape[1] == 1:
            return Quantized(values, self.scales[outputs], len(inputs))
        span = math.gcd(self.span, inputs.start)
        scales = self.scales[outputs].repeat_interleave(self.span // span, dim=1)
        return Quantized(values, scales[:, inputs.start // span : -(-inputs.stop // span)], span)

    def codes(self) -> Tensor:
        """One value in each byte."""
        values = self.values.view(torch.uint8)
        return torch.stack([values & 15, values >> 4], dim=-1).flatten(-2) if self._per_byte == 2 else values

    def widen(self) -> Tensor:
        """To float32. There may be further dimensions in front."""
        values = self.values
        if self._per_byte == 2:
            values = self.scales.new_tensor([*FP4_SIZES, *(-size for size in FP4_SIZES)])[self.codes().long()]
        return values.float() * self.scales.repeat_interleave(self.span, dim=-1)[..., : values.shape[-1]]

    @property
    def _per_byte(self) -> int:
        return 2 if self.values.dtype == torch.uint8 else 1


Weight = Tensor | Quantized


def join(weights: Sequence[Weight]) -> Weight:
    """One above the other. If they are not stored alike, they are widened."""
    packed = [each for each in weights if isinstance(each, Quantized)]
    if len(packed) == len(weights) and len({(each.values.dtype, each.span) for each in packed}) == 1:
        return Quantized(
            torch.cat([each.values for each in packed]), torch.cat([each.scales for each in packed]), packed[0].span
        )
    return torch.cat([each.widen() if isinstance(each, Quantized) else each for each in weights])


def quantize(weight: Tensor, kind: Quantization) -> Quantized:
    """Rounds to the nearest, with the largest value of each span at the end of the range."""
    inputs = weight.shape[1]
    span = {"int8": INT8_SPAN, "fp8": inputs, "mxfp4": FP4_SPAN}[kind]
    values, scales = zip(*(_quantize_rows(rows, kind, span) for rows in weight.split(1024)), strict=True)
    return Quantized(torch.cat(values), torch.cat(scales), span)


def _quantize_rows(rows: Tensor, kind: Quantization, span: int) -> tuple[Tensor, Tensor]:
    spans = functional.pad(rows.float(), (0, -rows.shape[1] % span)).unflatten(1, (-1, span))
    scales = spans.abs().amax(dim=2).clamp(min=1e-20) / {"int8": 127, "fp8": FP8_LARGEST, "mxfp4": FP4_SIZES[-1]}[kind]
    if kind == "mxfp4":
        scales = scales.log2().ceil().exp2()
    scaled = (spans / scales[:, :, None]).flatten(1)[:, : rows.shape[1]]
    if kind != "mxfp4":
        return scaled.round().to(torch.int8) if kind == "int8" else scaled.to(FP8), scales
    sizes = scaled.new_tensor(FP4_SIZES)
    codes = (torch.bucketize(scaled.abs().contiguous(), (sizes[1:] + sizes[:-1]) / 2) + 8 * (scaled < 0)).to(
        torch.uint8
    )
    return codes[:, ::2] | codes[:, 1::2] << 4, scales
