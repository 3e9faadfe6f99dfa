"""The decoder of every text model. The families differ only in their `DecoderSpec`, and in what they call experts.

Under tensor parallelism a rank computes some heads and some of each MLP. Only the first adds the residual and the
biases of the outputs, so that the ranks' results just sum.
"""

from dataclasses import replace
from typing import Generic

import torch

from worker_engine.models.mlp import DenseMlp, SparseMlp
from worker_engine.models.reader import Reader
from worker_engine.models.spec import DecoderSpec
from worker_engine.ops.interface import Matrix, Ops, Rotary, Rows
from worker_engine.ops.quantized import Quantized, Weight, join
from worker_engine.ops.step import Step
from worker_engine.parallel.shard import Shard

WHOLE = Shard()


class Decoder(Generic[Rows, Matrix]):
    def __init__(
        self, spec: DecoderSpec, read: Reader, ops: Ops[Rows, Matrix], shard: Shard = WHOLE, prefix: str = "model"
    ) -> None:
        self.ops = ops
        own, angles = read.within(prefix), ops.constant(rotary_angles(spec))
        # The largest come first, while there is room for the copies that loading makes.
        self.embedding = ops.matrix(_read_vocabulary(own, "embed_tokens.weight", spec, shard))
        self.head = (
            self.embedding
            if spec.tied_embeddings
            else ops.matrix(_read_vocabulary(read, "lm_head.weight", spec, shard))
        )
        self.layers = [Layer(spec, own.within(f"layers.{i}"), ops, shard, i, angles) for i in range(spec.layers)]
        self.norm = ops.constant(own("norm.weight", spec.hidden_size))

    def __call__(self, step: Step) -> Rows:
        """Writes the step's KV into the pool, and returns logits: `[picked rows, vocab]`."""
        x = self.ops.sum_ranks(self.ops.embed(self.embedding, step))
        for layer in self.layers:
            x = layer(x, step)
        return self.ops.linear(self.ops.norm(self.ops.pick(x, step), self.norm), self.head)


class Layer(Generic[Rows, Matrix]):
    def __init__(
        self, spec: DecoderSpec, read: Reader, ops: Ops[Rows, Matrix], shard: Shard, index: int, angles: torch.Tensor
    ) -> None:
        attention, hidden, dim = read.within("self_attn"), spec.hidden_size, spec.head_dim
        heads, kv_heads = shard.heads(spec), shard.kv_heads(spec.kv_heads)
        sides = [
            (f"{side}_proj", count * dim, slice(own.start * dim, own.stop * dim))
            for side, count, own in (
                ("q", spec.heads, heads),
                ("k", spec.kv_heads, kv_heads),
                ("v", spec.kv_heads, kv_heads),
            )
        ]
        head_norms = [attention(f"{side}_norm.weight", dim) for side in "qk" if spec.qk_norm]
        self.ops, self.index, self.is_first_rank = ops, index, not shard.rank
        self.attention_norm = ops.constant(read("input_layernorm.weight", hidden))
        self.qkv = ops.matrix(
            join([attention.matrix(f"{name}.weight", (size, hidden), own) for name, size, own in sides]),
            torch.cat([attention(f"{name}.bias", size)[own] for name, size, own in sides]) if spec.qkv_bias else None,
        )
        self.rotary = Rotary(angles, ops.constant(torch.stack(head_norms)) if head_norms else None)
        self.sinks = ops.constant(attention("sinks", spec.heads)[heads.start : heads.stop]) if spec.sinks else None
        self.output = ops.matrix(
            attention.matrix(
                "o_proj.weight", (hidden, spec.heads * dim), inputs=range(heads.start * dim, heads.stop * dim)
            ),
            attention("o_proj.bias", hidden) if spec.output_bias and self.is_first_rank else None,
        )
        self.mlp_norm = ops.constant(read("post_attention_layernorm.weight", hidden))
        is_sparse = spec.experts and index in spec.experts.layers
        self.mlp = SparseMlp(spec, read, ops, shard) if is_sparse else DenseMlp(spec, read, ops, shard)

    def __call__(self, x: Rows, step: Step) -> Rows:
        ops = self.ops
        queries = ops.store(ops.linear(ops.norm(x, self.attention_norm), self.qkv), self.index, step, self.rotary)
        attended = ops.attend(queries, self.index, step, sinks=self.sinks)
        x = ops.sum_ranks(ops.add_linear(x if self.is_first_rank else None, attended, self.output))
        return ops.sum_ranks(self.mlp(x if self.is_first_rank else None, ops.norm(x, self.mlp_norm)))


def rotary_angles(spec: DecoderSpec) -> torch.Tensor:
    """`[positions, 2, head_dim / 2]`: cosines, then sines."""
    frequencies = 1.0 / spec.rope.theta ** (torch.arange(0, spec.head_dim, 2).float() / spec.head_dim)
    angles = torch.outer(
        torch.arange(spec.max_seq_len).float(), frequencies * torch.tensor(spec.rope.slowdowns(spec.head_dim))
    )
    return torch.stack([angles.cos(), angles.sin()], dim=1).mul_(spec.rope.amplitude)


def _read_vocabulary(read: Reader, name: str, spec: DecoderSpec, shard: Shard) -> Weight:
    """A rank's rows are followed by zeros, to one length for all ranks. The last stands for the other ranks' tokens."""
    read, own = read if read.quantization == "int8" else replace(read, quantization=None), shard.of(spec.vocab_size)
    rows = read.matrix(name, (spec.vocab_size, spec.hidden_size), slice(own.start, own.stop))
    if shard.ranks == 1:
        return rows
    count = -(-spec.vocab_size // shard.ranks) + 1 - len(own)
    if isinstance(rows, Quantized):
        return join(
            [rows, Quantized(rows.values[:1].expand(count, -1), rows.scales[:1].expand(count, -1) * 0, rows.span)]
        )
    return join([rows, rows.new_zeros(count, spec.hidden_size)])
