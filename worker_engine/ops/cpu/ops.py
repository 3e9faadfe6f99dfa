"""The ops on CPU. Calling one records an instruction; `compile` calls the model once and keeps the tape.

Weights and KV may be 16-bit; activations and sums are float32. Workers of one host map one copy of the weights.
"""

import hashlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvtransfer.memory import Memory, allocate
from kvtransfer.segment import Segment
from worker_engine.models.spec import DecoderSpec
from worker_engine.ops.cpu import tape
from worker_engine.ops.cpu.attention import TASK_ROWS
from worker_engine.ops.cpu.cores import Seat, usable_cores
from worker_engine.ops.cpu.draw import draw_token
from worker_engine.ops.cpu.panels import PAIR, round_up, to_panels
from worker_engine.ops.cpu.team import Team
from worker_engine.ops.cpu.vectors import LANES
from worker_engine.ops.interface import Activation, Draw, Ops, Rotary, Sizes
from worker_engine.ops.step import Step

STEP_TOKENS_PER_CORE = 144
VARIANTS = {None: tape.PLAIN, "gelu": tape.GELU, "gelu_tanh": tape.GELU_TANH}
FORMATS = {torch.float32: np.float32(0), torch.bfloat16: np.uint16(0), torch.float16: np.int16(0)}


@dataclass(eq=False)
class Buffer:
    """Where activations will be when the tape is played."""

    values: Tensor  # [most rows, width], a view of padded rows
    on_picked: bool


class Panels(NamedTuple):
    address: int
    outputs: int
    depth: int
    bias: Tensor | None


class CpuOps(Ops[Buffer, Panels]):
    device = torch.device("cpu")
    kv_layout = "panels"
    free_tokens = 6  # Up to here, reading the weights takes longer than multiplying by them.

    def __init__(self, spec: DecoderSpec, sizes: Sizes, weights_origin: str) -> None:
        super().__init__(spec, sizes)
        keys_size = round_up(sizes.block_size, LANES) * spec.head_dim
        head_stride = keys_size + sizes.block_size * round_up(spec.head_dim, LANES)
        self._geometry = tape.Geometry(
            weight_like=FORMATS[sizes.dtype],
            kv_like=FORMATS[sizes.kv_dtype],
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_dim=spec.head_dim,
            norm_eps=float(spec.norm_eps),
            block_size=sizes.block_size,
            keys_size=keys_size,
            head_stride=head_stride,
            block_stride=spec.kv_layers * spec.kv_heads * head_stride,
            task_tokens=max(1, TASK_ROWS * spec.kv_heads // spec.heads),
        )
        name = hashlib.sha256(repr((weights_origin, spec.shape, sizes.dtype)).encode()).hexdigest()[:32]
        # Room for any padding; what stays untouched costs nothing.
        self._weights = Segment.join(f"weights-{name}", 2 * spec.parameters * sizes.dtype.itemsize + (64 << 20))
        self._weights_bytes = 0
        self._seat = Seat()
        self._team = Team(self._geometry, max(spec.max_seq_len, spec.source_len), self._seat)
        self._instructions: list[tuple[int, ...]] = []
        self._spare: defaultdict[tuple[int, bool], list[Tensor]] = defaultdict(list)
        self._constants: list[Tensor] = []  # Kept alive, as the tape has only their addresses.

    @property
    def step_tokens(self) -> int:
        """Enough to reach full speed, and few enough that cancels and new prompts wait only a moment."""
        return min(self.sizes.max_num_tokens, max(STEP_TOKENS_PER_CORE * usable_cores(), self.sizes.max_batch_size))

    @property
    def block_bytes(self) -> int:
        return self._geometry.block_stride * self.sizes.kv_dtype.itemsize

    def allocate_pool(self, blocks: int) -> Memory:
        self._pool = allocate(blocks * self.block_bytes, self.device)
        return self._pool

    def compile(self, program: Callable[[Step], Buffer]) -> Callable[[Step], Tensor]:
        self._weights.use_huge_pages(self._weights_bytes)
        self._instructions = []
        result = program(Step.of([], self.sizes.block_size))
        instructions = np.array(self._instructions, tape.INSTRUCTION)

        def play(step: Step) -> Tensor:
            self._team.play(instructions, step._replace(features=np.ascontiguousarray(step.features)))
            return result.values[: len(step.picked if result.on_picked else step.tokens)]

        return play

    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return [draw_token(row, draw) for row, draw in zip(logits.numpy(), draws, strict=True)]

    def rest(self) -> None:
        self._seat.rest()

    def constant(self, values: Tensor) -> Tensor:
        padded = torch.zeros(values.numel() + PAIR)
        self._constants.append(padded)
        return padded[: values.numel()].view(values.shape).copy_(values)

    def matrix(self, weight: Tensor, bias: Tensor | None = None) -> Panels:
        address = self._share(to_panels(weight, self.sizes.dtype, PAIR))
        return Panels(address, len(weight), weight.shape[1], None if bias is None else self.constant(bias))

    def gated_matrix(self, gate: Tensor, up: Tensor) -> Panels:
        pairs = torch.stack([to_panels(weight, self.sizes.dtype, LANES) for weight in (gate, up)], dim=1)
        return Panels(self._share(pairs), len(gate), gate.shape[1], None)

    def embed(self, table: Panels, step: Step) -> Buffer:
        y = self._buffer(table.depth, on_picked=False)
        return self._record(tape.EMBED, y, y, table.address)

    def features(self, width: int, step: Step) -> Buffer:
        y = self._buffer(width, on_picked=False)
        return self._record(tape.EMBED, y, y)

    def add_positions(self, x: Buffer, table: Tensor, step: Step) -> Buffer:
        return self._record(tape.ADD_POSITIONS, x, x, table.data_ptr())

    def pick(self, x: Buffer, step: Step) -> Buffer:
        return self._record(tape.PICK, x, self._buffer(x.values.shape[1], on_picked=True))

    def norm(self, x: Buffer, scale: Tensor) -> Buffer:
        return self._record(tape.NORM, x, self._buffer(len(scale), x.on_picked), scale.data_ptr())

    def layer_norm(self, x: Buffer, scale: Tensor, bias: Tensor) -> Buffer:
        return self._record(tape.LAYER_NORM, x, self._buffer(len(scale), x.on_picked), scale.data_ptr(), bias)

    def linear(self, x: Buffer, matrix: Panels, activation: Activation | None = None) -> Buffer:
        y = self._buffer(matrix.outputs, x.on_picked)
        return self._record(tape.LINEAR, x, y, matrix.address, matrix.bias, variant=VARIANTS[activation])

    def add_linear(self, residual: Buffer, x: Buffer, matrix: Panels) -> Buffer:
        return self._record(tape.LINEAR, x, residual, matrix.address, matrix.bias, variant=tape.ADDING)

    def gated_linear(self, x: Buffer, matrix: Panels) -> Buffer:
        return self._record(tape.GATED_LINEAR, x, self._buffer(matrix.outputs, x.on_picked), matrix.address)

    def store(self, qkv: Buffer, layer: int, step: Step, rotary: Rotary | None = None) -> Buffer:
        """The queries stay where they are, at the head of each row."""
        angles, head_norms = (rotary.angles.data_ptr(), rotary.head_norms) if rotary else (0, None)
        return self._record(tape.STORE, qkv, qkv, angles, head_norms, layer=layer)

    def attend(self, queries: Buffer, layer: int, step: Step, *, causal: bool = True) -> Buffer:
        y = self._buffer(self.spec.heads * self.spec.head_dim, on_picked=False)
        return self._record(tape.ATTEND, queries, y, variant=tape.PLAIN if causal else tape.ACROSS, layer=layer)

    def _share(self, panels: Tensor) -> int:
        """Every worker writes the same bytes to the same place, so none need wait for another."""
        start, self._weights_bytes = self._weights_bytes, self._weights_bytes + round_up(panels.nbytes, 64)
        target = torch.from_numpy(self._weights.bytes[start : start + panels.nbytes])
        return target.view(panels.dtype).view(panels.shape).copy_(panels).data_ptr()

    def _buffer(self, width: int, on_picked: bool) -> Buffer:
        """Its memory is handed out again once the model lets go of it, so all layers reuse a few warm buffers."""
        spare = self._spare[width, on_picked]
        # The extra vector keeps rows whose width is a power of two out of each other's cache sets.
        values = spare.pop() if spare else torch.empty(self.step_tokens, round_up(width, PAIR) + LANES)[:, :width]
        buffer = Buffer(values, on_picked)
        weakref.finalize(buffer, spare.append, values)
        return buffer

    def _record(
        self,
        kind: int,
        x: Buffer,
        y: Buffer,
        weight: int = 0,
        extra: Tensor | None = None,
        *,
        variant: int = tape.PLAIN,
        layer: int = 0,
    ) -> Buffer:
        operands = [size for v in (x.values, y.values) for size in (v.data_ptr(), v.stride(0), v.shape[1])]
        kv = self._pool.bytes.data_ptr() + layer * self.block_bytes // self.spec.kv_layers
        self._instructions.append(
            (kind, y.on_picked, *operands, weight, 0 if extra is None else extra.data_ptr(), variant, kv)
        )
        return y
