"""A decoder layer's MLP: one, or a mixture of experts. A rank holds a slice of the middle of each."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Generic

from torch import Tensor

from worker_engine.models.reader import Reader, from_mxfp4
from worker_engine.models.spec import DecoderSpec, Experts
from worker_engine.ops.interface import Matrix, Ops, Rows
from worker_engine.ops.quantized import FP4_SPAN, Weight
from worker_engine.parallel.shard import Shard

USUAL_NAMES = "gate_proj", "up_proj", "down_proj"
MIXTRAL_NAMES = "w1", "w3", "w2"


class DenseMlp(Generic[Rows, Matrix]):
    def __init__(self, spec: DecoderSpec, read: Reader, ops: Ops[Rows, Matrix], shard: Shard) -> None:
        parts = Parts(spec, spec.mlp_size, ops, shard)
        self.ops = ops
        self.gate_up, self.down = parts.gate_up(read.within("mlp")), parts.down(read.within("mlp"))

    def __call__(self, residual: Rows | None, x: Rows) -> Rows:
        return self.ops.add_linear(residual, self.ops.gated_linear(x, self.gate_up), self.down)


class SparseMlp(Generic[Rows, Matrix]):
    def __init__(self, spec: DecoderSpec, read: Reader, ops: Ops[Rows, Matrix], shard: Shard) -> None:
        experts = spec.experts
        assert experts
        is_mixtral = spec.family == "Mixtral" and "mlp.gate.weight" not in read
        read, parts = read.within("block_sparse_moe" if is_mixtral else "mlp"), Parts(spec, experts.size, ops, shard)
        router = replace(read, quantization=None).within("router" if spec.family == "GptOss" else "gate")
        bias = router("bias", experts.count) if spec.family == "GptOss" else None
        self.ops, self.router = ops, ops.matrix(router.matrix("weight", (experts.count, spec.hidden_size)), bias)

        if spec.stored_as == "mxfp4":  # Dummy weights take the checkpoint's format too.
            read = replace(read, quantization="mxfp4")
        if spec.family == "GptOss":
            gate_ups, downs = parts.of_gpt_oss(read.within("experts"), experts)
        elif "experts.gate_up_proj" in read:
            gate_ups, downs = parts.fused(read.within("experts"), experts)
        else:
            names, each = (
                MIXTRAL_NAMES if is_mixtral else USUAL_NAMES,
                [read.within(f"experts.{i}") for i in range(experts.count)],
            )
            gate_ups, downs = (parts.gate_up(one, names) for one in each), (parts.down(one, names) for one in each)
        self.gate_up, self.down = ops.stack(gate_ups, experts.count), ops.stack(downs, experts.count)

    def __call__(self, residual: Rows | None, x: Rows) -> Rows:
        return self.ops.add_experts(residual, x, self.ops.linear(x, self.router), self.gate_up, self.down)


class Parts(Generic[Rows, Matrix]):
    """Reads a rank's slice of MLPs, from each layout that checkpoints have. Experts come one at a time."""

    def __init__(self, spec: DecoderSpec, size: int, ops: Ops[Rows, Matrix], shard: Shard) -> None:
        self.ops, self.hidden, self.size, self.is_first_rank = ops, spec.hidden_size, size, not shard.rank
        self.own = shard.of(size, *([spec.scale_block[1]] if spec.stored_as == "fp8" else []), FP4_SPAN)

    def gate_up(self, read: Reader, names: tuple[str, str, str] = USUAL_NAMES) -> Matrix:
        shape, own = (self.size, self.hidden), slice(self.own.start, self.own.stop)
        return self.ops.gated_matrix(
            read.matrix(f"{names[0]}.weight", shape, own), read.matrix(f"{names[1]}.weight", shape, own)
        )

    def down(self, read: Reader, names: tuple[str, str, str] = USUAL_NAMES) -> Matrix:
        return self.ops.matrix(read.matrix(f"{names[2]}.weight", (self.hidden, self.size), inputs=self.own))

    def fused(self, read: Reader, experts: Experts) -> tuple[Iterator[Matrix], Iterator[Matrix]]:
        """All experts in one tensor, each with its gate above its up projection."""

        def each(name: str, *shape: int) -> Iterator[Weight]:
            return (read.scaled(name, one, index) for index, one in enumerate(read(name, experts.count, *shape)))

        gate, up = (slice(offset + self.own.start, offset + self.own.stop) for offset in (0, self.size))
        return (
            (
                self.ops.gated_matrix(read.cut(one, gate), read.cut(one, up))
                for one in each("gate_up_proj", 2 * self.size, self.hidden)
            ),
            (self.ops.matrix(read.cut(one, inputs=self.own)) for one in each("down_proj", self.hidden, self.size)),
        )

    def of_gpt_oss(self, read: Reader, experts: Experts) -> tuple[Iterator[Matrix], Iterator[Matrix]]:
        """The same, but with gate and up rows in turn, with biases, and either in MXFP4 or transposed."""

        def each(name: str, outputs: int, inputs: int) -> Iterator[tuple[Weight, Tensor]]:
            shape = experts.count, outputs, inputs // FP4_SPAN
            weights: Iterable[Weight] = (
                map(from_mxfp4, read(f"{name}_blocks", *shape, FP4_SPAN // 2), read(f"{name}_scales", *shape))
                if f"{name}_blocks" in read
                else read(name, experts.count, inputs, outputs).mT
            )
            return zip(weights, read(f"{name}_bias", experts.count, outputs), strict=True)

        gate, up = (slice(2 * self.own.start + offset, 2 * self.own.stop, 2) for offset in (0, 1))
        return (
            (
                self.ops.gated_matrix(read.cut(one, gate), read.cut(one, up), (bias[gate], bias[up]))
                for one, bias in each("gate_up_proj", 2 * self.size, self.hidden)
            ),
            (
                self.ops.matrix(read.cut(one, inputs=self.own), bias if self.is_first_rank else None)
                for one, bias in each("down_proj", self.hidden, self.size)
            ),
        )
