"""The decoder of Llama, Mistral, Qwen2 and Qwen3, which differ only in their `DecoderSpec`."""

from typing import Generic

import torch

from worker_engine.models.spec import DecoderSpec
from worker_engine.models.weights import Reader, within
from worker_engine.ops.interface import Matrix, Ops, Rotary, Rows
from worker_engine.ops.step import Step


class Decoder(Generic[Rows, Matrix]):
    def __init__(self, spec: DecoderSpec, weights: Reader, ops: Ops[Rows, Matrix], prefix: str = "model") -> None:
        self.ops = ops
        own, table = within(weights, prefix), (spec.vocab_size, spec.hidden_size)
        angles = ops.constant(rotary_angles(spec))
        self.embedding = ops.matrix(own("embed_tokens.weight", *table))
        self.layers = [Layer(spec, within(own, f"layers.{index}"), ops, index, angles) for index in range(spec.layers)]
        self.norm = ops.constant(own("norm.weight", spec.hidden_size))
        self.head = self.embedding if spec.tied_embeddings else ops.matrix(weights("lm_head.weight", *table))

    def __call__(self, step: Step) -> Rows:
        """Writes the step's KV into the pool, and returns logits: `[picked rows, vocab]`."""
        x = self.ops.embed(self.embedding, step)
        for layer in self.layers:
            x = layer(x, step)
        return self.ops.linear(self.ops.norm(self.ops.pick(x, step), self.norm), self.head)


class Layer(Generic[Rows, Matrix]):
    def __init__(
        self, spec: DecoderSpec, read: Reader, ops: Ops[Rows, Matrix], index: int, angles: torch.Tensor
    ) -> None:
        def read_qkv(part: str, *depth: int) -> torch.Tensor:
            heads = {"q": spec.heads, "k": spec.kv_heads, "v": spec.kv_heads}
            return torch.cat([read(f"self_attn.{x}_proj.{part}", heads[x] * spec.head_dim, *depth) for x in "qkv"])

        hidden, mlp = spec.hidden_size, spec.mlp_size
        head_norms = [read(f"self_attn.{x}_norm.weight", spec.head_dim) for x in "qk" if spec.qk_norm]
        self.ops = ops
        self.index = index
        self.attention_norm = ops.constant(read("input_layernorm.weight", hidden))
        self.qkv = ops.matrix(read_qkv("weight", hidden), read_qkv("bias") if spec.qkv_bias else None)
        self.rotary = Rotary(angles, ops.constant(torch.stack(head_norms)) if head_norms else None)
        self.output = ops.matrix(
            read("self_attn.o_proj.weight", hidden, spec.heads * spec.head_dim),
            read("self_attn.o_proj.bias", hidden) if spec.output_bias else None,
        )
        self.mlp_norm = ops.constant(read("post_attention_layernorm.weight", hidden))
        self.gate_up = ops.gated_matrix(*(read(f"mlp.{x}_proj.weight", mlp, hidden) for x in ("gate", "up")))
        self.down = ops.matrix(read("mlp.down_proj.weight", hidden, mlp))

    def __call__(self, x: Rows, step: Step) -> Rows:
        ops = self.ops
        qkv = ops.linear(ops.norm(x, self.attention_norm), self.qkv)
        queries = ops.store(qkv, self.index, step, self.rotary)
        x = ops.add_linear(x, ops.attend(queries, self.index, step), self.output)
        return ops.add_linear(x, ops.gated_linear(ops.norm(x, self.mlp_norm), self.gate_up), self.down)


def rotary_angles(spec: DecoderSpec) -> torch.Tensor:
    """`[positions, 2, head_dim / 2]`: cosines, then sines."""
    frequencies = 1.0 / spec.rope_theta ** (torch.arange(0, spec.head_dim, 2).float() / spec.head_dim)
    angles = torch.outer(torch.arange(spec.max_seq_len).float(), frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=1)
