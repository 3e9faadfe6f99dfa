"""Reads a part of a model from its weights: by names relative to that part, and only a rank's slice of each matrix."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from baton.errors import ConfigError
from worker_engine.models.spec import Quantization
from worker_engine.models.weights import Weights
from worker_engine.ops.quantized import FP4_SPAN, FP8, Quantized, Weight, quantize

EVERY = slice(None)


@dataclass(frozen=True)
class Reader:
    weights: Weights
    scale_block: tuple[int, int] = 128, 128
    quantization: Quantization | None = None
    """What matrices that are stored as floats become."""
    prefix: str = ""

    def within(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.weights

    def __call__(self, name: str, *shape: int) -> Tensor:
        return self.weights(self.prefix + name, *shape)

    def matrix(self, name: str, shape: tuple[int, int], outputs: slice = EVERY, inputs: range | None = None) -> Weight:
        return self.cut(self.scaled(name, self(name, *shape)), outputs, inputs)

    def cut(self, weight: Weight, outputs: slice = EVERY, inputs: range | None = None) -> Weight:
        inputs = inputs or range(weight.shape[1])
        if isinstance(weight, Quantized):
            return weight.cut(outputs, inputs)
        if self.quantization:  # Before the inputs are cut, so that the numbers do not depend on the parallel size.
            return quantize(weight[outputs], self.quantization).cut(EVERY, inputs)
        return weight[outputs, inputs.start : inputs.stop]

    def scaled(self, name: str, values: Tensor, expert: int | None = None) -> Weight:
        """An FP8 matrix with its scales: one for the whole, one for each output, or one for each block."""
        if values.dtype != FP8:
            return values
        scales = self(f"{name}_scale_inv" if f"{name}_scale_inv" in self else f"{name}_scale").float()
        scales, (outputs, inputs) = scales if expert is None else scales[expert], values.shape
        if scales.numel() in (1, outputs) and scales.shape[1:] in ((), (1,)):
            return Quantized(values, scales.reshape(-1, 1).expand(outputs, 1), inputs)
        height, span = self.scale_block
        if scales.shape != (-(-outputs // height), -(-inputs // span)):
            raise ConfigError(
                f"{self.prefix}{name} has scales of shape {list(scales.shape)}, not for {height} x {span} blocks"
            )
        return Quantized(values, scales.repeat_interleave(height, dim=0)[:outputs], span)


def from_mxfp4(blocks: Tensor, exponents: Tensor) -> Quantized:
    """`[outputs, spans, 16 bytes]`, and for each span a power of two with a bias of 127."""
    return Quantized(blocks.flatten(1), torch.exp2(exponents.float() - 127), FP4_SPAN)
