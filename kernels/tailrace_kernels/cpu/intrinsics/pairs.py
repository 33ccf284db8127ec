"""Pairs of bfloat16, as dot-product instructions take them. All of this needs AVX512-BF16.

A pair is a 32-bit word with its first number in the low half. Vectors of float32, and pointers to
float32, carry such words too.
"""

from typing import Any

from llvmlite import ir
from numba import types

from tailrace_kernels.cpu.intrinsics.compiler import intrinsic, routine
from tailrace_kernels.cpu.intrinsics.memory import Pointer
from tailrace_kernels.cpu.intrinsics.tile import emit_step
from tailrace_kernels.cpu.intrinsics.vector import LANES, emit_call, emit_splat, load, store

STEP_INPUTS = 2 * LANES
"""Rows of pairs are padded with zeros to a multiple of so many numbers."""


class _BFloatType(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloatType)

    def __hash__(self) -> int:
        return hash(_BFloatType)


_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_HALF, _WORD = ir.IntType(16), ir.IntType(32)
_WORDS = ir.VectorType(_WORD, LANES)
_BFLOATS = ir.VectorType(_BFloatType(), 2 * LANES)


@intrinsic
def _round_vectors(_: Any, first: Any, second: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        name = "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
        return builder.bitcast(emit_call(builder, name, _BFLOATS, *reversed(args)), _FLOATS)

    return first(first, second), emit


@routine
def round_row(values: Pointer, length: int, out: Pointer) -> None:
    """To the nearest, and padded to whole steps. `out` may be `values`."""
    for index in range(0, length, STEP_INPUTS):
        first, second = load(values, index, length, 0.0), load(values, index + LANES, length, 0.0)
        store(out, index // 2, index // 2 + LANES, _round_vectors(first, second))


@intrinsic
def set_halves(_: Any, pairs: Any, half: Any, values: Any) -> Any:
    """Round `LANES` values into the first (0) or the second (1) numbers of as many pairs.

    The other halves are not written, since another thread may be setting them.
    """

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        floats = builder.load(builder.bitcast(args[2], _FLOATS.as_pointer()), align=4)
        name, lanes = "llvm.x86.avx512bf16.cvtneps2bf16.512", 2 * LANES
        rounded = emit_call(builder, name, ir.VectorType(_BFloatType(), LANES), floats)
        low = builder.zext(builder.bitcast(rounded, ir.VectorType(_HALF, LANES)), _WORDS)
        both = builder.or_(low, builder.shl(low, _WORDS(16)))
        every_other = builder.shl(_WORD(0x55555555), builder.trunc(args[1], _WORD))
        emit_call(
            builder,
            f"llvm.masked.store.v{lanes}i16.p0",
            ir.VoidType(),
            builder.bitcast(both, ir.VectorType(_HALF, lanes)),
            args[0],
            _WORD(4),
            builder.bitcast(every_other, ir.VectorType(ir.IntType(1), lanes)),
        )

    return types.void(pairs, types.intp, values), emit


@intrinsic
def accumulate_pairs(
    _: Any, tile: Any, column: Any, row_stride: Any, weights: Any, panel_stride: Any
) -> Any:
    """As a tile's `accumulate`, with a pair in place of each number."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        acc, column_start, row_step, weights_start, panel_step = args
        for panel in range(tile.panels):
            address = emit_step(builder, weights_start, panel_step, panel)
            loaded = builder.load(builder.bitcast(address, _FLOATS.as_pointer()), align=4)
            for row in range(tile.rows):
                pair = builder.load(emit_step(builder, column_start, row_step, row))
                index = row * tile.panels + panel
                sums = builder.extract_value(acc, index)
                total = emit_dot(builder, sums, emit_splat(builder, pair, LANES), loaded)
                acc = builder.insert_value(acc, total, index)
        return acc

    return tile(tile, column, types.intp, weights, types.intp), emit


def emit_dot(builder: Any, sums: Any, first: Any, second: Any) -> Any:
    pairs = (builder.bitcast(each, _BFLOATS) for each in (first, second))
    return emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, sums, *pairs)


@intrinsic
def split_pairs(_: Any, pairs: Any, out: Any) -> Any:
    """Write the first numbers of `LANES` pairs as float32, and then their second numbers."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        source, target = (builder.bitcast(each, _WORDS.as_pointer()) for each in args)
        words = builder.load(source, align=4)
        builder.store(builder.shl(words, _WORDS(16)), target, align=4)
        seconds = builder.and_(words, _WORDS(0xFFFF0000))
        builder.store(seconds, builder.gep(target, [_WORDS.element(1)]), align=4)

    return types.void(pairs, out), emit


@intrinsic
def add_both_rows(_: Any, tile: Any, two_rows: Any) -> Any:
    """`tile + (two_rows[0] + two_rows[1])`, for tiles of one panel."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        acc, rows = args
        both = builder.fadd(*(builder.extract_value(rows, row) for row in range(2)))
        return builder.insert_value(acc, builder.fadd(builder.extract_value(acc, 0), both), 0)

    return tile(tile, two_rows), emit
