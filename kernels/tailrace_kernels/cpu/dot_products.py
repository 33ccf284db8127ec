"""Multiplies pairs of bfloat16 into float32 sums, with AMX or with AVX512-BF16.

Matmuls and attention call one of the two by address. Each sums in step order, whatever the number
of rows, so the batch changes no bit. They round differently from each other.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import types

from tailrace_kernels.cpu.intrinsics import amx
from tailrace_kernels.cpu.intrinsics.compiler import (
    CompiledFunction,
    call_address,
    ceil_div,
    compile_function,
    routine,
    split_range,
)
from tailrace_kernels.cpu.intrinsics.memory import CACHE_LINE_BYTES, Pointer, at, is_null, prefetch
from tailrace_kernels.cpu.intrinsics.pairs import accumulate_pairs
from tailrace_kernels.cpu.intrinsics.tile import Tile, load_tile, store_tile, zero_tile
from tailrace_kernels.cpu.intrinsics.vector import LANES

COLUMNS = 2 * LANES
"""Two panels."""
BLOCK_ROWS = 2 * amx.MAX_ROWS
"""Rows are best given in multiples of this."""

_VECTOR_ROWS = 8
# AMX's tiles: sums for the upper and the lower rows, times the first and the second panel.
_UPPER_FIRST, _UPPER_SECOND, _LOWER_FIRST, _LOWER_SECOND, _UPPER, _LOWER, _FIRST, _SECOND = range(8)


class Left(NamedTuple):
    pairs: Pointer  # [rows, steps * step_pairs]
    stride: int
    rows: int


class Right(NamedTuple):
    """Each step has two panels [step_pairs, LANES] of pairs."""

    pairs: Pointer
    second_panel: int  # Its distance from the first.
    pair_stride: int
    step_pairs: int  # At most `LANES`.
    steps: int
    step_stride: int
    step_table: Pointer  # int32, in units of `step_stride`. If it is null, steps are in order.


class Sums(NamedTuple):
    floats: Pointer  # [rows, COLUMNS]
    stride: int
    resumes: int  # Whether to add to what is there.


class Upcoming(NamedTuple):
    """Bytes to prefetch, spread over the work."""

    start: Pointer
    size: int


class Unit(NamedTuple):
    address: int
    shape: Pointer  # int64 [1]: what AMX's tiles are set up for. A task begins with 0.


@functools.cache
def compile_for(arithmetic: str) -> CompiledFunction:
    floats, size = types.CPointer(types.float32), types.int64
    record: Any = types.BaseTuple.from_types
    parameters = {
        "left": record([floats, size, size], Left),
        "right": record([floats, *[size] * 5, types.CPointer(types.int32)], Right),
        "sums": record([floats, size, size], Sums),
        "upcoming": record([types.CPointer(types.uint8), size], Upcoming),
        "shape": types.CPointer(size),
    }
    function = {"amx": _with_tiles, "avx512_bf16": _with_vectors}[arithmetic]
    return compile_function(function, parameters, function.__name__)


@routine
def multiply_pairs(unit: Unit, left: Left, right: Right, sums: Sums, upcoming: Upcoming) -> None:
    call_address(unit.address, (left, right, sums, upcoming, unit.shape))


@routine
def _step_at(right: Right, step: int) -> Pointer:
    index = step if is_null(right.step_table) else np.int64(right.step_table[step])
    return at(right.pairs, index * right.step_stride)


@routine
def _prefetch_lines(start: Pointer, lines: int) -> Pointer:
    for line in range(lines):
        prefetch(at(start, line * CACHE_LINE_BYTES))
    return at(start, lines * CACHE_LINE_BYTES)


def _with_tiles(left: Left, right: Right, sums: Sums, upcoming: Upcoming, shape: Pointer) -> None:
    blocks = ceil_div(left.rows, BLOCK_ROWS)
    ahead = upcoming.start
    lines = ceil_div(upcoming.size, CACHE_LINE_BYTES * blocks * right.steps)
    for first in range(0, left.rows, BLOCK_ROWS):
        rows = min(left.rows - first, BLOCK_ROWS)
        _shape_tiles(rows, right.step_pairs, shape)
        has_lower = rows > amx.MAX_ROWS
        upper = at(sums.floats, first * sums.stride)
        lower = at(upper, amx.MAX_ROWS * sums.stride)
        if sums.resumes:
            amx.load(_UPPER_FIRST, upper, sums.stride)
            amx.load(_UPPER_SECOND, at(upper, LANES), sums.stride)
            if has_lower:
                amx.load(_LOWER_FIRST, lower, sums.stride)
                amx.load(_LOWER_SECOND, at(lower, LANES), sums.stride)
        else:
            amx.zero(_UPPER_FIRST)
            amx.zero(_UPPER_SECOND)
            if has_lower:
                amx.zero(_LOWER_FIRST)
                amx.zero(_LOWER_SECOND)
        for step in range(right.steps):
            inputs = at(left.pairs, first * left.stride + step * right.step_pairs)
            panel = _step_at(right, step)
            amx.load_once(_UPPER, inputs, left.stride)
            amx.load(_FIRST, panel, right.pair_stride)
            amx.add_product(_UPPER_FIRST, _UPPER, _FIRST)
            amx.load(_SECOND, at(panel, right.second_panel), right.pair_stride)
            amx.add_product(_UPPER_SECOND, _UPPER, _SECOND)
            if has_lower:
                amx.load_once(_LOWER, at(inputs, amx.MAX_ROWS * left.stride), left.stride)
                amx.add_product(_LOWER_FIRST, _LOWER, _FIRST)
                amx.add_product(_LOWER_SECOND, _LOWER, _SECOND)
            ahead = _prefetch_lines(ahead, lines)
        amx.store(_UPPER_FIRST, upper, sums.stride)
        amx.store(_UPPER_SECOND, at(upper, LANES), sums.stride)
        if has_lower:
            amx.store(_LOWER_FIRST, lower, sums.stride)
            amx.store(_LOWER_SECOND, at(lower, LANES), sums.stride)


@routine
def _shape_tiles(rows: int, pairs: int, shape: Pointer) -> None:
    """Only if their shape changes, since that is slow."""
    wanted = rows * (LANES + 1) + pairs
    if shape[0] != wanted:
        shape[0] = wanted
        upper = min(rows, amx.MAX_ROWS)
        lower, full = rows - upper, np.int64(amx.ROW_WORDS)
        heights = (upper, upper, lower, lower, upper, lower, pairs, pairs)
        amx.configure(heights, (full, full, full, full, pairs, pairs, full, full))


def _with_vectors(left: Left, right: Right, sums: Sums, upcoming: Upcoming, shape: Pointer) -> None:
    tiles = ceil_div(left.rows, _VECTOR_ROWS)
    for tile in range(tiles):
        own, share = split_range(left.rows, tile, tiles), split_range(upcoming.size, tile, tiles)
        operands = _TileOperands(
            left=Left(at(left.pairs, own.start * left.stride), left.stride, len(own)),
            right=right,
            sums=Sums(at(sums.floats, own.start * sums.stride), sums.stride, sums.resumes),
            upcoming=Upcoming(at(upcoming.start, share.start), len(share)),
        )
        # A tile's height must be a constant, for its accumulators to stay in registers.
        if len(own) == 8:
            _multiply_tile(zero_tile(8, 2, LANES), operands)
        elif len(own) == 7:
            _multiply_tile(zero_tile(7, 2, LANES), operands)
        elif len(own) == 6:
            _multiply_tile(zero_tile(6, 2, LANES), operands)
        elif len(own) == 5:
            _multiply_tile(zero_tile(5, 2, LANES), operands)
        elif len(own) == 4:
            _multiply_tile(zero_tile(4, 2, LANES), operands)
        elif len(own) == 3:
            _multiply_tile(zero_tile(3, 2, LANES), operands)
        elif len(own) == 2:
            _multiply_tile(zero_tile(2, 2, LANES), operands)
        else:
            _multiply_tile(zero_tile(1, 2, LANES), operands)


class _TileOperands(NamedTuple):
    left: Left
    right: Right
    sums: Sums
    upcoming: Upcoming


@routine
def _multiply_tile(acc: Tile, operands: _TileOperands) -> None:
    left, right, sums, upcoming = operands
    if sums.resumes:
        acc = load_tile(acc, sums.floats, sums.stride)
    ahead, inputs = upcoming.start, left.pairs
    pace = ceil_div(upcoming.size, right.steps * right.step_pairs)
    for step in range(right.steps):
        panel = _step_at(right, step)
        for _ in range(right.step_pairs):
            prefetch(ahead)
            prefetch(at(ahead, pace // 2))
            acc = accumulate_pairs(acc, inputs, left.stride, panel, right.second_panel)
            ahead, inputs, panel = at(ahead, pace), at(inputs, 1), at(panel, right.pair_stride)
    store_tile(acc, sums.floats, sums.stride, COLUMNS)
