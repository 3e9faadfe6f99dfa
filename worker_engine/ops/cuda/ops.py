"""The ops on CUDA: the reference's cuBLAS products and sampling, with everything between them fused."""

from collections.abc import Callable

import torch
import triton
from torch import Tensor

from worker_engine.models.spec import DecoderSpec
from worker_engine.ops.cuda import kernels
from worker_engine.ops.cuda.attention import choose_attention
from worker_engine.ops.cuda.graphs import Capturer, DecodeGraphs
from worker_engine.ops.interface import Rotary, Sizes
from worker_engine.ops.reference import Dense, ReferenceOps
from worker_engine.ops.step import Step

GATE_TILE = 1024


class CudaOps(ReferenceOps):
    def __init__(self, spec: DecoderSpec, sizes: Sizes, device: torch.device) -> None:
        super().__init__(spec, sizes, device)
        self._attention = choose_attention(spec, sizes, device)

    def compile_decoder(self, decoder: Callable[[Step], Tensor]) -> Callable[[Step], Tensor]:
        eager, graphs = self.compile(decoder), DecodeGraphs(decoder, self.spec, self.sizes, self.device, Capturer())
        return lambda step: graphs(step).float() if graphs.covers(step) else eager(step)

    def finish(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def norm(self, x: Tensor, scale: Tensor) -> Tensor:
        y, width = torch.empty_like(x), x.shape[1]
        if len(x):
            kernels.norm[(len(x),)](x, scale, y, self.spec.norm_eps, WIDTH=width, PADDED=triton.next_power_of_2(width))
        return y

    def gated_linear(self, x: Tensor, matrix: Dense) -> Tensor:
        width = len(matrix.weight) // 2
        y = x.new_empty((len(x), width))
        kernels.gate[len(x), triton.cdiv(width, GATE_TILE)](self.linear(x, matrix), y, WIDTH=width, TILE=GATE_TILE)
        return y

    def store(self, qkv: Tensor, layer: int, step: Step, rotary: Rotary | None = None) -> Tensor:
        spec, (angles, head_norms) = self.spec, rotary or (None, None)
        heads = qkv.shape[1] // spec.head_dim - 2 * spec.kv_heads
        kernels.store[len(qkv), heads + spec.kv_heads](
            *(qkv, angles, head_norms, step.positions, step.slots),
            *(self.pool[:, layer, 0], self.pool[:, layer, 1], self.pool.stride(0), spec.norm_eps),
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

    def attend(self, queries: Tensor, layer: int, step: Step, *, causal: bool = True) -> Tensor:
        by_head, sight = queries.unflatten(1, (self.spec.heads, -1)), step.behind if causal else step.across
        return self._attention(by_head, self.pool[:, layer, 0], self.pool[:, layer, 1], sight, causal).flatten(1)
