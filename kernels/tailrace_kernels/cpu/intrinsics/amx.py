"""Intel's matrix registers: eight tiles, each of up to 16 rows of 64 bytes.

A tile's number must be known at compile time. Strides count 32-bit words.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from tailrace_kernels.cpu.intrinsics.compiler import intrinsic, routine
from tailrace_kernels.cpu.intrinsics.memory import CACHE_LINE_BYTES, Pointer, on_stack
from tailrace_kernels.cpu.intrinsics.vector import emit_call

MAX_ROWS = 16
ROW_WORDS = 16

_ROW_BYTES_OFFSET, _ROWS_OFFSET = 16, 48
_NUMBER = ir.IntType(8)


def _on_tiles(name: str, *tiles: Any) -> Any:
    if not all(isinstance(tile, types.IntegerLiteral) for tile in tiles):
        return None

    def emit(context: Any, builder: Any, *_: Any) -> None:
        emit_call(builder, name, ir.VoidType(), *(_NUMBER(tile.literal_value) for tile in tiles))

    return types.void(*tiles), emit


def _with_memory(name: str, tile: Any, pointer: Any) -> Any:
    if not isinstance(tile, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        _, start, stride = args
        stride_bytes = builder.mul(stride, stride.type(4))
        emit_call(builder, name, ir.VoidType(), _NUMBER(tile.literal_value), start, stride_bytes)

    return types.void(tile, pointer, types.int64), emit


@intrinsic
def zero(_: Any, tile: Any) -> Any:
    return _on_tiles("llvm.x86.tilezero", tile)


@intrinsic
def add_product(_: Any, sums: Any, left: Any, right: Any) -> Any:
    """float32 `sums` [rows, 16] += `left` [rows, pairs, 2] @ `right` [pairs, 16, 2]"""
    return _on_tiles("llvm.x86.tdpbf16ps", sums, left, right)


@intrinsic
def load(_: Any, tile: Any, pointer: Any, stride: Any) -> Any:
    return _with_memory("llvm.x86.tileloadd64", tile, pointer)


@intrinsic
def load_once(_: Any, tile: Any, pointer: Any, stride: Any) -> Any:
    """For data that should not displace other data in the first cache."""
    return _with_memory("llvm.x86.tileloaddt164", tile, pointer)


@intrinsic
def store(_: Any, tile: Any, pointer: Any, stride: Any) -> Any:
    return _with_memory("llvm.x86.tilestored64", tile, pointer)


@intrinsic
def _load_shapes(_: Any, pointer: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        emit_call(builder, "llvm.x86.ldtilecfg", ir.VoidType(), *args)

    return types.void(pointer), emit


@routine
def configure(rows: tuple[Any, ...], row_words: tuple[Any, ...]) -> None:
    """Sets the shape of each of this thread's tiles, and clears them."""
    record: Pointer = on_stack(CACHE_LINE_BYTES, np.uint8)
    for index in range(CACHE_LINE_BYTES):
        record[index] = 0
    record[0] = 1  # The only palette.
    for tile in range(len(rows)):
        record[_ROWS_OFFSET + tile] = rows[tile]
        record[_ROW_BYTES_OFFSET + 2 * tile] = 4 * row_words[tile] if rows[tile] else 0
    _load_shapes(record)
