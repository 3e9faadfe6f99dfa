"""The matrix products that cuBLAS cannot do: with quantised weights, and with an expert's weights for each row."""

import triton
import triton.language as tl


@triton.jit
def widen(weights, inputs, outputs, inside, INPUTS: tl.constexpr):
    """A tile of `[inputs, outputs]`, without its scales."""
    if weights.dtype.element_ty == tl.uint8:  # With its bits moved to their places in a float16, it is only too small.
        codes = tl.load(weights + outputs[None, :] * (INPUTS // 2) + inputs[:, None] // 2, inside, 0).to(tl.int32)
        codes = codes >> (inputs[:, None] % 2 * 4)
        bits = ((codes & 8) << 12) | ((codes & 7) << 9)
        return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    return tl.load(weights + outputs[None, :] * INPUTS + inputs[:, None], inside, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def multiply(
    x, weights, scales, biases, y, order, bounds, tile_ends, tile_experts, count, x_stride,
    EXPERTS: tl.constexpr, SHARING: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, SPAN: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """One program for each tile of rows and of outputs. `SHARING` consecutive rows of `y` have one row of `x`.

    With experts, `order` lists the rows by expert, `bounds` says where each expert's begin, and a tile has one expert.
    """
    tile, outputs = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    rows = (tile * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    real, wanted, outputs = rows < count, outputs < OUTPUTS, outputs.to(tl.int64)
    stacked = outputs
    if order is not None:
        expert = tl.load(tile_experts + tile)
        if expert == EXPERTS:
            return
        start, stop = tl.load(bounds + expert), tl.load(bounds + expert + 1)
        places = start + rows - (tl.load(tile_ends + expert) - tl.cdiv(stop - start, ROWS)) * ROWS
        real, stacked = places < stop, expert * OUTPUTS + outputs
        rows = tl.load(order + places, real, 0)

    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for at in range(0, INPUTS, DEPTH):
        inputs = at + tl.arange(0, DEPTH)
        left = tl.load(
            x + (rows // SHARING * x_stride)[:, None] + inputs[None, :], real[:, None] & (inputs < INPUTS)[None, :], 0.0
        )
        right = widen(weights, inputs, stacked, (inputs < INPUTS)[:, None] & wanted[None, :], INPUTS).to(left.dtype)
        if scales is None:
            sums = tl.dot(left, right, sums, input_precision="ieee")
        else:
            scale = tl.load(scales + stacked * tl.cdiv(INPUTS, SPAN) + at // SPAN, wanted, 0.0)
            sums += tl.dot(left, right, input_precision="ieee") * scale[None, :]
    if biases is not None:
        sums += tl.load(biases + stacked, wanted, 0.0).to(tl.float32)[None, :]
    tl.store(y + (rows * OUTPUTS)[:, None] + outputs[None, :], sums, real[:, None] & wanted[None, :])
