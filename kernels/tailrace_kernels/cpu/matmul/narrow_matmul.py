"""Packs weights of 8 and 4 bits, and multiplies by them with float32 sums.

An output adds its products with one group's codes in input order, and then adds that sum, times
the group's scale, to its total. Tiles of every shape do just that, so the batch changes no bit.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.cpu.intrinsics.codes import (
    BLOCK_FEATURES,
    Layout,
    LayoutType,
    accumulate_codes,
    add_scaled,
    apply_row_scales,
    load_zeros,
    part_bytes,
)
from tailrace_kernels.cpu.intrinsics.compiler import (
    CompiledFunction,
    ceil_div,
    routine,
    split_range,
)
from tailrace_kernels.cpu.intrinsics.memory import CACHE_LINE_BYTES, Pointer, at, prefetch
from tailrace_kernels.cpu.intrinsics.target import PANEL, converts_float16
from tailrace_kernels.cpu.intrinsics.tile import Tile, count_panels, store_tile, zero_tile, zeroed
from tailrace_kernels.cpu.matmul.strips import (
    STRIP_PANELS,
    STRIP_WIDTH,
    TILE_ROWS,
    Product,
    compile_matmul,
)
from tailrace_kernels.weight import DEFAULT_ZEROS, QuantizedWeight, WeightFormat

# A narrow panel arrives faster than one row's chain of multiply-adds can use it.
_PANELS_FOR_ONE_ROW = 4 if PANEL == 32 else 2
_PREFETCH_BYTES = 6144  # Divided among a tile's panels.


def strip_bytes(weight_format: WeightFormat, in_features: int) -> int:
    layout = Layout.of(weight_format)
    groups = in_features // (weight_format.group_size or in_features)
    codes = math.ceil(in_features / BLOCK_FEATURES) * layout.block_bytes
    return STRIP_PANELS * (layout.row_scale_bytes + groups * layout.header_bytes + codes)


def pack(weight: QuantizedWeight, strips: Tensor) -> None:
    """Write `weight` [out_features, in_features] to uint8 `strips` [strips, `strip_bytes`]."""
    layout = Layout.of(weight.format)
    panels = strips.view(len(strips), STRIP_PANELS, -1)
    if weight.row_scales is not None:
        _write_by_panel(weight.row_scales, panels[..., : layout.row_scale_bytes])
    groups = torch.unflatten(panels[..., layout.row_scale_bytes :], 2, (weight.scales.shape[1], -1))
    _write_by_panel(weight.scales, groups[..., : layout.scale_bytes])
    default_zero = DEFAULT_ZEROS.get(layout.encoding, 0)
    if weight.zeros is not None:
        zeros = groups[..., layout.scale_bytes : layout.header_bytes]
        _write_by_panel(weight.zeros - default_zero, zeros)

    # Flipping an integer code's top bit subtracts the default zero point, in two's complement.
    codes = weight.codes ^ default_zero
    if padding := -codes.shape[1] % BLOCK_FEATURES:
        codes = functional.pad(codes, (0, padding))
    if layout.has_nibbles:
        pairs = codes.flatten().view(torch.int16)
        codes = (pairs | pairs >> 4).to(torch.uint8).view(torch.int32).view(len(codes), -1)
    _write_by_panel(codes, groups[..., layout.header_bytes :])


def _write_by_panel(values: Tensor, target: Tensor) -> None:
    """[out_features, ...] -> the bytes of [strips, STRIP_PANELS, ..., PANEL]"""
    if padding := -len(values) % STRIP_WIDTH:
        values = torch.cat([values, values.new_zeros(padding, *values.shape[1:])])
    by_output = torch.unflatten(target.view(values.dtype), -1, (-1, PANEL)).movedim(-1, 2)
    by_output.copy_(values.reshape(by_output.shape))


@functools.cache
def compile_for(layout: Layout) -> CompiledFunction:
    uses_float16 = layout.encoding in ("fp8", "fp4") or layout.scale_dtype == torch.float16
    if uses_float16 and not converts_float16():
        raise NotImplementedError("this CPU lacks the F16C instructions that such weights need")
    return compile_matmul(_narrow_matmul, LayoutType(layout), layout.name)


class _TileOperands(NamedTuple):
    inputs: Pointer  # [rows of the tile, in_features]
    input_stride: int
    in_features: int
    group_size: int
    panels: Pointer  # [panels of the tile, panel_bytes]
    panel_bytes: int
    out: Pointer
    out_stride: int
    columns: int


def _narrow_matmul(product: Product, layout: Any) -> None:
    band = product.band
    panel_bytes = product.strip_bytes // STRIP_PANELS
    all_panels = ceil_div(product.columns, PANEL)
    tile_panels = max(1, _PANELS_FOR_ONE_ROW // band.rows)
    tiles = ceil_div(band.rows, TILE_ROWS)
    for panel in range(0, all_panels, tile_panels):
        panels = min(tile_panels, all_panels - panel, _PANELS_FOR_ONE_ROW)
        for tile in range(tiles):
            tile_rows = split_range(band.rows, tile, tiles)
            rows = min(len(tile_rows), TILE_ROWS)  # These bounds let LLVM drop unused shapes.
            operands = _TileOperands(
                inputs=at(band.inputs, tile_rows.start * band.stride),
                input_stride=band.stride,
                in_features=band.in_features,
                group_size=product.group_size,
                panels=at(product.strips, panel * panel_bytes),
                panel_bytes=panel_bytes,
                out=at(product.out, tile_rows.start * product.out_stride + panel * PANEL),
                out_stride=product.out_stride,
                columns=product.columns - panel * PANEL,
            )
            # A tile's shape must be a constant, for its accumulators to stay in registers.
            if panels == 4:
                _matmul_tile(zero_tile(1, 4, PANEL), operands, layout)
            elif panels == 3:
                _matmul_tile(zero_tile(1, 3, PANEL), operands, layout)
            elif panels == 2 and rows == 1:
                _matmul_tile(zero_tile(1, 2, PANEL), operands, layout)
            elif panels == 2:
                _matmul_tile(zero_tile(2, 2, PANEL), operands, layout)
            elif rows == 8:
                _matmul_tile(zero_tile(8, 1, PANEL), operands, layout)
            elif rows == 7:
                _matmul_tile(zero_tile(7, 1, PANEL), operands, layout)
            elif rows == 6:
                _matmul_tile(zero_tile(6, 1, PANEL), operands, layout)
            elif rows == 5:
                _matmul_tile(zero_tile(5, 1, PANEL), operands, layout)
            elif rows == 4:
                _matmul_tile(zero_tile(4, 1, PANEL), operands, layout)
            elif rows == 3:
                _matmul_tile(zero_tile(3, 1, PANEL), operands, layout)
            elif rows == 2:
                _matmul_tile(zero_tile(2, 1, PANEL), operands, layout)
            else:
                _matmul_tile(zero_tile(1, 1, PANEL), operands, layout)


@routine
def _matmul_tile(acc: Tile, operands: _TileOperands, layout: Any) -> None:
    inputs = operands.inputs
    stride = operands.input_stride
    panels = operands.panels
    panel_bytes = operands.panel_bytes
    offset, header_bytes, block_bytes = part_bytes(layout)
    for _ in range(operands.in_features // operands.group_size):
        _prefetch_after(panels, count_panels(acc), panel_bytes, offset, header_bytes)
        header = at(panels, offset)
        offset += header_bytes
        zeros = load_zeros(acc, header, panel_bytes, layout)
        partial = zeroed(acc)
        for _ in range(operands.group_size // BLOCK_FEATURES):
            _prefetch_after(panels, count_panels(acc), panel_bytes, offset, block_bytes)
            block = at(panels, offset)
            partial = accumulate_codes(
                partial, inputs, stride, block, panel_bytes, zeros, 0, BLOCK_FEATURES, layout
            )
            inputs = at(inputs, BLOCK_FEATURES)
            offset += block_bytes
        # Only a weight with a single group can end in part of a block.
        for feature in range(operands.group_size % BLOCK_FEATURES):
            partial = accumulate_codes(
                partial, inputs, stride, at(panels, offset), panel_bytes, zeros, feature, 1, layout
            )
        acc = add_scaled(acc, partial, header, panel_bytes, layout)
    acc = apply_row_scales(acc, panels, panel_bytes, layout)
    store_tile(acc, operands.out, operands.out_stride, operands.columns)


@routine
def _prefetch_after(panels: Pointer, count: int, panel_bytes: int, offset: int, size: int) -> None:
    """Start to read `size` bytes of each panel, ahead of `offset`, or of the next tile's panels."""
    ahead = offset + _PREFETCH_BYTES // count
    if ahead >= panel_bytes:
        ahead += (count - 1) * panel_bytes
    for panel in range(count):
        for line in range(0, size, CACHE_LINE_BYTES):
            prefetch(at(panels, panel * panel_bytes + ahead + line))
