"""A model's shape: all that its layers, and the ops under them, need to know of it."""

from dataclasses import dataclass, field, replace
from typing import Literal

from worker_engine.models.rope import Rope

Quantization = Literal["int8", "fp8", "mxfp4"]


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int
    """For each token."""
    size: int
    layers: tuple[int, ...]
    renormalized: bool = True
    """Whether the chosen experts' weights sum to 1, or all experts' do."""
    limit: float = 0.0
    """If set, the activation is gpt-oss's: clamped to this, with a sharper gate, and 1 added to the other side."""


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    max_seq_len: int
    family: str = "Llama"
    rope: Rope = field(default_factory=Rope)
    norm_eps: float = 1e-6
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    sinks: bool = False
    tied_embeddings: bool = False
    window: int = 0
    """How many tokens the `sliding_layers` see, their own included."""
    sliding_layers: tuple[int, ...] = ()
    experts: Experts | None = None
    stored_as: Quantization | None = None
    scale_block: tuple[int, int] = 128, 128
    """The outputs and inputs that share a scale, where an FP8 matrix has more than one for a row."""
    causal: bool = True
    """False for an encoder, whose `max_seq_len` is the exact number of rows that it takes."""
    encoder: "DecoderSpec | None" = None
    source_len: int = 0
    """How many of the encoder's outputs every layer attends to. 0 if they take the place of tokens instead."""

    @property
    def windows(self) -> tuple[int, ...]:
        """For each group of layers that shares blocks, how far back it sees; 0 is all the way, and comes first."""
        return (0,) * (len(self.sliding_layers) < self.layers) + (self.window,) * bool(self.sliding_layers)

    @property
    def kv_layers(self) -> int:
        """How many layers a block holds. An encoder needs a layer's KV only until the next layer."""
        return max(len(self.sliding_layers), self.layers - len(self.sliding_layers)) if self.causal else 1

    def place(self, layer: int) -> tuple[int, int]:
        """The layer's group, and its place in that group's blocks."""
        sliding_before = sum(each < layer for each in self.sliding_layers)
        return (len(self.windows) - 1, sliding_before) if layer in self.sliding_layers else (0, layer - sliding_before)

    @property
    def shape(self) -> str:
        """All that makes the model what it is: everything but how long its sequences may grow."""
        return repr(replace(self, max_seq_len=0))

    @property
    def parameters(self) -> int:
        """Of the matrices, which are all that matter for sizing memory."""
        rows = self.layers * (2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.mlp_size)
        if experts := self.experts:
            rows += len(experts.layers) * (experts.count * (3 * experts.size + 1) - 3 * self.mlp_size)
        rows += self.vocab_size * (1 if self.tied_embeddings else 2)
        return rows * self.hidden_size + (self.encoder.parameters if self.encoder else 0)
