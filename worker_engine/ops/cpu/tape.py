"""A model recorded as a list of instructions, as a CUDA graph records launches.

A whole step then runs in one native call, without the GIL. Each instruction splits into tasks that may run in any
order, on any thread, once the instruction before it has finished.
"""

from typing import Any, NamedTuple

import numpy as np

EMBED, ADD_POSITIONS, PICK, NORM, LAYER_NORM, LINEAR, GATED_LINEAR, STORE, ATTEND, ROUTE, SPREAD, COMBINE = range(12)

# The variants of an instruction. It adds to its output, ends in an activation, or is attention that is not causal.
PLAIN, ADDING, GELU, GELU_TANH, CLAMPED, ACROSS = range(6)

# The rows that it runs on: one for each token, for each that needs logits, or for each choice of an expert.
TOKENS, PICKED, ROUTED = range(3)

Instruction = Any
FIELDS = (
    "kind",
    "variant",
    "extent",
    "x",  # The input's address, row stride and width, then the output's.
    "x_stride",
    "x_width",
    "y",
    "y_stride",
    "y_width",
    "weight",  # Panels, a norm's scale, or a table by position.
    "extra",  # A bias, head norms or sinks; 0 if there is none.
    "scales",  # If the panels are quantised: a pair of vectors for each `span` of each pair.
    "span",
    "second_panel",  # How far a pair's second panel is from its first.
    "expert_bytes",  # How far one expert's panels, bias and scales are from the next one's.
    "routes",  # Where ROUTE writes its decisions.
    "kv",  # The layer's place in the pool's first block.
    "group",
    "window",
)
INSTRUCTION = np.dtype([(field, np.int64) for field in FIELDS])


class Geometry(NamedTuple):
    """What all instructions share. Sizes are in elements."""

    weight_like: Any  # A scalar of the type that stands for the weights' format.
    quantized_like: Any  # The same for those with scales, or None.
    kv_like: Any
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    block_size: int
    keys_size: int  # One head's keys in one block: panels of `[head_dim, 16 tokens]`.
    head_stride: int  # Those, and then its values: panels of `[block_size, 16 dimensions]`.
    block_stride: int
    task_tokens: int  # How many tokens one task of attention takes.
    experts: int
    chosen_experts: int
    renormalized: bool
    gate_limit: float
    cores: int
