"""The ops on CUDA: the reference's cuBLAS products and sampling, with everything between them fused."""

from collections.abc import Callable

import torch
import triton
from torch import Tensor

from worker_engine.models.spec import DecoderSpec
from worker_engine.ops.cuda import kernels
from worker_engine.ops.cuda.attention import choose_attention
from worker_engine.ops.cuda.graphs import Capturer, DecodeGraphs
from worker_engine.ops.interface import Rotary, Sizes, Step
from worker_engine.ops.reference import Dense, ReferenceOps

GATE_TILE = 1024


class CudaOps(ReferenceOps):
    def __init__(self, spec: DecoderSpec, sizes: Sizes, device: torch.device) -> None:
        super().__init__(spec, sizes, device)
        self._attention = choose_attention(spec, sizes, device)

    def compile(self, model: Callable[[Step], Tensor]) -> Callable[[Step], Tensor]:
        eager = super().compile(model)
        max_blocks = triton.cdiv(self.spec.max_seq_len, self.sizes.block_size)
        graphs = DecodeGraphs(model, self.sizes.max_batch_size, max_blocks, self.device, Capturer())

        def forward(step: Step) -> Tensor:
            logits = graphs(step).float() if graphs.covers(step) else eager(step)
            if not len(logits):  # No draw will wait for this step, and its blocks may be lent once it is committed.
                torch.cuda.current_stream(self.device).synchronize()
            return logits

        return forward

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

    def rotate_and_store(self, qkv: Tensor, rotary: Rotary, layer: int, step: Step) -> Tensor:
        spec, normed = self.spec, rotary.head_norms is not None
        kernels.rotate_and_store[len(qkv), spec.heads + spec.kv_heads](
            *(qkv, rotary.angles, rotary.head_norms if normed else rotary.angles, step.positions, step.slots),
            *(self.pool[:, layer, 0], self.pool[:, layer, 1], self.pool.stride(0), spec.norm_eps),
            HEADS=spec.heads,
            KV_HEADS=spec.kv_heads,
            DIM=spec.head_dim,
            PADDED_HALF=triton.next_power_of_2(spec.head_dim // 2),
            BLOCK_SIZE=self.sizes.block_size,
            NORMED=normed,
            num_warps=1,
        )
        return qkv[:, : spec.heads * spec.head_dim]

    def attend(self, queries: Tensor, layer: int, step: Step) -> Tensor:
        by_head = queries.unflatten(1, (self.spec.heads, -1))
        return self._attention(by_head, self.pool[:, layer, 0], self.pool[:, layer, 1], step).flatten(1)
