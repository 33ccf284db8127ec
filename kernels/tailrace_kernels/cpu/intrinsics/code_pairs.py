"""Widens a narrow weight's codes to bfloat16, scales included. `codes.py` has their layout."""

from typing import Any

from llvmlite import ir
from numba import types

from tailrace_kernels.cpu.intrinsics.codes import (
    BLOCK_FEATURES,
    CODE_FACTORS,
    Layout,
    emit_decode,
    emit_read,
    emit_scales,
)
from tailrace_kernels.cpu.intrinsics.compiler import intrinsic
from tailrace_kernels.cpu.intrinsics.pairs import emit_dot
from tailrace_kernels.cpu.intrinsics.target import PANEL
from tailrace_kernels.cpu.intrinsics.tile import TileType
from tailrace_kernels.cpu.intrinsics.vector import (
    LANES,
    emit_call,
    emit_multiply_add,
    emit_shuffle,
    emit_splat,
)

# Truncating to bfloat16 is cheaper than rounding. This makes up for what it loses on average, and
# is less than a last bit, so a weight that bfloat16 can hold stays exact.
_TRUNCATION_BIAS = 1 + 2.0**-8.5
_HIGH_HALF = 0xFFFF0000
_INDEX = ir.IntType(64)
_BYTES = ir.VectorType(ir.IntType(8), PANEL)
_WORDS = ir.VectorType(ir.IntType(32), PANEL)
_FLOATS = ir.VectorType(ir.FloatType(), PANEL)
_VECTOR_WORDS = ir.VectorType(ir.IntType(32), LANES)


@intrinsic
def sums_apart(_: Any, layout_type: Any) -> Any:
    return types.boolean(layout_type), lambda *_: ir.IntType(1)(layout_type.sums_apart)


@intrinsic
def load_group(_: Any, panel: Any, header: Any, layout_type: Any) -> Any:
    """A group's factors, with the rows' scales, and then its zero points."""
    layout, result = layout_type.layout, TileType(2, 1, PANEL)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        panel_start, start, _ = args
        factor = _FLOATS(CODE_FACTORS.get(layout.encoding, 1.0) * _TRUNCATION_BIAS)
        scales = builder.fmul(emit_scales(builder, start, layout), factor)
        if layout.has_row_scales:
            scales = builder.fmul(scales, emit_read(builder, panel_start, _FLOATS))
        group = builder.insert_value(result.ir_type(None), scales, 0)
        if layout.has_zeros:
            address = builder.gep(start, [ir.IntType(64)(layout.scale_bytes)])
            zeros = builder.sitofp(emit_read(builder, address, _BYTES), _FLOATS)
            group = builder.insert_value(group, zeros, 1)
        return group

    return result(panel, header, layout_type), emit


@intrinsic
def widen_block(_: Any, block: Any, group: Any, out: Any, layout_type: Any) -> Any:
    """Write a block's weights as pairs: [BLOCK_FEATURES / 2, PANEL]"""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        start, factors, target, _ = args
        for pair in range(BLOCK_FEATURES // 2):
            words = _emit_pairs(builder, start, factors, pair, layout_type.layout)
            for index, vector in enumerate(words):
                address = builder.gep(target, [_INDEX(pair * PANEL + index * LANES)])
                builder.store(vector, builder.bitcast(address, vector.type.as_pointer()), align=4)

    return types.void(block, group, out, layout_type), emit


@intrinsic
def accumulate_block(
    _: Any, tile: Any, pairs: Any, block: Any, group: Any, layout_type: Any
) -> Any:
    """Add the dot products of a row's `pairs` and a block's to a tile of one row."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        acc, inputs, start, factors, _ = args
        sums = _emit_vectors(builder, builder.extract_value(acc, 0))
        for pair in range(BLOCK_FEATURES // 2):
            given = emit_splat(builder, builder.load(builder.gep(inputs, [_INDEX(pair)])), LANES)
            words = _emit_pairs(builder, start, factors, pair, layout_type.layout)
            sums = [emit_dot(builder, s, given, w) for s, w in zip(sums, words, strict=True)]
        total = emit_shuffle(builder, sums[0], sums[-1], list(range(PANEL)))
        return builder.insert_value(acc, total, 0)

    return tile(tile, pairs, block, group, layout_type), emit


@intrinsic
def accumulate_block_apart(
    _: Any, tile: Any, floats: Any, block: Any, group: Any, layout_type: Any
) -> Any:
    """Even products go to the tile's first row, and odd ones to its second.

    `floats` points into what `split_pairs` wrote.
    """

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        acc, inputs, start, factors, _ = args
        for feature in range(BLOCK_FEATURES):
            pair, parity = divmod(feature, 2)
            bits = _emit_weights(builder, start, factors, feature, layout_type.layout)
            weights = builder.bitcast(builder.and_(bits, _WORDS(_HIGH_HALF)), _FLOATS)
            number = builder.load(builder.gep(inputs, [_INDEX(parity * LANES + pair)]))
            given, sums = emit_splat(builder, number, PANEL), builder.extract_value(acc, parity)
            acc = builder.insert_value(
                acc, emit_multiply_add(builder, given, weights, sums), parity
            )
        return acc

    return tile(tile, floats, block, group, layout_type), emit


def _emit_weights(builder: Any, block: Any, group: Any, feature: int, layout: Layout) -> Any:
    """The bits of float32s, whose high halves are the weights."""
    weights = emit_decode(builder, block, _INDEX(feature), layout)
    if layout.has_zeros:
        weights = builder.fsub(weights, builder.extract_value(group, 1))
    return builder.bitcast(builder.fmul(weights, builder.extract_value(group, 0)), _WORDS)


def _emit_vectors(builder: Any, panel: Any) -> list[Any]:
    starts = range(0, PANEL, LANES)
    return [emit_shuffle(builder, panel, panel, list(range(i, i + LANES))) for i in starts]


def _emit_pairs(builder: Any, block: Any, group: Any, pair: int, layout: Layout) -> list[Any]:
    """By a named instruction, since LLVM would choose a permutation that takes twice as long."""
    firsts, seconds = (
        _emit_vectors(builder, _emit_weights(builder, block, group, 2 * pair + parity, layout))
        for parity in range(2)
    )
    name, truth_table = "llvm.x86.avx512.pternlog.d.512", ir.IntType(32)(0xF8)  # a | b & c
    lows = [builder.lshr(first, _VECTOR_WORDS(16)) for first in firsts]
    return [
        emit_call(builder, name, _VECTOR_WORDS, low, high, _VECTOR_WORDS(_HIGH_HALF), truth_table)
        for low, high in zip(lows, seconds, strict=True)
    ]
