"""The ops in plain torch: the oracle for the tuned ones, and what they fall back on."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from worker_engine.models.spec import DecoderSpec
from worker_engine.ops.interface import GATE_SHARPNESS, Activation, Draw, Ops, Rotary, Sizes
from worker_engine.ops.quantized import FP8, FP8_LARGEST, Quantized, Weight, join
from worker_engine.ops.step import Sight, Step


class Dense(NamedTuple):
    """A stack of experts has one more dimension in front."""

    weight: Tensor
    bias: Tensor | None
    scales: Tensor | None = None
    span: int = 0

    def widen(self, dtype: torch.dtype, index: Any = ...) -> Tensor:
        if self.scales is None:
            return self.weight[index]
        return Quantized(self.weight[index], self.scales[index], self.span).widen().to(dtype)


class ReferenceOps(Ops[Tensor, Dense]):
    kv_layout = "token-major"
    pool: Tensor  # [blocks, layers, 2, block_size, kv_heads, head_dim]

    def __init__(self, spec: DecoderSpec, sizes: Sizes, device: torch.device) -> None:
        super().__init__(spec, sizes)
        self.device = device
        self.block_rows = spec.kv_layers * 2 * sizes.block_size
        self.head_bytes = spec.head_dim * sizes.kv_dtype.itemsize

    def use_pool(self, pool: Tensor) -> None:
        spec, sizes = self.spec, self.sizes
        self.pool = pool.view(sizes.kv_dtype).view(
            -1, spec.kv_layers, 2, sizes.block_size, spec.kv_heads, spec.head_dim
        )

    def compile(self, program: Callable[[Step], Tensor]) -> Callable[[Step], Tensor]:
        def move(part: Any) -> Any:
            if isinstance(part, tuple):
                return Sight(*map(move, part)) if isinstance(part, Sight) else tuple(map(move, part))
            return torch.as_tensor(part, device=self.device)

        return lambda step: program(Step(*map(move, step))).float()

    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return draw_tokens(logits, draws)

    def constant(self, values: Tensor) -> Tensor:
        return values.to(self.device, torch.float32).contiguous()

    def matrix(self, weight: Weight, bias: Tensor | None = None) -> Dense:
        def own(tensor: Tensor, dtype: torch.dtype) -> Tensor:
            return torch.empty(tensor.shape, dtype=dtype, device=self.device).copy_(tensor)

        bias = None if bias is None else own(bias, self.sizes.dtype)
        if isinstance(weight, Quantized):
            return Dense(own(weight.values, weight.values.dtype), bias, own(weight.scales, torch.float32), weight.span)
        return Dense(own(weight, self.sizes.dtype), bias)

    def gated_matrix(self, gate: Weight, up: Weight, biases: Sequence[Tensor] = ()) -> Dense:
        return self.matrix(join([gate, up]), torch.cat(list(biases)) if biases else None)

    def stack(self, matrices: Iterable[Dense], count: int) -> Dense:
        stacks: list[Any] = []
        for index, matrix in enumerate(matrices):
            stacks = stacks or [None if part is None else part.new_empty(count, *part.shape) for part in matrix[:3]]
            for stack, part in zip(stacks, matrix[:3], strict=True):
                if part is not None:
                    stack[index] = part
        return Dense(stacks[0], stacks[1], stacks[2], matrix.span)

    def embed(self, table: Dense, step: Step) -> Tensor:
        if not len(step.features):
            return table.widen(self.sizes.dtype, step.tokens)
        embedded = table.widen(self.sizes.dtype, step.tokens.clamp(min=0))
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
        y = self._multiply(x, matrix)
        return functional.gelu(y, approximate="none" if activation == "gelu" else "tanh") if activation else y

    def add_linear(self, residual: Tensor | None, x: Tensor, matrix: Dense) -> Tensor:
        if residual is None or matrix.scales is not None:
            return _add(residual, self._multiply(x, matrix))
        residual.addmm_(x, matrix.weight.T)
        return residual if matrix.bias is None else residual.add_(matrix.bias)

    def gated_linear(self, x: Tensor, matrix: Dense) -> Tensor:
        return self._gate(self._multiply(x, matrix), limit=0)

    def add_experts(self, residual: Tensor | None, x: Tensor, scores: Tensor, gate_up: Dense, down: Dense) -> Tensor:
        experts = self.spec.experts
        assert experts
        weights, chosen = scores.float().softmax(dim=1).topk(experts.chosen)  # [rows, chosen]
        if experts.renormalized:
            weights /= weights.sum(dim=1, keepdim=True)
        multiply = self._expert_products(chosen.flatten())
        outputs = multiply(self._gate(multiply(x, gate_up), experts.limit), down).unflatten(0, chosen.shape)
        return _add(residual, (outputs * weights[:, :, None].to(x.dtype)).sum(dim=1))

    def sum_ranks(self, x: Tensor) -> Tensor:
        if self.sum_over_ranks:
            self.sum_over_ranks(x)
        return x

    def store(self, qkv: Tensor, layer: int, step: Step, rotary: Rotary | None = None) -> Tensor:
        kv_heads, block_size, (group, place) = self.spec.kv_heads, self.sizes.block_size, self.spec.place(layer)
        queries, keys, values = qkv.unflatten(1, (-1, self.spec.head_dim)).tensor_split([-2 * kv_heads, -kv_heads], 1)
        if rotary and rotary.head_norms is not None:
            queries, keys = self.norm(queries, rotary.head_norms[0]), self.norm(keys, rotary.head_norms[1])
        if rotary:
            queries, keys = (_rotate(heads, rotary.angles[step.positions]) for heads in (queries, keys))
        slots = step.behind[group].slots
        for side, heads in enumerate([keys, values]):
            heads = heads.clamp(-FP8_LARGEST, FP8_LARGEST) if self.pool.dtype == FP8 else heads
            self.pool[:, place, side][slots // block_size, slots % block_size] = heads.to(self.pool.dtype)
        return queries.flatten(1)

    def attend(
        self, queries: Tensor, layer: int, step: Step, *, causal: bool = True, sinks: Tensor | None = None
    ) -> Tensor:
        spec, (group, place), outputs = self.spec, self.spec.place(layer), []
        sight, window = step.behind[group] if causal else step.across, spec.windows[group]
        runs = queries.unflatten(1, (spec.kv_heads, -1, spec.head_dim)).split(sight.row_starts.diff().tolist())
        for run, length, table in zip(runs, sight.lengths.tolist(), sight.tables, strict=True):
            at = torch.arange(max(0, length - len(run) - window + 1) if window else 0, length, device=self.device)
            keys, values = (
                self.pool[:, place][table[at // self.sizes.block_size], :, at % self.sizes.block_size].float().unbind(1)
            )
            scores = torch.einsum("rhgd,khd->rhgk", run.float(), keys) / math.sqrt(spec.head_dim)
            if causal:
                age = (at[-len(run) :, None] - at)[:, None, None]
                scores.masked_fill_((age < 0) | (age >= (window or length)), -torch.inf)
            total = scores.logsumexp(dim=3, keepdim=True)
            total = total if sinks is None else total.logaddexp(sinks.view(spec.kv_heads, -1, 1))
            outputs.append(torch.einsum("rhgk,khd->rhgd", (scores - total).exp(), values))
        return torch.cat(outputs).flatten(1).to(queries.dtype)

    def _multiply(self, x: Tensor, matrix: Dense) -> Tensor:
        return functional.linear(x, matrix.widen(x.dtype), matrix.bias)

    def _gate(self, gate_up: Tensor, limit: float) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        if not limit:
            return functional.silu(gate) * up
        gate = gate.clamp(max=limit)
        return gate * (gate * GATE_SHARPNESS).sigmoid() * (up.clamp(-limit, limit) + 1)

    def _expert_products(self, chosen: Tensor) -> Callable[[Tensor, Dense], Tensor]:
        """A product with a row for each choice. Its input has as many rows, or one for each token."""

        def multiply(x: Tensor, stack: Dense) -> Tensor:
            y = torch.einsum("ri,roi->ro", x.repeat_interleave(len(chosen) // len(x), 0), stack.widen(x.dtype, chosen))
            return y if stack.bias is None else y + stack.bias[chosen]

        return multiply


def draw_tokens(logits: Tensor, draws: Sequence[Draw]) -> list[int]:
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


def _add(residual: Tensor | None, y: Tensor) -> Tensor:
    return y if residual is None else residual.add_(y)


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
