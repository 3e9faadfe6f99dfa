"""What a device must do to run a model. Each device chooses its own form for activations, matrices and KV."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

import torch

from worker_engine.models.spec import DecoderSpec
from worker_engine.ops.quantized import Weight
from worker_engine.ops.step import Step

Rows = TypeVar("Rows")
Matrix = TypeVar("Matrix")
GATE_SHARPNESS = 1.702
"""In gpt-oss's activation."""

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
    """Used in this order: prepare the weights and `use_pool`, then `compile` programs."""

    device: torch.device
    kv_layout: str
    """Names the order of bytes in a block. A block is contiguous, and holds every layer of a group."""
    block_rows: int
    """A block is so many rows, each with `head_bytes` for every KV head in turn."""
    head_bytes: int
    free_tokens = 0
    """A step of up to this many tokens takes little longer than a step of one."""

    def __init__(self, spec: DecoderSpec, sizes: Sizes) -> None:
        self.spec = spec
        self.sizes = sizes
        self.sum_over_ranks: Callable[[torch.Tensor], None] | None = None
        """Under tensor parallelism: replaces a tensor by the sum of every rank's."""

    @property
    def step_tokens(self) -> int:
        """The most tokens that are worth putting in one step."""
        return self.sizes.max_num_tokens

    @property
    def block_bytes(self) -> int:
        return self.block_rows * self.spec.kv_heads * self.head_bytes

    @abstractmethod
    def use_pool(self, pool: torch.Tensor) -> None:
        """`pool` is the bytes of whole blocks."""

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
    def matrix(self, weight: Weight, bias: torch.Tensor | None = None) -> Matrix:
        """`weight` is `[outputs, inputs]`."""

    @abstractmethod
    def gated_matrix(self, gate: Weight, up: Weight, biases: Sequence[torch.Tensor] = ()) -> Matrix: ...

    @abstractmethod
    def stack(self, matrices: Iterable[Matrix], count: int) -> Matrix:
        """One for each expert, all alike in shape and format. Each is prepared only as it is asked for."""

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
    def add_linear(self, residual: Rows | None, x: Rows, matrix: Matrix) -> Rows:
        """`residual + linear(x)`. May overwrite `residual`."""

    @abstractmethod
    def gated_linear(self, x: Rows, matrix: Matrix) -> Rows:
        """`silu(gate(x)) * up(x)`."""

    @abstractmethod
    def add_experts(self, residual: Rows | None, x: Rows, scores: Rows, gate_up: Matrix, down: Matrix) -> Rows:
        """Adds the MLPs of each row's best-scoring experts, weighted by a softmax. May overwrite `residual`."""

    @abstractmethod
    def sum_ranks(self, x: Rows) -> Rows:
        """The sum of every rank's. May overwrite `x`."""

    @abstractmethod
    def store(self, qkv: Rows, layer: int, step: Step, rotary: Rotary | None = None) -> Rows:
        """Rotates queries and keys, stores keys and values, and returns any queries. May overwrite `qkv`."""

    @abstractmethod
    def attend(
        self, queries: Rows, layer: int, step: Step, *, causal: bool = True, sinks: torch.Tensor | None = None
    ) -> Rows:
        """Attention over `step.behind`, within the layer's window, or else over `step.across`.

        A head's sink is the score of one more key, whose value is zero. No slot that is unwritten, or in a block
        before the window, ever reaches the result.
        """
