"""The ops on CUDA: the reference's cuBLAS products and sampling, with everything between them fused."""

import functools
from collections.abc import Callable

import torch
import triton
from torch import Tensor

from worker_engine.models.spec import DecoderSpec
from worker_engine.ops.cuda import kernels, products
from worker_engine.ops.cuda.attention import Reach, choose_attention
from worker_engine.ops.cuda.graphs import Capturer, DecodeGraphs
from worker_engine.ops.interface import GATE_SHARPNESS, Rotary, Sizes
from worker_engine.ops.quantized import Quantized, Weight
from worker_engine.ops.reference import Dense, ReferenceOps
from worker_engine.ops.step import Step

GATE_TILE = 1024
FREE_TOKENS = 16
"""A product is bound by reading the weights far beyond this, but in a graph each row reads its KV anew."""


class CudaOps(ReferenceOps):
    def __init__(self, spec: DecoderSpec, sizes: Sizes, device: torch.device) -> None:
        super().__init__(spec, sizes, device)
        self.free_tokens = 0 if spec.experts else min(FREE_TOKENS, sizes.max_batch_size)
        self._attention = choose_attention(spec, sizes, device)

    def compile_decoder(self, decoder: Callable[[Step], Tensor]) -> Callable[[Step], Tensor]:
        eager, graphs = self.compile(decoder), DecodeGraphs(decoder, self.spec, self.sizes, self.device, Capturer())
        return lambda step: graphs(step).float() if graphs.covers(step) else eager(step)

    def finish(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def matrix(self, weight: Weight, bias: Tensor | None = None) -> Dense:
        if isinstance(weight, Quantized) and weight.span < weight.shape[1] and weight.span % products.SHALLOWEST_TILE:
            weight = weight.widen()
        return super().matrix(weight, bias)

    def norm(self, x: Tensor, scale: Tensor) -> Tensor:
        y, width = torch.empty_like(x), x.shape[1]
        if len(x):
            kernels.norm[(len(x),)](x, scale, y, self.spec.norm_eps, WIDTH=width, PADDED=triton.next_power_of_2(width))
        return y

    def store(self, qkv: Tensor, layer: int, step: Step, rotary: Rotary | None = None) -> Tensor:
        spec, (angles, head_norms), (group, place) = self.spec, rotary or (None, None), self.spec.place(layer)
        heads = qkv.shape[1] // spec.head_dim - 2 * spec.kv_heads
        kernels.store[len(qkv), heads + spec.kv_heads](
            *(qkv, angles, head_norms, step.positions, step.behind[group].slots),
            *(self.pool[:, place, 0], self.pool[:, place, 1], self.pool.stride(0), spec.norm_eps),
            HEADS=heads,
            KV_HEADS=spec.kv_heads,
            DIM=spec.head_dim,
            PADDED_HALF=triton.next_power_of_2(spec.head_dim // 2),
            BLOCK_SIZE=self.sizes.block_size,
            NORMED=head_norms is not None,
            ROTATED=angles is not None,
            num_warps=1,
        )
        return qkv[:, : heads * spec.head_dim]

    def attend(
        self, queries: Tensor, layer: int, step: Step, *, causal: bool = True, sinks: Tensor | None = None
    ) -> Tensor:
        by_head, (group, place) = queries.unflatten(1, (self.spec.heads, -1)), self.spec.place(layer)
        sight, reach = step.behind[group] if causal else step.across, Reach(causal, self.spec.windows[group], sinks)
        return self._attention(by_head, self.pool[:, place, 0], self.pool[:, place, 1], sight, reach).flatten(1)

    def _multiply(self, x: Tensor, matrix: Dense) -> Tensor:
        return super()._multiply(x, matrix) if matrix.scales is None else products.multiply(x, matrix)

    def _gate(self, gate_up: Tensor, limit: float) -> Tensor:
        y = gate_up.new_empty(len(gate_up), width := gate_up.shape[1] // 2)
        kernels.gate[len(y), triton.cdiv(width, GATE_TILE)](
            gate_up, y, WIDTH=width, TILE=GATE_TILE, LIMIT=float(limit), SHARPNESS=GATE_SHARPNESS if limit else 1.0
        )
        return y

    def _expert_products(self, chosen: Tensor) -> Callable[[Tensor, Dense], Tensor]:
        assert self.spec.experts
        return functools.partial(products.multiply, routes=products.route(chosen, self.spec.experts.count))
