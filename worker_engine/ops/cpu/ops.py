"""The ops on CPU. Calling one records an instruction; `compile` calls a program once and keeps the tape.

Weights and KV may be 16-bit or smaller; activations and sums are float32.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worker_engine.models.spec import DecoderSpec, Experts
from worker_engine.ops.cpu import tape, tasks
from worker_engine.ops.cpu.attention import TASK_ROWS
from worker_engine.ops.cpu.cores import Seat, usable_cores
from worker_engine.ops.cpu.draw import draw_token
from worker_engine.ops.cpu.experts import count_routes
from worker_engine.ops.cpu.panels import PAIR, round_up
from worker_engine.ops.cpu.shelf import Panels, Shelf
from worker_engine.ops.cpu.team import Team
from worker_engine.ops.cpu.vectors import LANES
from worker_engine.ops.interface import Activation, Draw, Ops, Rotary, Sizes
from worker_engine.ops.quantized import FP8, Weight
from worker_engine.ops.step import Step

STEP_TOKENS_PER_CORE = 144
FREE_TOKENS = 6
"""Up to here, reading the weights takes longer than multiplying by them."""
VARIANTS = {None: tape.PLAIN, "gelu": tape.GELU, "gelu_tanh": tape.GELU_TANH}
FORMATS: dict[torch.dtype | None, Any] = {
    torch.float32: np.float32(0),
    torch.bfloat16: np.uint16(0),
    torch.float16: np.int16(0),
    torch.int8: np.int8(0),
    FP8: np.uint8(0),
    torch.uint8: np.bool_(0),
    None: None,
}


def step_tokens(max_num_tokens: int, max_batch_size: int) -> int:
    """Enough to reach full speed, and few enough that cancels and new prompts wait only a moment."""
    return min(max_num_tokens, max(STEP_TOKENS_PER_CORE * usable_cores(), max_batch_size))


@dataclass(eq=False)
class Buffer:
    """Where activations will be when the tape is played."""

    values: Tensor  # [most rows, width], a view of padded rows
    extent: int

    @property
    def width(self) -> int:
        return self.values.shape[1]

    def rows(self, step: Step) -> Tensor:
        return self.values[: len(step.picked if self.extent == tape.PICKED else step.tokens)]


class CpuOps(Ops[Buffer, Panels]):
    device = torch.device("cpu")
    kv_layout = "panels"

    def __init__(self, spec: DecoderSpec, sizes: Sizes, weights_origin: object) -> None:
        super().__init__(spec, sizes)
        self.free_tokens = 0 if spec.experts else FREE_TOKENS  # Another token would read other experts' weights.
        self._keys_size = round_up(sizes.block_size, LANES) * spec.head_dim
        self._head_stride = self._keys_size + sizes.block_size * round_up(spec.head_dim, LANES)
        self.block_rows, self.head_bytes = spec.kv_layers, self._head_stride * sizes.kv_dtype.itemsize
        most_bytes = 2 * spec.parameters * sizes.dtype.itemsize + (64 << 20)  # What stays untouched costs nothing.
        self._shelf = Shelf((weights_origin, spec.shape, sizes.dtype), most_bytes, sizes.dtype)
        self._seat = Seat()
        self._team: Team | None = None
        self._tapes: list[tuple[list[tuple[int, ...]], Buffer | None]] = []  # Each ends with a sum over the ranks.
        self._spare: defaultdict[tuple[int, int], list[Tensor]] = defaultdict(list)
        self._constants: list[Tensor] = []  # Kept alive, as the tape has only their addresses.
        self._routes = torch.empty(count_routes(self._geometry(), self.step_tokens), dtype=torch.int32)

    @property
    def step_tokens(self) -> int:
        return step_tokens(self.sizes.max_num_tokens, self.sizes.max_batch_size)

    def use_pool(self, pool: Tensor) -> None:
        self._pool = pool

    def compile(self, program: Callable[[Step], Buffer]) -> Callable[[Step], Tensor]:
        self._shelf.use_huge_pages()
        geometry, longest = self._geometry(), max(self.spec.max_seq_len, self.spec.source_len)
        team = self._team = self._team or Team(geometry, longest, self._seat)
        self._tapes = [([], None)]
        result = program(Step.of([], self.sizes.block_size))
        tapes = [(np.array(instructions, tape.INSTRUCTION), summed) for instructions, summed in self._tapes]
        windows = self.spec.windows

        def play(step: Step) -> Tensor:
            step = step._replace(features=np.ascontiguousarray(step.features))
            spans = tasks.spans_of(step, geometry, windows)
            for instructions, summed in tapes:
                team.play(instructions, step, spans)
                if summed and self.sum_over_ranks:
                    self.sum_over_ranks(summed.rows(step))
            return result.rows(step)

        return play

    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return [draw_token(row, draw) for row, draw in zip(logits.numpy(), draws, strict=True)]

    def rest(self) -> None:
        self._seat.rest()

    def constant(self, values: Tensor) -> Tensor:
        padded = torch.zeros(values.numel() + PAIR)
        self._constants.append(padded)
        return padded[: values.numel()].view(values.shape).copy_(values)

    def matrix(self, weight: Weight, bias: Tensor | None = None) -> Panels:
        return self._shelf.put([weight], [] if bias is None else [bias])

    def gated_matrix(self, gate: Weight, up: Weight, biases: Sequence[Tensor] = ()) -> Panels:
        return self._shelf.put([gate, up], biases)

    def stack(self, matrices: Iterable[Panels], count: int) -> Panels:
        """They were shelved one after the other, so they are evenly spaced."""
        first, *others = matrices
        return first._replace(expert_bytes=others[0].weight - first.weight if others else 0)

    def embed(self, table: Panels, step: Step) -> Buffer:
        y = self._buffer(table.depth)
        return self._record(tape.EMBED, y, y, **table._asdict())

    def features(self, width: int, step: Step) -> Buffer:
        y = self._buffer(width)
        return self._record(tape.EMBED, y, y)

    def add_positions(self, x: Buffer, table: Tensor, step: Step) -> Buffer:
        return self._record(tape.ADD_POSITIONS, x, x, weight=table)

    def pick(self, x: Buffer, step: Step) -> Buffer:
        return self._record(tape.PICK, x, self._buffer(x.width, tape.PICKED))

    def norm(self, x: Buffer, scale: Tensor) -> Buffer:
        return self._record(tape.NORM, x, self._buffer(x.width, x.extent), weight=scale)

    def layer_norm(self, x: Buffer, scale: Tensor, bias: Tensor) -> Buffer:
        return self._record(tape.LAYER_NORM, x, self._buffer(x.width, x.extent), weight=scale, extra=bias)

    def linear(self, x: Buffer, matrix: Panels, activation: Activation | None = None) -> Buffer:
        y = self._buffer(matrix.outputs, x.extent)
        return self._record(tape.LINEAR, x, y, variant=VARIANTS[activation], **matrix._asdict())

    def add_linear(self, residual: Buffer | None, x: Buffer, matrix: Panels) -> Buffer:
        if not residual:
            return self.linear(x, matrix)
        return self._record(tape.LINEAR, x, residual, variant=tape.ADDING, **matrix._asdict())

    def gated_linear(self, x: Buffer, matrix: Panels) -> Buffer:
        variant = tape.CLAMPED if x.extent == tape.ROUTED and self._geometry().gate_limit else tape.PLAIN
        return self._record(
            tape.GATED_LINEAR, x, self._buffer(matrix.outputs, x.extent), variant=variant, **matrix._asdict()
        )

    def add_experts(self, residual: Buffer | None, x: Buffer, scores: Buffer, gate_up: Panels, down: Panels) -> Buffer:
        self._record(tape.ROUTE, scores, scores)
        routed = self._record(tape.SPREAD, x, self._buffer(x.width, tape.ROUTED))
        outputs = self.linear(self.gated_linear(routed, gate_up), down)
        variant = tape.ADDING if residual else tape.PLAIN
        return self._record(tape.COMBINE, outputs, residual or self._buffer(x.width), variant=variant)

    def sum_ranks(self, x: Buffer) -> Buffer:
        if self.sum_over_ranks:
            self._tapes[-1:] = [(self._tapes[-1][0], Buffer(x.values, x.extent)), ([], None)]
        return x

    def store(self, qkv: Buffer, layer: int, step: Step, rotary: Rotary | None = None) -> Buffer:
        """The queries stay where they are, at the head of each row."""
        angles, head_norms = rotary or (None, None)
        return self._record(tape.STORE, qkv, qkv, weight=angles, extra=head_norms, **self._place(layer))

    def attend(
        self, queries: Buffer, layer: int, step: Step, *, causal: bool = True, sinks: Tensor | None = None
    ) -> Buffer:
        y, variant = self._buffer(self.spec.heads * self.spec.head_dim), tape.PLAIN if causal else tape.ACROSS
        return self._record(tape.ATTEND, queries, y, variant=variant, extra=sinks, **self._place(layer))

    def _geometry(self) -> tape.Geometry:
        spec, sizes, experts = self.spec, self.sizes, self.spec.experts or Experts(0, 0, 0, ())
        return tape.Geometry(
            weight_like=FORMATS[sizes.dtype],
            quantized_like=FORMATS[self._shelf.quantized_as],
            kv_like=FORMATS[sizes.kv_dtype],
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_dim=spec.head_dim,
            norm_eps=float(spec.norm_eps),
            block_size=sizes.block_size,
            keys_size=self._keys_size,
            head_stride=self._head_stride,
            block_stride=spec.kv_layers * spec.kv_heads * self._head_stride,
            task_tokens=max(1, TASK_ROWS * spec.kv_heads // spec.heads),
            experts=experts.count,
            chosen_experts=experts.chosen,
            renormalized=bool(experts.renormalized),
            gate_limit=float(experts.limit),
            cores=usable_cores(),
        )

    def _place(self, layer: int) -> dict[str, int]:
        group, place = self.spec.place(layer)
        kv = self._pool.data_ptr() + place * self.block_bytes // self.block_rows
        return {"kv": kv, "group": group, "window": self.spec.windows[group]}

    def _buffer(self, width: int, extent: int = tape.TOKENS) -> Buffer:
        """Its memory is handed out again once the model lets go of it, so all layers reuse a few warm buffers."""
        spare = self._spare[width, extent]
        rows = self.step_tokens * (self._geometry().chosen_experts if extent == tape.ROUTED else 1)
        # The extra vector keeps rows whose width is a power of two out of each other's cache sets.
        values = spare.pop() if spare else torch.empty(rows, round_up(width, PAIR) + LANES)[:, :width]
        buffer = Buffer(values, extent)
        weakref.finalize(buffer, spare.append, values)
        return buffer

    def _record(self, kind: int, x: Buffer, y: Buffer, **fields: Any) -> Buffer:
        """A tensor stands for its address, and a field that is not given is 0."""
        fields |= {"kind": kind, "extent": y.extent, "routes": self._routes}
        for name, buffer in (("x", x), ("y", y)):
            fields |= {name: buffer.values, f"{name}_stride": buffer.values.stride(0), f"{name}_width": buffer.width}
        values = map(fields.get, tape.FIELDS)
        self._tapes[-1][0].append(tuple(each.data_ptr() if isinstance(each, Tensor) else each or 0 for each in values))
        return y
