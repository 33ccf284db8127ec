"""Widens a narrow weight's codes, scales and zero points in registers, for a tile.

A panel is `PANEL` outputs, and each part of it has one entry for each of them:

    row scales, if any
    for each group: scales; zero points, if any; a block of codes for each `BLOCK_FEATURES` inputs

A block of 8-bit codes is [BLOCK_FEATURES, PANEL]. With 4 bits it is a 32-bit word for each output,
with the first input in the lowest bits. Integer codes and zero points are in two's complement,
relative to the encoding's default zero point.
"""

from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import extending, types
from numba.core.datamodel import models

from tailrace_kernels.cpu.intrinsics.compiler import intrinsic
from tailrace_kernels.cpu.intrinsics.target import HAS_AVX512, PANEL
from tailrace_kernels.cpu.intrinsics.tile import TileType, emit_outer_product, emit_step
from tailrace_kernels.cpu.intrinsics.vector import (
    LANES,
    emit_call,
    emit_multiply_add,
    emit_shuffle,
    emit_splat,
)
from tailrace_kernels.weight import FP4_MAGNITUDES, Encoding, WeightFormat

BLOCK_FEATURES = 8

_BYTES = ir.VectorType(ir.IntType(8), PANEL)
_SHORTS = ir.VectorType(ir.IntType(16), PANEL)
_WORDS = ir.VectorType(ir.IntType(32), PANEL)
_HALVES = ir.VectorType(ir.HalfType(), PANEL)
_FLOATS = ir.VectorType(ir.FloatType(), PANEL)

# A small float's bits, moved into a float16, stand for its value over this: the biases differ.
_FP8_FACTOR = 2.0**8
_FP4_FACTOR = 2.0**14
CODE_FACTORS = {"fp8": _FP8_FACTOR, "fp4": _FP4_FACTOR}
_NIBBLE_VALUES = {
    "int4": [*range(8), *range(-8, 0)],
    "fp4": [sign * size / _FP4_FACTOR for sign in (1, -1) for size in FP4_MAGNITUDES],
}


class Layout(NamedTuple):
    """The part of a `WeightFormat` that code is compiled for."""

    encoding: Encoding
    scale_dtype: torch.dtype
    has_zeros: bool
    has_row_scales: bool

    @classmethod
    def of(cls, weight: WeightFormat) -> "Layout":
        return cls(weight.encoding, weight.scale_dtype, weight.has_zeros, weight.has_row_scales)

    @property
    def name(self) -> str:
        return "_".join(map(str, self)).replace("torch.", "")

    @property
    def has_nibbles(self) -> bool:
        return self.encoding in _NIBBLE_VALUES

    @property
    def row_scale_bytes(self) -> int:
        return PANEL * torch.float32.itemsize if self.has_row_scales else 0

    @property
    def scale_bytes(self) -> int:
        return PANEL * self.scale_dtype.itemsize

    @property
    def header_bytes(self) -> int:
        """What comes before a group's codes."""
        return self.scale_bytes + (PANEL if self.has_zeros else 0)

    @property
    def block_bytes(self) -> int:
        return PANEL * BLOCK_FEATURES // (2 if self.has_nibbles else 1)


class LayoutType(types.Type):
    """A `Layout` as an argument of compiled code, which has no value at run time."""

    def __init__(self, layout: Layout, sums_apart: bool = False) -> None:
        super().__init__(f"Layout_{layout.name}_{sums_apart}")
        self.layout = layout
        self.sums_apart = sums_apart


extending.register_model(LayoutType)(models.OpaqueModel)


@intrinsic
def part_bytes(_: Any, layout_type: Any) -> Any:
    """The sizes of a panel's row scales, of a group's header, and of a block."""
    layout = layout_type.layout
    sizes = layout.row_scale_bytes, layout.header_bytes, layout.block_bytes
    result = types.UniTuple(types.int64, len(sizes))
    return result(layout_type), lambda context, *_: context.get_value_type(result)(sizes)


@intrinsic
def load_zeros(_: Any, tile: Any, header: Any, panel_bytes: Any, layout_type: Any) -> Any:
    """A group's zero points for each of the tile's panels, as a tile of one row."""
    layout = layout_type.layout
    result = TileType(1, tile.panels, PANEL)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        _, start, panel_step, _ = args
        zeros = result.ir_type(None)
        if layout.has_zeros:
            start = builder.gep(start, [panel_step.type(layout.scale_bytes)])
            for panel in range(tile.panels):
                codes = emit_read(builder, emit_step(builder, start, panel_step, panel), _BYTES)
                zeros = builder.insert_value(zeros, builder.sitofp(codes, _FLOATS), panel)
        return zeros

    return result(tile, header, types.intp, layout_type), emit


@intrinsic
def accumulate_codes(
    _: Any,
    tile: Any,
    inputs: Any,
    input_stride: Any,
    block: Any,
    panel_bytes: Any,
    zeros: Any,
    first: Any,
    count: Any,
    layout_type: Any,
) -> Any:
    """Add the products of a block's features, `count` of them from `first` on, without scales.

    `inputs` is at the block's start, and `count` is known at compile time.
    """
    if not isinstance(count, types.IntegerLiteral):
        return None
    layout = layout_type.layout

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        acc, inputs_start, row_step, block_start, panel_step, zero_points, first_feature, *_ = args
        for index in range(count.literal_value):
            feature = builder.add(first_feature, first_feature.type(index))
            column = builder.gep(inputs_start, [feature])
            for panel in range(tile.panels):
                address = emit_step(builder, block_start, panel_step, panel)
                weights = emit_decode(builder, address, feature, layout)
                if layout.has_zeros:
                    weights = builder.fsub(weights, builder.extract_value(zero_points, panel))
                acc = emit_outer_product(builder, tile, acc, panel, column, row_step, weights)
        return acc

    index = types.intp
    return tile(tile, inputs, index, block, index, zeros, index, count, layout_type), emit


@intrinsic
def add_scaled(
    _: Any, tile: Any, partial: Any, header: Any, panel_bytes: Any, layout_type: Any
) -> Any:
    """`tile + partial * scales`, with the scales of the group that starts at `header`."""
    layout = layout_type.layout
    factor = CODE_FACTORS.get(layout.encoding, 1.0)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        acc, sums, start, panel_step, _ = args
        for panel in range(tile.panels):
            address = emit_step(builder, start, panel_step, panel)
            scales = builder.fmul(emit_scales(builder, address, layout), _FLOATS(factor))
            for index in range(panel, tile.rows * tile.panels, tile.panels):
                addend, total = (builder.extract_value(each, index) for each in (sums, acc))
                total = emit_multiply_add(builder, addend, scales, total)
                acc = builder.insert_value(acc, total, index)
        return acc

    return tile(tile, partial, header, types.intp, layout_type), emit


@intrinsic
def apply_row_scales(_: Any, tile: Any, panels: Any, panel_bytes: Any, layout_type: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        acc, start, panel_step, _ = args
        if not layout_type.layout.has_row_scales:
            return acc
        for panel in range(tile.panels):
            scales = emit_read(builder, emit_step(builder, start, panel_step, panel), _FLOATS)
            for index in range(panel, tile.rows * tile.panels, tile.panels):
                total = builder.fmul(builder.extract_value(acc, index), scales)
                acc = builder.insert_value(acc, total, index)
        return acc

    return tile(tile, panels, types.intp, layout_type), emit


def emit_read(builder: Any, address: Any, vector_type: Any) -> Any:
    return builder.load(builder.bitcast(address, vector_type.as_pointer()), align=1)


def emit_scales(builder: Any, address: Any, layout: Layout) -> Any:
    if layout.scale_dtype == torch.float8_e4m3fn:
        return builder.fmul(_emit_fp8(builder, address), _FLOATS(_FP8_FACTOR))
    if layout.scale_dtype == torch.float16:
        return builder.fpext(emit_read(builder, address, _HALVES), _FLOATS)
    if layout.scale_dtype == torch.bfloat16:
        words = builder.zext(emit_read(builder, address, _SHORTS), _WORDS)
        return builder.bitcast(builder.shl(words, _WORDS(16)), _FLOATS)
    return emit_read(builder, address, _FLOATS)


def emit_decode(builder: Any, block: Any, feature: Any, layout: Layout) -> Any:
    """One feature's codes as floats. Those of fp8 and fp4 lack their factor."""
    if layout.has_nibbles:
        return _emit_nibbles(builder, emit_read(builder, block, _WORDS), feature, layout.encoding)
    address = emit_step(builder, block, feature, PANEL)
    if layout.encoding == "fp8":
        return _emit_fp8(builder, address)
    return builder.sitofp(emit_read(builder, address, _BYTES), _FLOATS)


def _emit_fp8(builder: Any, address: Any) -> Any:
    """By way of float16, where subnormal codes are subnormal too. In float32 those are slow."""
    shorts = builder.shl(builder.sext(emit_read(builder, address, _BYTES), _SHORTS), _SHORTS(7))
    return _emit_from_half(builder, builder.and_(shorts, _SHORTS(0xBF80)))


def _emit_from_half(builder: Any, shorts: Any) -> Any:
    return builder.fpext(builder.bitcast(shorts, _HALVES), _FLOATS)


def _emit_nibbles(builder: Any, words: Any, feature: Any, encoding: Encoding) -> Any:
    bit = builder.mul(emit_splat(builder, builder.trunc(feature, _WORDS.element), PANEL), _WORDS(4))
    if HAS_AVX512:
        return _emit_table_lookup(builder, builder.lshr(words, bit), _NIBBLE_VALUES[encoding])
    if encoding == "int4":
        on_top = builder.shl(words, builder.sub(_WORDS(28), bit))
        return builder.sitofp(builder.ashr(on_top, _WORDS(28)), _FLOATS)
    # Four features share each half of a word, which is then narrowed only once.
    shorts = builder.trunc(builder.lshr(words, builder.and_(bit, _WORDS(16))), _SHORTS)
    bit = builder.trunc(builder.and_(bit, _WORDS(15)), _SHORTS)
    on_top = builder.shl(shorts, builder.sub(_SHORTS(12), bit))
    return _emit_from_half(builder, builder.and_(builder.ashr(on_top, _SHORTS(3)), _SHORTS(0x8E00)))


def _emit_table_lookup(builder: Any, words: Any, values: Any) -> Any:
    """The permutation reads only the low four bits of each word, so nothing is masked."""
    table = ir.VectorType(ir.FloatType(), LANES)([float(value) for value in values])
    halves = []
    for first in range(0, PANEL, LANES):
        indices = emit_shuffle(builder, words, words, list(range(first, first + LANES)))
        name = "llvm.x86.avx512.permvar.sf.512"
        halves.append(emit_call(builder, name, table.type, table, indices))
    return emit_shuffle(builder, halves[0], halves[-1], list(range(PANEL)))
