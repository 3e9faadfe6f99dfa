"""What a device must do to run a model. Each device chooses its own form for activations, matrices and KV."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

import torch

from kvtransfer.memory import Memory
from worker_engine.models.spec import DecoderSpec
from worker_engine.ops.step import Step

Rows = TypeVar("Rows")
Matrix = TypeVar("Matrix")
Activation = Literal["gelu", "gelu_tanh"]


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
    """Used in this order: prepare the weights and `allocate_pool`, then `compile` programs."""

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
    def compile(self, program: Callable[[Step], Rows]) -> Callable[[Step], torch.Tensor]:
        """The program as a function of a host `Step`. Its result is float32, and valid until any program next runs."""

    def compile_decoder(self, decoder: Callable[[Step], Rows]) -> Callable[[Step], torch.Tensor]:
        """The same, for the program that runs at every token."""
        return self.compile(decoder)

    @abstractmethod
    def draw(self, logits: torch.Tensor, draws: Sequence[Draw]) -> list[int]:
        """A token for each row, whatever the row holds: NaN counts as minus infinity."""

    def finish(self) -> None:
        """Waits until all that was started has been computed."""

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
    def embed(self, table: Matrix, step: Step) -> Rows:
        """Each token's row of the table, or of the step's features."""

    @abstractmethod
    def features(self, width: int, step: Step) -> Rows:
        """For a step that has no other rows."""

    @abstractmethod
    def add_positions(self, x: Rows, table: torch.Tensor, step: Step) -> Rows:
        """`table` is a constant: `[positions, width]`. May overwrite `x`."""

    @abstractmethod
    def pick(self, x: Rows, step: Step) -> Rows:
        """The rows that need logits."""

    @abstractmethod
    def norm(self, x: Rows, scale: torch.Tensor) -> Rows:
        """RMS norm."""

    @abstractmethod
    def layer_norm(self, x: Rows, scale: torch.Tensor, bias: torch.Tensor) -> Rows: ...

    @abstractmethod
    def linear(self, x: Rows, matrix: Matrix, activation: Activation | None = None) -> Rows: ...

    @abstractmethod
    def add_linear(self, residual: Rows, x: Rows, matrix: Matrix) -> Rows:
        """`residual + linear(x)`. May overwrite `residual`."""

    @abstractmethod
    def gated_linear(self, x: Rows, matrix: Matrix) -> Rows:
        """`silu(gate(x)) * up(x)`."""

    @abstractmethod
    def store(self, qkv: Rows, layer: int, step: Step, rotary: Rotary | None = None) -> Rows:
        """Rotates queries and keys, stores keys and values, and returns any queries. May overwrite `qkv`."""

    @abstractmethod
    def attend(self, queries: Rows, layer: int, step: Step, *, causal: bool = True) -> Rows:
        """Attention over `step.behind`, or else `step.across`. Never lets an unwritten slot reach the result."""
