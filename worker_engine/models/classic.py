"""The layers of Whisper and of SigLIP: layer norms, biases and a GELU, with positions added at the input."""

from typing import Generic, NamedTuple

import torch

from worker_engine.models.reader import Reader
from worker_engine.ops.interface import Activation, Matrix, Ops, Rows
from worker_engine.ops.step import Step


class Dialect(NamedTuple):
    """How the families differ."""

    attention_norm: str
    mlp_norm: str
    mlp_prefix: str
    key_bias: bool
    activation: Activation


class Parts(Generic[Rows, Matrix]):
    """Reads a layer's tensors into the form that its ops take."""

    def __init__(self, read: Reader, ops: Ops[Rows, Matrix], dialect: Dialect) -> None:
        self.read, self.ops, self.dialect = read, ops, dialect

    def norm(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        scale, bias = (self.read(f"{name}.{part}", self.ops.spec.hidden_size) for part in ("weight", "bias"))
        return self.ops.constant(scale), self.ops.constant(bias)

    def linear(self, name: str, outputs: int, *inputs: int) -> Matrix:
        """A convolution's `inputs` are its channels and its window."""
        weight = self.read(f"{name}.weight", outputs, *inputs).flatten(1)
        return self.ops.matrix(weight, self.read(f"{name}.bias", outputs))

    def projections(self, name: str, *sides: str) -> Matrix:
        """Some of an attention's `q`, `k`, `v` and `out`, side by side."""
        size, names = self.ops.spec.hidden_size, [f"{name}.{side}_proj" for side in sides]
        weight = torch.cat([self.read(f"{each}.weight", size, size) for each in names])
        biases = [
            self.read(f"{each}.bias", size) if side != "k" or self.dialect.key_bias else weight.new_zeros(size)
            for each, side in zip(names, sides, strict=True)
        ]
        return self.ops.matrix(weight, torch.cat(biases))


class Layer(Generic[Rows, Matrix]):
    def __init__(self, parts: Parts[Rows, Matrix], kv_layer: int = 0) -> None:
        spec, dialect = parts.ops.spec, parts.dialect
        self.ops = parts.ops
        self.kv_layer = kv_layer
        self.activation = dialect.activation
        self.attention_norm = parts.norm(dialect.attention_norm)
        self.qkv = parts.projections("self_attn", "q", "k", "v")
        self.output = parts.projections("self_attn", "out")
        self.mlp_norm = parts.norm(dialect.mlp_norm)
        self.up = parts.linear(f"{dialect.mlp_prefix}fc1", spec.mlp_size, spec.hidden_size)
        self.down = parts.linear(f"{dialect.mlp_prefix}fc2", spec.hidden_size, spec.mlp_size)

    def __call__(self, x: Rows, step: Step) -> Rows:
        return self.feed_forward(self.attend(x, step))

    def attend(self, x: Rows, step: Step) -> Rows:
        ops = self.ops
        queries = ops.store(ops.linear(ops.layer_norm(x, *self.attention_norm), self.qkv), self.kv_layer, step)
        return ops.add_linear(x, ops.attend(queries, self.kv_layer, step, causal=ops.spec.causal), self.output)

    def feed_forward(self, x: Rows) -> Rows:
        ops = self.ops
        return ops.add_linear(x, ops.linear(ops.layer_norm(x, *self.mlp_norm), self.up, self.activation), self.down)


class Encoder(Generic[Rows, Matrix]):
    """From the windows of a convolution, one in each row of the step's features, to the last layer's states."""

    def __init__(
        self,
        stem: Matrix,
        stem_inputs: int,
        stem_activation: Activation | None,
        positions: torch.Tensor,
        layers: list[Layer[Rows, Matrix]],
        norm: tuple[torch.Tensor, torch.Tensor],
    ) -> None:
        self.ops = layers[0].ops
        self.stem, self.stem_inputs, self.stem_activation = stem, stem_inputs, stem_activation
        self.positions, self.layers, self.norm = self.ops.constant(positions), layers, norm

    def __call__(self, step: Step) -> Rows:
        ops = self.ops
        x = ops.linear(ops.features(self.stem_inputs, step), self.stem, self.stem_activation)
        x = ops.add_positions(x, self.positions, step)
        for layer in self.layers:
            x = layer(x, step)
        return ops.layer_norm(x, *self.norm)
