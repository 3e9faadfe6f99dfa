"""Launches the products with quantised or experts' weights. Nothing is read back, so a graph can hold them."""

import math
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from worker_engine.ops.cuda import product_kernels
from worker_engine.ops.reference import Dense

SHALLOWEST_TILE, DEEPEST_TILE = 16, 64
"""A tile lies within one span of scales."""
TILE_COLUMNS = 64


class Routes(NamedTuple):
    """A step's choices of experts, sorted into tiles."""

    order: Tensor
    bounds: Tensor
    tile_ends: Tensor
    tile_experts: Tensor
    tile_rows: int


def route(chosen: Tensor, experts: int) -> Routes:
    tile_rows, (ranked, order) = _tile_rows(len(chosen) // experts), chosen.sort()
    bounds = torch.searchsorted(ranked, torch.arange(experts + 1, device=chosen.device))
    tile_ends = ((bounds.diff() + tile_rows - 1) // tile_rows).cumsum(dim=0)
    tiles = torch.arange(min(len(chosen), experts + len(chosen) // tile_rows), device=chosen.device)  # At most.
    return Routes(order, bounds, tile_ends, torch.searchsorted(tile_ends, tiles, right=True), tile_rows)


def multiply(x: Tensor, matrix: Dense, routes: Routes | None = None) -> Tensor:
    inputs, outputs, rows = x.shape[1], matrix.weight.shape[-2], len(routes.order if routes else x)
    y, tile_rows = x.new_empty(rows, outputs), routes.tile_rows if routes else _tile_rows(rows)
    span = matrix.span if 0 < matrix.span < inputs else triton.next_power_of_2(max(inputs, DEEPEST_TILE))
    if rows:
        tiles = len(routes.tile_experts) if routes else triton.cdiv(rows, tile_rows)
        product_kernels.multiply[tiles, triton.cdiv(outputs, TILE_COLUMNS)](
            *(x, matrix.weight, matrix.scales, matrix.bias, y, *(routes[:4] if routes else [None] * 4)),
            *(rows, x.stride(0)),
            EXPERTS=len(matrix.weight) if routes else 0,
            SHARING=rows // len(x),
            OUTPUTS=outputs,
            INPUTS=inputs,
            SPAN=span,
            ROWS=tile_rows,
            COLUMNS=TILE_COLUMNS,
            DEPTH=math.gcd(span, DEEPEST_TILE),
        )
    return y


def _tile_rows(rows: int) -> int:
    return 16 if rows <= 16 else 64
