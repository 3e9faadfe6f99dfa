"""What a device must do to run a model. Each device chooses its own form for activations, matrices and KV."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch

from kvtransfer.memory import Memory
from worker_engine.batch import Chunk
from worker_engine.models.spec import DecoderSpec

Rows = TypeVar("Rows")
Matrix = TypeVar("Matrix")


class Step(NamedTuple):
    """One forward pass as int32 arrays: numpy on the host, tensors once on a device. A row is a token."""

    tokens: Any  # [rows]
    positions: Any  # [rows]
    slots: Any  # [rows]: block * block_size + offset, where the row's KV goes; negative for padding
    row_starts: Any  # [chunks + 1]
    lengths: Any  # [chunks]: the sequence's tokens, up to the chunk's last
    tables: Any  # [chunks, blocks]
    picked: Any  # the rows that need logits

    @staticmethod
    def of(chunks: Sequence[Chunk], block_size: int) -> "Step":
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        picked: list[int] = []
        row_starts, lengths = [0], []
        tables = np.zeros((len(chunks), max((len(chunk.blocks) for chunk in chunks), default=0)), np.int32)
        for table, chunk in zip(tables, chunks, strict=True):
            span = range(chunk.start, chunk.start + len(chunk.tokens))
            tokens += chunk.tokens
            positions += span
            slots += (chunk.blocks[p // block_size] * block_size + p % block_size for p in span)
            picked += range(len(tokens) - chunk.picks, len(tokens))
            row_starts.append(len(tokens))
            lengths.append(span.stop)
            table[: len(chunk.blocks)] = chunk.blocks
        arrays = tokens, positions, slots, row_starts, lengths, tables, picked
        return Step(*(np.asarray(array, np.int32) for array in arrays))


class Rotary(NamedTuple):
    angles: torch.Tensor  # [positions, 2, head_dim / 2]
    head_norms: torch.Tensor | None  # [2, head_dim]: scales of an RMS norm on each query and key head, applied first


class Draw(NamedTuple):
    """How to choose one token. The filters apply in this order, and keep tokens that tie with the last one kept."""

    temperature: float  # 0 is greedy
    top_k: int  # 0 keeps all
    top_p: float
    min_p: float
    uniform: float  # in [0, 1): a point on the kept tokens' cumulative mass, in vocabulary order


@dataclass(frozen=True)
class Sizes:
    """What fixes the size of a device's buffers."""

    dtype: torch.dtype
    kv_dtype: torch.dtype
    block_size: int
    max_batch_size: int
    max_num_tokens: int


class Ops(ABC, Generic[Rows, Matrix]):
    """Used in this order: prepare the weights, `allocate_pool`, then `compile` the model."""

    device: torch.device
    kv_layout: str
    """Names the order of bytes in a block. A block is contiguous, and holds every layer."""
    free_tokens = 0
    """A step of up to this many tokens takes little longer than a step of one."""

    def __init__(self, spec: DecoderSpec, sizes: Sizes) -> None:
        self.spec = spec
        self.sizes = sizes

    @property
    def step_tokens(self) -> int:
        """The most tokens that are worth putting in one step."""
        return self.sizes.max_num_tokens

    @property
    @abstractmethod
    def block_bytes(self) -> int: ...

    @abstractmethod
    def allocate_pool(self, blocks: int) -> Memory: ...

    @abstractmethod
    def compile(self, model: Callable[[Step], Rows]) -> Callable[[Step], torch.Tensor]:
        """The model as a function from a host `Step` to float32 logits, which stay valid until its next call."""

    @abstractmethod
    def draw(self, logits: torch.Tensor, draws: Sequence[Draw]) -> list[int]:
        """A token for each row, whatever the row holds: NaN counts as minus infinity."""

    def rest(self) -> None:
        """No step is coming for now."""

    @abstractmethod
    def constant(self, values: torch.Tensor) -> torch.Tensor:
        """A small tensor, kept in float32."""

    @abstractmethod
    def matrix(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Matrix:
        """`weight` is `[outputs, inputs]`."""

    @abstractmethod
    def gated_matrix(self, gate: torch.Tensor, up: torch.Tensor) -> Matrix: ...

    @abstractmethod
    def embed(self, table: Matrix, step: Step) -> Rows: ...

    @abstractmethod
    def pick(self, x: Rows, step: Step) -> Rows:
        """The rows that need logits."""

    @abstractmethod
    def norm(self, x: Rows, scale: torch.Tensor) -> Rows:
        """RMS norm."""

    @abstractmethod
    def linear(self, x: Rows, matrix: Matrix) -> Rows: ...

    @abstractmethod
    def add_linear(self, residual: Rows, x: Rows, matrix: Matrix) -> Rows:
        """`residual + linear(x)`. May overwrite `residual`."""

    @abstractmethod
    def gated_linear(self, x: Rows, matrix: Matrix) -> Rows:
        """`silu(gate(x)) * up(x)`."""

    @abstractmethod
    def rotate_and_store(self, qkv: Rows, rotary: Rotary, layer: int, step: Step) -> Rows:
        """Rotates queries and keys, stores keys and values, and returns the queries. May overwrite `qkv`."""

    @abstractmethod
    def attend(self, queries: Rows, layer: int, step: Step) -> Rows:
        """Causal attention of each row over its sequence's blocks. Never lets an unwritten slot reach the result."""
