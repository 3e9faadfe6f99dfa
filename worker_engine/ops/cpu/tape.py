"""A model recorded as a list of instructions, as a CUDA graph records launches.

A whole step then runs in one native call, without the GIL. Each instruction splits into tasks that may run in any
order, on any thread, once the instruction before it has finished.
"""

from typing import Any, NamedTuple

import numpy as np

EMBED, ADD_POSITIONS, PICK, NORM, LAYER_NORM, LINEAR, GATED_LINEAR, STORE, ATTEND = range(9)

# The variants of an instruction: a linear one adds to its output or ends in an activation; attention is not causal.
PLAIN, ADDING, GELU, GELU_TANH, ACROSS = range(5)

Instruction = Any
INSTRUCTION = np.dtype(
    [
        (field, np.int64)
        for field in (
            "kind",
            "on_picked",  # Whether it runs on the rows that need logits, or on all.
            "x",  # The input's address, row stride and width, then the output's.
            "x_stride",
            "x_width",
            "y",
            "y_stride",
            "y_width",
            "weight",  # Panels, a norm's scale, or a table by position.
            "extra",  # A bias or head norms; 0 if there is none.
            "variant",
            "kv",  # The layer's place in the pool's first block.
        )
    ]
)


class Geometry(NamedTuple):
    """What all instructions share. Sizes are in elements."""

    weight_like: Any  # A scalar of the type that stands for the weights' format.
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
