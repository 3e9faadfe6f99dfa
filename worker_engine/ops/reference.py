"""The ops in plain torch: the oracle for the tuned ones, and what they fall back on."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvtransfer.memory import Memory, allocate
from worker_engine.models.spec import DecoderSpec
from worker_engine.ops.interface import Activation, Draw, Ops, Rotary, Sizes
from worker_engine.ops.step import Sight, Step


class Dense(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class ReferenceOps(Ops[Tensor, Dense]):
    kv_layout = "token-major"
    pool: Tensor  # [blocks, layers, 2, block_size, kv_heads, head_dim]

    def __init__(self, spec: DecoderSpec, sizes: Sizes, device: torch.device) -> None:
        super().__init__(spec, sizes)
        self.device = device
        self._block_shape = spec.kv_layers, 2, sizes.block_size, spec.kv_heads, spec.head_dim

    @property
    def block_bytes(self) -> int:
        return math.prod(self._block_shape) * self.sizes.kv_dtype.itemsize

    def allocate_pool(self, blocks: int) -> Memory:
        memory = allocate(blocks * self.block_bytes, self.device)
        self.pool = memory.bytes.view(self.sizes.kv_dtype).view(blocks, *self._block_shape)
        return memory

    def compile(self, program: Callable[[Step], Tensor]) -> Callable[[Step], Tensor]:
        def move(part: Any) -> Any:
            return Sight(*map(move, part)) if isinstance(part, Sight) else torch.as_tensor(part, device=self.device)

        return lambda step: program(Step(*map(move, step))).float()

    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        logits = logits.nan_to_num(nan=torch.finfo(logits.dtype).min)
        tokens = logits.argmax(dim=1)
        if any(draw.temperature for draw in draws):
            temperature, top_k, top_p, min_p, uniform = torch.tensor(draws, device=logits.device).T[:, :, None]
            weights = ((logits - logits.amax(dim=1, keepdim=True)) / temperature.clamp(min=1e-30)).exp()
            floor = min_p
            if any(draw.top_k or draw.top_p < 1 for draw in draws):
                floor = floor.maximum(_lightest_kept(weights, top_k.long(), top_p))
            mass = weights.where(weights >= floor, 0).cumsum(dim=1, dtype=torch.float64)
            drawn = (mass <= uniform.clamp(max=1 - 2**-24) * mass[:, -1:]).sum(dim=1)
            tokens = drawn.where(temperature[:, 0] > 0, tokens)
        return tokens.tolist()

    def constant(self, values: Tensor) -> Tensor:
        return values.to(self.device, torch.float32).contiguous()

    def matrix(self, weight: Tensor, bias: Tensor | None = None) -> Dense:
        place = self.device, self.sizes.dtype
        return Dense(weight.to(*place), None if bias is None else bias.to(*place))

    def gated_matrix(self, gate: Tensor, up: Tensor) -> Dense:
        return self.matrix(torch.cat([gate, up]))

    def embed(self, table: Dense, step: Step) -> Tensor:
        if not len(step.features):
            return functional.embedding(step.tokens, table.weight)
        embedded = functional.embedding(step.tokens.clamp(min=0), table.weight)
        return embedded.where(step.tokens[:, None] >= 0, self.features(embedded.shape[1], step))

    def features(self, width: int, step: Step) -> Tensor:
        return functional.embedding((-1 - step.tokens).clamp(min=0), step.features).to(self.sizes.dtype)

    def add_positions(self, x: Tensor, table: Tensor, step: Step) -> Tensor:
        return x.add_(functional.embedding(step.positions, table))

    def pick(self, x: Tensor, step: Step) -> Tensor:
        return x.index_select(0, step.picked)

    def norm(self, x: Tensor, scale: Tensor) -> Tensor:
        return (functional.rms_norm(x.float(), x.shape[-1:], eps=self.spec.norm_eps) * scale).to(x.dtype)

    def layer_norm(self, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        return functional.layer_norm(x.float(), x.shape[-1:], scale, bias, self.spec.norm_eps).to(x.dtype)

    def linear(self, x: Tensor, matrix: Dense, activation: Activation | None = None) -> Tensor:
        y = functional.linear(x, *matrix)
        return functional.gelu(y, approximate="none" if activation == "gelu" else "tanh") if activation else y

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Dense) -> Tensor:
        residual.addmm_(x, matrix.weight.T)
        return residual if matrix.bias is None else residual.add_(matrix.bias)

    def gated_linear(self, x: Tensor, matrix: Dense) -> Tensor:
        gate, up = self.linear(x, matrix).chunk(2, dim=1)
        return functional.silu(gate) * up

    def store(self, qkv: Tensor, layer: int, step: Step, rotary: Rotary | None = None) -> Tensor:
        kv_heads, block_size = self.spec.kv_heads, self.sizes.block_size
        queries, keys, values = qkv.unflatten(1, (-1, self.spec.head_dim)).tensor_split([-2 * kv_heads, -kv_heads], 1)
        if rotary and rotary.head_norms is not None:
            queries, keys = self.norm(queries, rotary.head_norms[0]), self.norm(keys, rotary.head_norms[1])
        if rotary:
            queries, keys = (_rotate(heads, rotary.angles[step.positions]) for heads in (queries, keys))
        for side, heads in enumerate([keys, values]):
            self.pool[:, layer, side][step.slots // block_size, step.slots % block_size] = heads.to(self.pool.dtype)
        return queries.flatten(1)

    def attend(self, queries: Tensor, layer: int, step: Step, *, causal: bool = True) -> Tensor:
        outputs, sight = [], step.behind if causal else step.across
        groups = queries.unflatten(1, (self.spec.heads, -1)).split(sight.row_starts.diff().tolist())
        for group, length, table in zip(groups, sight.lengths.tolist(), sight.tables, strict=True):
            keys, values = (self.pool[table, layer, side].flatten(0, 1)[:length].to(group.dtype) for side in (0, 1))
            everything = torch.ones(len(group), length, dtype=torch.bool, device=self.device)
            visible = everything.tril(length - len(group)) if causal else everything
            by_head = group.transpose(0, 1), keys.transpose(0, 1), values.transpose(0, 1)
            outputs.append(functional.scaled_dot_product_attention(*by_head, visible, enable_gqa=True).transpose(0, 1))
        return torch.cat(outputs).flatten(1)


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    (low, high), (cos, sin) = heads.chunk(2, dim=2), angles[:, None].unbind(dim=2)  # [rows, heads, head_dim / 2]
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2).to(heads.dtype)


def _lightest_kept(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The weight of the last token that top-k and then top-p keep: `[rows, 1]`."""
    vocab = weights.shape[1]
    ranked = weights.sort(dim=1, descending=True).values
    kth = ranked.gather(1, top_k.where(top_k > 0, vocab).clamp(max=vocab) - 1)
    mass = ranked.where(ranked >= kth, 0).cumsum(dim=1, dtype=torch.float64)
    return ranked.gather(1, (mass < top_p * mass[:, -1:]).sum(dim=1, keepdim=True))
