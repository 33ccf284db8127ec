"""Packs weights of 16 and 32 bits, and multiplies by them with float32 sums, in input order."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.cpu.intrinsics.compiler import (
    CompiledFunction,
    ceil_div,
    routine,
    split_range,
)
from tailrace_kernels.cpu.intrinsics.memory import (
    DType,
    Pointer,
    at,
    cast_pointer,
    itemsize,
    numba_dtype,
    prefetch,
)
from tailrace_kernels.cpu.intrinsics.target import PANEL
from tailrace_kernels.cpu.intrinsics.tile import Tile, accumulate, store_tile, zero_tile
from tailrace_kernels.cpu.matmul.strips import (
    STRIP_PANELS,
    STRIP_WIDTH,
    TILE_ROWS,
    Band,
    Product,
    compile_matmul,
)

_PREFETCH_BYTES = 3072


def pack(weight: Tensor, strips: Tensor) -> None:
    """Write `weight` [out_features, in_features] to `strips` [strips, STRIP_WIDTH * in_features].

    A panel is [in_features, PANEL], so that it is read sequentially.
    """
    out_features, in_features = weight.shape
    if padding := -out_features % STRIP_WIDTH:
        weight = functional.pad(weight, (0, 0, 0, padding))
    halves = interleave(strips.dtype)
    panels = strips.view(-1, STRIP_PANELS, in_features, PANEL // halves, halves)
    by_output = panels.permute(0, 1, 4, 3, 2)
    by_output.copy_(weight.reshape(by_output.shape))


def interleave(dtype: torch.dtype) -> int:
    """In bfloat16 a panel's two halves are interleaved, as the tile's widening load expects."""
    return 2 if dtype == torch.bfloat16 else 1


@functools.cache
def compile_for(dtype: torch.dtype) -> CompiledFunction:
    return compile_matmul(_float_matmul, numba_dtype(dtype), str(dtype).removeprefix("torch."))


def _float_matmul(product: Product, layout: DType) -> None:
    band = product.band
    for column in range(0, product.columns, STRIP_WIDTH):
        strip = at(cast_pointer(product.strips, layout), column * band.in_features)
        out = at(product.out, column)
        if band.rows == 1:
            _matmul_row(band, strip, out, product.columns - column)
        else:
            _matmul_band(band, strip, out, product.out_stride, product.columns - column)


@routine
def _matmul_row(band: Band, strip: Pointer, out: Pointer, columns: int) -> None:
    row = band.inputs
    in_features = band.in_features
    upcoming = at(strip, _PREFETCH_BYTES // itemsize(strip))
    acc = zero_tile(1, STRIP_PANELS, PANEL)
    for k in range(in_features):
        for panel in range(STRIP_PANELS):
            prefetch(at(upcoming, (panel * in_features + k) * PANEL))
        acc = accumulate(acc, at(row, k), 0, at(strip, k * PANEL), in_features * PANEL)
    store_tile(acc, out, 0, columns)


class _TileOperands(NamedTuple):
    inputs: Pointer  # [rows of the tile, in_features]
    input_stride: int
    in_features: int
    panel: Pointer  # [in_features, PANEL]
    upcoming: Pointer  # Weights to prefetch, `prefetch_step` of them for each input feature.
    prefetch_step: int
    out: Pointer
    out_stride: int
    columns: int


@routine
def _matmul_band(band: Band, strip: Pointer, out: Pointer, out_stride: int, columns: int) -> None:
    in_features = band.in_features
    tiles = ceil_div(band.rows, TILE_ROWS)
    for panel in range(STRIP_PANELS):
        weights = at(strip, panel * in_features * PANEL)
        for tile in range(tiles):
            tile_rows = split_range(band.rows, tile, tiles)
            operands = _TileOperands(
                inputs=at(band.inputs, tile_rows.start * band.stride),
                input_stride=band.stride,
                in_features=in_features,
                panel=weights,
                # Each tile prefetches its part of the next panel, so memory and arithmetic overlap.
                upcoming=at(weights, in_features * PANEL * (tiles + tile) // tiles),
                prefetch_step=ceil_div(PANEL, tiles),
                out=at(out, tile_rows.start * out_stride + panel * PANEL),
                out_stride=out_stride,
                columns=columns - panel * PANEL,
            )
            # A tile's height must be a constant, for its accumulators to stay in registers.
            if len(tile_rows) == 8:
                _matmul_tile(zero_tile(8, 1, PANEL), operands)
            elif len(tile_rows) == 7:
                _matmul_tile(zero_tile(7, 1, PANEL), operands)
            elif len(tile_rows) == 6:
                _matmul_tile(zero_tile(6, 1, PANEL), operands)
            elif len(tile_rows) == 5:
                _matmul_tile(zero_tile(5, 1, PANEL), operands)
            elif len(tile_rows) == 4:
                _matmul_tile(zero_tile(4, 1, PANEL), operands)
            elif len(tile_rows) == 3:
                _matmul_tile(zero_tile(3, 1, PANEL), operands)
            else:
                _matmul_tile(zero_tile(2, 1, PANEL), operands)


@routine
def _matmul_tile(acc: Tile, operands: _TileOperands) -> None:
    inputs = operands.inputs
    stride = operands.input_stride
    weights = operands.panel
    upcoming = operands.upcoming
    in_features = operands.in_features
    step = operands.prefetch_step
    # Unrolled, since counting would otherwise be a quarter of the instructions. With plain
    # literals, Numba would compile `_add_feature` for each.
    for _ in range(in_features // 4):
        acc = _add_feature(acc, np.int64(0), inputs, stride, weights, upcoming, step)
        acc = _add_feature(acc, np.int64(1), inputs, stride, weights, upcoming, step)
        acc = _add_feature(acc, np.int64(2), inputs, stride, weights, upcoming, step)
        acc = _add_feature(acc, np.int64(3), inputs, stride, weights, upcoming, step)
        inputs = at(inputs, 4)
        weights = at(weights, 4 * PANEL)
        upcoming = at(upcoming, 4 * step)
    for k in range(in_features % 4):
        acc = _add_feature(acc, k, inputs, stride, weights, upcoming, step)
    store_tile(acc, operands.out, operands.out_stride, operands.columns)


@routine
def _add_feature(
    acc: Tile,
    k: int | np.int64,
    inputs: Pointer,
    input_stride: int,
    weights: Pointer,
    upcoming: Pointer,
    prefetch_step: int,
) -> Tile:
    """Add the products of input feature `k`."""
    prefetch(at(upcoming, k * prefetch_step))
    return accumulate(acc, at(inputs, k), input_stride, at(weights, k * PANEL), 0)
