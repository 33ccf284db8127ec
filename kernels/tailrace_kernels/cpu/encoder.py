"""What only encoders need: the layer norm, the exact GELU, and attention without a cache."""

import math
from typing import NamedTuple

import numpy as np

from tailrace_kernels.cpu.intrinsics import vector
from tailrace_kernels.cpu.intrinsics.compiler import ceil_div, routine
from tailrace_kernels.cpu.intrinsics.memory import Pointer, at, on_stack
from tailrace_kernels.cpu.intrinsics.target import HAS_AVX512
from tailrace_kernels.cpu.intrinsics.tile import accumulate, store_tile, zero_tile
from tailrace_kernels.cpu.intrinsics.vector import (
    LANES,
    load,
    multiply,
    multiply_add,
    padded_stride,
    store,
)
from tailrace_kernels.cpu.operation import (
    Floats,
    Ints,
    Rows,
    Split,
    Task,
    row_at,
    share,
    task_kernel,
    unpack,
)
from tailrace_kernels.cpu.pointwise import clear_row, copy_row, dot, scale_row

_TILE_ROWS = 8 if HAS_AVX512 else 6
_TILE_VECTORS = 2 if HAS_AVX512 else 1
_TILE_WIDTH = _TILE_VECTORS * LANES

# Abramowitz and Stegun, 7.1.26: erfc(z) is exp(-z^2) times a polynomial of 1 / (1 + p * z).
_ERFC_SLOPE = 0.3275911 / math.sqrt(2)
_HALF_ERFC_TERMS = tuple(
    term / 2 for term in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
)


class LayerNormArgs(NamedTuple):
    rows: Rows  # [tokens, width]
    update: Rows  # [tokens, width]
    weight: Floats  # [width]
    bias: Floats  # [width]
    out: Rows  # [tokens, width]
    width: int
    eps: float


@task_kernel(Split.BY_TOKENS)
def add_layer_norm(words: Pointer, task: Task) -> None:
    args = unpack(LayerNormArgs, words)
    width = args.width
    for token in share(task, task.tokens):
        row, update = row_at(args.rows, token), row_at(args.update, token)
        out, total = row_at(args.out, token), vector.splat(0.0)
        for index in range(0, width, LANES):
            values = vector.add(load(row, index, width, 0.0), load(update, index, width, 0.0))
            store(out, index, width, values)
            total = vector.add(total, values)
        mean = vector.lane_sum(total) / width
        for index in range(0, width, LANES):
            store(out, index, width, vector.subtract(load(out, index, width, 0.0), mean))
        factor = 1.0 / np.sqrt(dot(out, out, width) / width + args.eps)
        for index in range(0, width, LANES):
            values = multiply(load(out, index, width, 0.0), factor)
            weight, bias = load(args.weight, index, width, 0.0), load(args.bias, index, width, 0.0)
            store(out, index, width, multiply_add(values, weight, bias))


class GeluArgs(NamedTuple):
    rows: Rows  # [tokens, width]
    width: int


@task_kernel(Split.BY_TOKENS)
def gelu(words: Pointer, task: Task) -> None:
    """`max(x, 0) - |x| * erfc(|x| / sqrt(2)) / 2`"""
    args = unpack(GeluArgs, words)
    for token in share(task, task.tokens):
        row = row_at(args.rows, token)
        for index in range(0, args.width, LANES):
            x = load(row, index, args.width, 0.0)
            size = vector.maximum(multiply(x, -1.0), x)
            t = vector.divide(1.0, multiply_add(size, _ERFC_SLOPE, 1.0))
            series = vector.splat(_HALF_ERFC_TERMS[0])
            for term in _HALF_ERFC_TERMS[1:]:
                series = multiply_add(series, t, term)
            tail = multiply(multiply(series, t), vector.exp(multiply(multiply(x, x), -0.5)))
            result = vector.subtract(vector.maximum(0.0, x), multiply(size, tail))
            store(row, index, args.width, result)


class WholeAttentionArgs(NamedTuple):
    qkv: Rows  # [tokens, 3 * heads * head_size]
    starts: Ints  # [sequences + 1]
    out: Rows  # [tokens, heads * head_size]
    scratch: Rows  # [threads, scratch_floats]
    heads: int
    head_size: int


class _Head(NamedTuple):
    """One head of one sequence, copied to scratch. Both sizes are padded to whole tiles."""

    keys: Pointer  # [size, length]
    values: Pointer  # [length, size]
    queries: Pointer  # [_TILE_ROWS, size], and then their outputs
    scores: Pointer  # [_TILE_ROWS, length]
    size: int
    length: int


def scratch_floats(head_size: int, longest: int) -> int:
    size, length = head_size + _TILE_WIDTH, longest + 2 * _TILE_WIDTH
    return 2 * size * length + _TILE_ROWS * (size + length)


@task_kernel(Split.BY_PIECES)
def attend_whole(words: Pointer, task: Task) -> None:
    args = unpack(WholeAttentionArgs, words)
    row_sums = on_stack(_TILE_ROWS, np.float32)
    scale = 1.0 / math.sqrt(args.head_size)
    sequences = 0  # Not an argument, which a recorded pass would fix.
    while args.starts[sequences] < task.tokens:
        sequences += 1
    for piece in share(task, sequences * args.heads):
        sequence, head_index = divmod(piece, args.heads)
        first, stop = args.starts[sequence], args.starts[sequence + 1]
        column = head_index * args.head_size
        head = _copy_head(args, first, stop, column, row_at(args.scratch, task.thread))
        for start in range(first, stop, _TILE_ROWS):
            for row in range(_TILE_ROWS):
                query = at(row_at(args.qkv, min(start + row, stop - 1)), column)
                scale_row(query, args.head_size, scale, at(head.queries, row * head.size))
            _attend_tile(head, args.head_size, stop - first, row_sums)
            for row in range(min(_TILE_ROWS, stop - start)):
                out = at(row_at(args.out, start + row), column)
                scale_row(at(head.queries, row * head.size), args.head_size, 1 / row_sums[row], out)


@routine
def _copy_head(
    args: WholeAttentionArgs, first: int, stop: int, column: int, scratch: Pointer
) -> _Head:
    size = ceil_div(args.head_size, _TILE_WIDTH) * _TILE_WIDTH
    length = padded_stride(ceil_div(stop - first, _TILE_WIDTH) * _TILE_WIDTH)
    values, queries = at(scratch, size * length), at(scratch, 2 * size * length)
    width = args.heads * args.head_size
    for index in range(args.head_size):
        clear_row(at(scratch, index * length + stop - first), length - (stop - first))
    for position in range(stop - first):
        key = at(row_at(args.qkv, first + position), width + column)
        for index in range(args.head_size):
            scratch[index * length + position] = key[index]
        copy_row(at(key, width), args.head_size, at(values, position * size))
        clear_row(at(values, position * size + args.head_size), size - args.head_size)
    return _Head(scratch, values, queries, at(queries, _TILE_ROWS * size), size, length)


@routine
def _attend_tile(head: _Head, head_size: int, length: int, row_sums: Pointer) -> None:
    for position in range(0, length, _TILE_WIDTH):
        acc = zero_tile(_TILE_ROWS, _TILE_VECTORS, LANES)
        for index in range(head_size):
            keys = at(head.keys, index * head.length + position)
            acc = accumulate(acc, at(head.queries, index), head.size, keys, LANES)
        store_tile(acc, at(head.scores, position), head.length, _TILE_WIDTH)
    for row in range(_TILE_ROWS):
        scores = at(head.scores, row * head.length)
        row_max = vector.reduce_max(scores, length)
        row_sums[row] = vector.exp_and_sum(scores, length, row_max, 1.0, scores)
    for column in range(0, head_size, _TILE_WIDTH):
        acc = zero_tile(_TILE_ROWS, _TILE_VECTORS, LANES)
        for position in range(length):
            values = at(head.values, position * head.size + column)
            acc = accumulate(acc, at(head.scores, position), head.length, values, LANES)
        store_tile(acc, at(head.queries, column), head.size, _TILE_WIDTH)
