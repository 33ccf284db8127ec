"""Matmuls in bfloat16 arithmetic. Their inputs are pairs, and a strip is [pairs, STRIP_WIDTH].

A narrow weight keeps its own layout. Each chunk of a strip is widened to such pairs, scales
included, in the first cache, and then serves all rows of the band.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.cpu.dot_products import Left, Right, Sums, Unit, Upcoming, multiply_pairs
from tailrace_kernels.cpu.intrinsics.code_pairs import (
    accumulate_block,
    accumulate_block_apart,
    load_group,
    sums_apart,
    widen_block,
)
from tailrace_kernels.cpu.intrinsics.codes import BLOCK_FEATURES, Layout, LayoutType, part_bytes
from tailrace_kernels.cpu.intrinsics.compiler import CompiledFunction, ceil_div, routine
from tailrace_kernels.cpu.intrinsics.memory import (
    CACHE_LINE_BYTES,
    DType,
    Pointer,
    as_bytes,
    at,
    cast_pointer,
    numba_dtype,
    on_stack,
    pointer_to,
    prefetch,
)
from tailrace_kernels.cpu.intrinsics.pairs import STEP_INPUTS, add_both_rows, split_pairs
from tailrace_kernels.cpu.intrinsics.tile import store_tile, zero_tile
from tailrace_kernels.cpu.intrinsics.vector import LANES
from tailrace_kernels.cpu.matmul.strips import MAX_BAND_ROWS, STRIP_WIDTH, Product, compile_matmul
from tailrace_kernels.cpu.pointwise import clear_row, copy_row

_STEP_WORDS = LANES * STRIP_WIDTH
_STEP_BLOCKS = STEP_INPUTS // BLOCK_FEATURES
_CHUNK_INPUTS = 576  # A strip's weights for so many stay in a first cache of 48 KiB.
_CHUNK_WORDS = _CHUNK_INPUTS // 2 * STRIP_WIDTH
_EDGE_FLOATS = MAX_BAND_ROWS * STRIP_WIDTH
_NARROW_PREFETCH_BYTES = 6144


def strip_bytes(in_features: int) -> int:
    return STRIP_WIDTH * (in_features + -in_features % STEP_INPUTS) * torch.bfloat16.itemsize


def pack(weight: Tensor, strips: Tensor) -> None:
    """Write `weight` [out_features, in_features] to uint8 `strips` [strips, `strip_bytes`]."""
    out_features, in_features = weight.shape
    padding = (0, -in_features % STEP_INPUTS, 0, -out_features % STRIP_WIDTH)
    padded = functional.pad(weight, padding) if any(padding) else weight
    pairs = padded.bfloat16().contiguous().view(torch.int32).view(len(strips), STRIP_WIDTH, -1)
    strips.view(torch.int32).view(len(strips), -1, STRIP_WIDTH).copy_(pairs.mT)


@functools.cache
def compile_for(layout: Layout | None, arithmetic: str) -> CompiledFunction:
    if layout is None:
        return compile_matmul(_pair_matmul, numba_dtype(torch.float32), "words")
    name = f"{layout.name}_{arithmetic}"
    return compile_matmul(_widening_matmul, LayoutType(layout, arithmetic == "amx"), name)


def _pair_matmul(product: Product, layout: DType) -> None:
    unit, edge = Unit(product.dot_products, on_stack(1, np.int64)), on_stack(_EDGE_FLOATS, layout)
    unit.shape[0] = 0
    all_steps = ceil_div(product.band.in_features, STEP_INPUTS)
    most_steps = ceil_div(all_steps, ceil_div(all_steps, _CHUNK_INPUTS // STEP_INPUTS))
    for column in range(0, product.columns, STRIP_WIDTH):
        strip = at(product.strips, column // STRIP_WIDTH * product.strip_bytes)
        for step in range(0, all_steps, most_steps):
            steps, first = min(all_steps - step, most_steps), step * STEP_INPUTS
            chunk = at(cast_pointer(strip, layout), step * _STEP_WORDS)
            ahead = as_bytes(at(chunk, most_steps * _STEP_WORDS))
            following = Upcoming(ahead, 4 * steps * _STEP_WORDS)
            _multiply_chunk(unit, product, column, first, chunk, steps, edge, following)


def _widening_matmul(product: Product, layout: Any) -> None:
    unit = Unit(product.dot_products, on_stack(1, np.int64))
    unit.shape[0] = 0
    edge, chunk = on_stack(_EDGE_FLOATS, np.float32), on_stack(_CHUNK_WORDS, np.float32)
    in_features = product.band.in_features
    for column in range(0, product.columns, STRIP_WIDTH):
        strip = at(product.strips, column // STRIP_WIDTH * product.strip_bytes)
        if product.band.rows == 1:
            _multiply_row(product, strip, column, layout)
            continue
        for first in range(0, in_features, _CHUNK_INPUTS):
            count = min(in_features - first, _CHUNK_INPUTS)
            _widen(strip, product.group_size, first, count, chunk, layout)
            steps, nothing = ceil_div(count, STEP_INPUTS), Upcoming(strip, 0)
            _multiply_chunk(unit, product, column, first, chunk, steps, edge, nothing)


@routine
def _multiply_row(product: Product, strip: Pointer, column: int, layout: Any) -> None:
    """In vector registers, since a trip through memory would take longer than reading the codes.

    For AMX it adds as Intel specifies: a step's even and odd products apart, and then both sums.
    """
    row_scale_bytes, header_bytes, block_bytes = part_bytes(layout)
    blocks = ceil_div(product.band.in_features, BLOCK_FEATURES)
    floats = on_stack(STEP_INPUTS, np.float32)
    group_blocks = ceil_div(product.group_size, BLOCK_FEATURES)
    block, left_in_group = at(strip, row_scale_bytes), 0
    factors = load_group(strip, block, layout)
    acc = zero_tile(1, 1, STRIP_WIDTH)
    for first in range(0, blocks, _STEP_BLOCKS):
        pairs = at(product.band.inputs, first * BLOCK_FEATURES // 2)
        split_pairs(pairs, floats)
        apart = zero_tile(2, 1, STRIP_WIDTH)
        for index in range(min(blocks - first, _STEP_BLOCKS)):
            if not left_in_group:
                prefetch(at(block, _NARROW_PREFETCH_BYTES))
                factors = load_group(strip, block, layout)
                block, left_in_group = at(block, header_bytes), group_blocks
            for line in range(0, block_bytes, CACHE_LINE_BYTES):
                prefetch(at(block, _NARROW_PREFETCH_BYTES + line))
            pair = index * BLOCK_FEATURES // 2
            if sums_apart(layout):
                apart = accumulate_block_apart(apart, at(floats, pair), block, factors, layout)
            else:
                acc = accumulate_block(acc, at(pairs, pair), block, factors, layout)
            block, left_in_group = at(block, block_bytes), left_in_group - 1
        if sums_apart(layout):
            acc = add_both_rows(acc, apart)
    store_tile(acc, at(product.out, column), 0, product.columns - column)


@routine
def _widen(
    strip: Pointer, group_size: int, first: int, count: int, out: Pointer, layout: Any
) -> None:
    """`count` inputs from `first` on, and then zeros up to a whole step."""
    row_scale_bytes, header_bytes, block_bytes = part_bytes(layout)
    group_blocks = ceil_div(group_size, BLOCK_FEATURES)
    group, skipped = divmod(first // BLOCK_FEATURES, group_blocks)
    header = at(strip, row_scale_bytes + group * (header_bytes + group_blocks * block_bytes))
    blocks = left = ceil_div(count, BLOCK_FEATURES)
    while left:
        factors = load_group(strip, header, layout)
        block = at(header, header_bytes + skipped * block_bytes)
        own = min(group_blocks - skipped, left)
        prefetch(at(header, _NARROW_PREFETCH_BYTES))
        for _ in range(own):
            for line in range(0, block_bytes, CACHE_LINE_BYTES):
                prefetch(at(block, _NARROW_PREFETCH_BYTES + line))
            widen_block(block, factors, out, layout)
            block, out = at(block, block_bytes), at(out, BLOCK_FEATURES // 2 * STRIP_WIDTH)
        header, skipped, left = block, 0, left - own
    clear_row(out, -blocks * BLOCK_FEATURES % STEP_INPUTS // 2 * STRIP_WIDTH)


@routine
def _multiply_chunk(
    unit: Unit,
    product: Product,
    column: int,
    first: int,
    chunk: Pointer,
    steps: int,
    edge: Pointer,
    upcoming: Upcoming,
) -> None:
    """The inputs from `first` on. A last strip with too few outputs is summed in `edge`."""
    band, columns, out = product.band, product.columns - column, at(product.out, column)
    left = Left(at(band.inputs, first // 2), band.stride, band.rows)
    right = Right(chunk, LANES, STRIP_WIDTH, LANES, steps, _STEP_WORDS, pointer_to(0, np.int32))
    if columns >= STRIP_WIDTH:
        multiply_pairs(unit, left, right, Sums(out, product.out_stride, first), upcoming)
        return
    multiply_pairs(unit, left, right, Sums(edge, STRIP_WIDTH, first), upcoming)
    for row in range(band.rows):
        copy_row(at(edge, row * STRIP_WIDTH), columns, at(out, row * product.out_stride))
