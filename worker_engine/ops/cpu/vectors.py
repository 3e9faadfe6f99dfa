"""Vectors of 16 floats and typed pointers, for Numba.

LLVM maps a vector onto the host's registers: one with AVX-512, two with AVX2, four with NEON. The arithmetic of
each lane is the same on all of them.

Numba has no floats under 32 bits, so a pointer's element type stands for the format. Sixteen bfloat16 values are stored
as eight words, with value `i` below value `i + 8`, so that a shift and a mask widen them. A byte of 4-bit floats has
one for each panel of a pair.
"""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
F32, I8, I16, I32, I64 = ir.FloatType(), ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64)
FLOATS = ir.VectorType(F32, LANES)
BFLOAT16, FLOAT16, INT8, FLOAT8, FLOAT4 = types.uint16, types.int16, types.int8, types.uint8, types.boolean

Pointer: TypeAlias = Any
Vector: TypeAlias = Any
Emitter = Callable[..., ir.Value]

# Kernels allocate nothing, so they need no reference counts, and only `Team` calls them from Python.
kernel = numba.njit(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")


class VectorType(types.Type):
    pass


VECTOR = VectorType("vector")
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def emits(signature: Any, emit: Emitter) -> tuple[Any, Emitter]:
    """What an intrinsic returns, for an `emit` that takes the IR builder and the arguments."""
    return signature, lambda context, builder, _, args: emit(builder, *args) or context.get_dummy_value()


def call(builder: ir.IRBuilder, name: str, returns: ir.Type, *args: ir.Value) -> ir.Value:
    kind = ir.FunctionType(returns, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _lanes(indices: Any) -> ir.Constant:
    return ir.VectorType(I32, len(indices))(list(indices))


def emit_spread(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    if value.type == FLOATS:
        return value
    return builder.shuffle_vector(
        builder.insert_element(FLOATS(None), value, I32(0)), FLOATS(None), _lanes([0] * LANES)
    )


def emit_fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return call(builder, "llvm.fmuladd.v16f32", FLOATS, a, b, c)


def emit_load(builder: ir.IRBuilder, address: ir.Value, element: types.Type = types.float32, side: int = 0) -> ir.Value:
    def read(kind: ir.Type) -> ir.Value:
        return builder.load(builder.bitcast(address, kind.as_pointer()), align=1, typ=kind)

    if element == INT8:
        return builder.sitofp(read(ir.VectorType(I8, LANES)), FLOATS)
    if element in (FLOAT8, FLOAT4):  # With its bits moved to their places in a float16, it is only too small.
        shorts = ir.VectorType(I16, LANES)
        codes = builder.sext(read(ir.VectorType(I8, LANES)), shorts)
        if element == FLOAT8:
            bits, gain = builder.and_(builder.shl(codes, shorts([7] * LANES)), shorts([0xBF80] * LANES)), 2.0**8
        else:
            on_top = builder.shl(codes, shorts([8 if side else 12] * LANES))
            bits, gain = builder.and_(builder.ashr(on_top, shorts([3] * LANES)), shorts([0x8E00] * LANES)), 2.0**14
        small = builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
        return builder.fmul(small, FLOATS([gain] * LANES))
    if element == FLOAT16:
        return builder.fpext(read(ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    if element == BFLOAT16:
        words = read(ir.VectorType(I32, LANES // 2))
        low, high = builder.shl(words, _lanes([16] * 8)), builder.and_(words, _lanes([-65536] * 8))
        return builder.bitcast(builder.shuffle_vector(low, high, _lanes(range(LANES))), FLOATS)
    return read(FLOATS)


def emit_store(builder: ir.IRBuilder, address: ir.Value, vector: ir.Value) -> None:
    builder.store(vector, builder.bitcast(address, FLOATS.as_pointer()), align=4)


def emit_prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    for_reading, into_every_level, as_data = I32(0), I32(3), I32(1)
    untyped = builder.bitcast(address, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), untyped, for_reading, into_every_level, as_data)


@contextlib.contextmanager
def emit_rolled_loop(builder: ir.IRBuilder, count: ir.Value) -> Iterator[ir.Value]:
    """Gives the index. Unrolled, a loop that already fills the registers would spill them."""
    with cgutils.for_range(builder, count) as loop:
        yield loop.index
        last_block = builder.block
    module = builder.module
    hints = ir.MDValue(module, [], name=str(len(module.metadata)))
    hints.operands = hints, module.add_metadata(["llvm.loop.unroll.disable"])
    last_block.terminator.set_metadata("llvm.loop", hints)


# Pointers


@intrinsic
def pointer(_: Any, address: Any, like: Any) -> Any:
    """A pointer to elements of the same type as `like`."""
    element = F32 if like == types.float32 else I8 if like == FLOAT4 else ir.IntType(like.bitwidth)
    return emits(types.CPointer(like)(types.int64, like), lambda b, at, _: b.inttoptr(at, element.as_pointer()))


@kernel
def integers(address: int) -> Pointer:
    return pointer(address, np.int32(0))


@kernel
def floats(address: int) -> Pointer:
    return pointer(address, np.float32(0))


@intrinsic
def _advance(_: Any, start: Any, count: Any) -> Any:
    return emits(start(start, types.int64), lambda b, start, count: b.gep(start, [count]))


@overload(operator.add, strict=False)
def _pointer_add(a: Any, b: Any) -> Any:
    return (lambda a, b: _advance(a, b)) if isinstance(a, types.CPointer) else None


@intrinsic
def load(_: Any, source: Any) -> Any:
    return emits(VECTOR(source), lambda b, address: emit_load(b, address, source.dtype))


@intrinsic
def store(_: Any, target: Any, vector: Any) -> Any:
    return emits(types.void(target, VECTOR), emit_store)


@intrinsic
def lane(_: Any, vector: Any, index: Any) -> Any:
    return emits(types.float32(VECTOR, types.int64), lambda b, vector, index: b.extract_element(vector, index))


@intrinsic
def store_lane(_: Any, target: Any, index: Any, value: Any) -> Any:
    """Rounds `value` to the target's format, and writes it where `load` will find lane `index`."""

    def emit(b: ir.IRBuilder, address: ir.Value, index: ir.Value, value: ir.Value) -> None:
        if target.dtype == FLOAT16:
            value = b.bitcast(b.fptrunc(value, ir.HalfType()), I16)
        elif target.dtype == FLOAT8:
            value = _emit_float8(b, value)
        elif target.dtype == BFLOAT16:
            bits = b.bitcast(value, I32)
            to_even = b.add(b.and_(b.lshr(bits, I32(16)), I32(1)), I32(0x7FFF))
            value = b.trunc(b.lshr(b.add(bits, to_even), I32(16)), I16)
            index = b.or_(b.shl(b.and_(index, I64(7)), I64(1)), b.lshr(index, I64(3)))
        b.store(value, b.gep(address, [index]))

    return emits(types.void(target, types.int64, types.float32), emit)


def _emit_float8(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """To the nearest, ties to even, and at most 448."""
    size = call(b, "llvm.minnum.f32", F32, call(b, "llvm.fabs.f32", F32, value), F32(448))
    bits = b.bitcast(size, I32)
    to_even = b.add(b.and_(b.lshr(bits, I32(20)), I32(1)), I32(0x7FFFF))
    normal = b.sub(b.lshr(b.add(bits, to_even), I32(20)), I32(120 << 3))
    subnormal = b.bitcast(b.fadd(size, F32(2.0**14)), I32)  # The sum's last bit is worth 2**-9.
    code = b.select(b.fcmp_ordered("<", size, F32(2.0**-6)), subnormal, normal)
    return b.trunc(b.or_(code, b.and_(b.lshr(b.bitcast(value, I32), I32(24)), I32(0x80))), I8)


# Arithmetic. A scalar operand is spread over the lanes.


def _lanewise(emit: Emitter) -> Any:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        operands = (VECTOR if kind == VECTOR else types.float32 for kind in (a, b))
        return emits(VECTOR(*operands), lambda ib, a, b: emit(ib, emit_spread(ib, a), emit_spread(ib, b)))

    return apply


def _define(operation: Any, emit: Emitter) -> None:
    apply = _lanewise(emit)
    overload(operation)(lambda a, b: (lambda a, b: apply(a, b)) if VECTOR in (a, b) else None)


def _emit_larger(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", a, b), b, a)


def _reduction(emit: Emitter) -> Any:
    """Folds a vector in halves, so that the order is the same on every host."""

    def fold(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
        for half in (8, 4, 2, 1):
            halves = (builder.shuffle_vector(vector, vector, _lanes(range(at, at + half))) for at in (0, half))
            vector = emit(builder, *halves)
        return builder.extract_element(vector, I32(0))

    return intrinsic(lambda _, vector: emits(types.float32(VECTOR), fold))


_define(operator.add, ir.IRBuilder.fadd)
_define(operator.sub, ir.IRBuilder.fsub)
_define(operator.mul, ir.IRBuilder.fmul)
_define(operator.truediv, ir.IRBuilder.fdiv)
larger = _lanewise(_emit_larger)
total = _reduction(ir.IRBuilder.fadd)
largest = _reduction(_emit_larger)


@intrinsic
def spread(_: Any, value: Any) -> Any:
    return emits(VECTOR(types.float32), emit_spread)


@intrinsic
def exp(_: Any, vector: Any) -> Any:
    """To two units in the last place. Inputs are held to [-60, 80], so that no subnormal or infinity follows."""

    def emit(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
        def constant(value: float) -> ir.Constant:
            return FLOATS([value] * LANES)

        x = _emit_larger(b, x, constant(-60.0))
        x = b.select(b.fcmp_ordered(">", x, constant(80.0)), constant(80.0), x)
        # Adding 1.5 * 2**23 rounds to an integer and leaves it in the low bits, here with the exponent's bias.
        rounder = constant(1.5 * 2**23 + 127)
        biased = emit_fma(b, x, constant(1 / math.log(2)), rounder)
        twos = b.fsub(biased, rounder)
        for part in (355 / 512, math.log(2) - 355 / 512):
            x = emit_fma(b, twos, constant(-part), x)
        series = constant(1 / math.factorial(6))
        for power in reversed(range(6)):
            series = emit_fma(b, series, x, constant(1 / math.factorial(power)))
        scale = b.shl(b.bitcast(biased, ir.VectorType(I32, LANES)), _lanes([23] * LANES))
        return b.fmul(series, b.bitcast(scale, FLOATS))

    return emits(VECTOR(VECTOR), emit)
