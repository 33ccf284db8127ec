"""The tilings of matmuls with narrow weights, and when torch multiplies instead."""

from itertools import product
from typing import NamedTuple

import torch

from tailrace_kernels.gpu import fp8
from tailrace_kernels.gpu.card import Card
from tailrace_kernels.gpu.compiler import ceil_div
from tailrace_kernels.gpu.matmul_tilings import BUCKETS, CUBLAS, MatmulCase, MatmulTiling
from tailrace_kernels.gpu.packing import Layout
from tailrace_kernels.gpu.tilings import Key, Tilings
from tailrace_kernels.linear import LinearShape

MAX_SPLIT_TOKENS = 512

_SEGMENT_MULTIPLE = 256  # Every `block_k` divides it. Changing it changes bits.
_MIN_SEGMENT = 512
_MAX_SPLITS = 8
_SMALL_PROGRAMS_PER_SM = 3  # One of 4 warps cannot both widen and keep enough loads in flight.
_MAX_STAGES = 5
_MAX_ACCUMULATORS = 128  # For each thread.
_MAX_TRITON_FP8_TOKENS = 64
_MAX_WIDENED_BYTES = 2**30
_TILES = ((256, 128), (128, 128), (128, 64), (64, 128), (64, 64), (32, 64), (16, 64))
"""Tokens, and rows of the weight. More tokens come first, since they share the widening."""


class QuantizedCase(NamedTuple):
    """All that a tiling is chosen by."""

    matmul: MatmulCase
    card: Card
    may_split: bool = True

    @property
    def layout(self) -> Layout:
        return Layout.of(self.matmul.shape, self.matmul.dtype, self.card)

    @property
    def key(self) -> Key:
        return *self.matmul.key, self.layout.name

    @property
    def segments(self) -> int:
        """Under `batch_invariant`, every tiling sums in the parts that suit the smallest batch."""
        if not (self.matmul.batch_invariant and self.may_split):
            return 1
        return self.filling_splits(BUCKETS[0], *_TILES[-1])

    @property
    def allows_torch(self) -> bool:
        """cuBLAS on a widened copy, or with FP8 inputs the scaled matmul, within its limits."""
        shape, dtype, _, batch_invariant = self.matmul
        if batch_invariant:
            return False
        if not self.layout.has_fp8_inputs:
            size = self.matmul.weight_rows(shape.outputs) * shape.inputs * dtype.itemsize
            return size <= _MAX_WIDENED_BYTES
        has_block_scales = self.card.capability == 90 and self.card.cuda_version >= (12, 9)
        has_scales = has_block_scales or not self.layout.group_size
        return has_scales and dtype == torch.bfloat16 and shape.outputs % 16 == 0

    def programs(self, tokens: int, block_m: int, rows: int) -> int:
        weight_rows = self.matmul.weight_rows(self.matmul.shape.outputs)
        return ceil_div(tokens, block_m) * ceil_div(weight_rows, rows)

    def filling_splits(self, tokens: int, block_m: int, rows: int) -> int:
        wanted = self.card.num_sms * (_SMALL_PROGRAMS_PER_SM if block_m <= 32 else 1)
        most = min(self.matmul.shape.inputs // _MIN_SEGMENT, _MAX_SPLITS)
        return max(min(wanted // self.programs(tokens, block_m, rows), most), 1)

    def allows(self, tiling: MatmulTiling) -> bool:
        if tiling == CUBLAS:
            return self.allows_torch
        if tiling.splits == 1:
            return True
        keeps_bits = tiling.splits == self.segments or not self.matmul.batch_invariant
        return self.may_split and keeps_bits and self.matmul.tokens <= MAX_SPLIT_TOKENS


def segment_inputs(inputs: int, segments: int) -> int:
    return _SEGMENT_MULTIPLE * ceil_div(inputs, segments * _SEGMENT_MULTIPLE)


def default_tiling(case: QuantizedCase) -> MatmulTiling:
    """Unmeasured, torch takes the batches in which arithmetic, and not reading, takes the time."""
    most = _MAX_TRITON_FP8_TOKENS if case.layout.has_fp8_inputs else BUCKETS[-2]
    return CUBLAS if case.allows_torch and case.matmul.tokens > most else _own_tiling(case)


def _own_tiling(case: QuantizedCase) -> MatmulTiling:
    """The largest tile that fills the GPU, or else a small one with the inputs split."""
    tokens = case.matmul.tokens
    if not case.matmul.suits_large_tiles:
        block_n = 16 if case.matmul.shape.gated else 32
        tiling = MatmulTiling(16, block_n, block_k=64, num_warps=4, num_stages=2)
        return _with_splits(case, tiling, case.filling_splits(tokens, *_TILES[-1]))
    tiles = [tile for tile in _tiles(case) if tile[0] >= min(tokens, 64)] or _tiles(case)[:1]
    filling = (each for each in tiles if case.programs(tokens, *each) >= 0.75 * case.card.num_sms)
    block_m, rows = next(filling, tiles[-1])
    tiling = _pipelined(case, block_m, rows, _block_k(case, block_m))
    return _with_splits(case, tiling, case.filling_splits(tokens, block_m, rows))


def _with_splits(case: QuantizedCase, tiling: MatmulTiling, splits: int) -> MatmulTiling:
    if splits > 1 and case.matmul.batch_invariant:
        splits = case.segments
    split = tiling._replace(splits=splits)
    return split if case.allows(split) else tiling


def _block_k(case: QuantizedCase, block_m: int) -> int:
    return fp8.BLOCK if case.layout.has_fp8_inputs or block_m <= 32 else 64


def _tiles(case: QuantizedCase) -> list[tuple[int, int]]:
    """Those that the batch fills, and that have room in registers and in shared memory."""
    accumulators = 1 + case.layout.has_fp8_inputs + (case.segments > 1)
    most_tokens = 2 * _MAX_ACCUMULATORS // accumulators  # A warp has 16 rows.
    if case.card.capability != 90:
        most_tokens //= 2  # `mma.sync` takes the tokens from registers too.
    if case.matmul.shape.outputs % 16:
        most_tokens = min(most_tokens, 64)  # Each output then needs its own address.
    if case.layout.has_fp8_inputs and not case.may_split:
        most_tokens = min(most_tokens, 64)  # An expert's gathered rows take more registers.
    return [
        (block_m, rows)
        for block_m, rows in _TILES
        if block_m <= min(case.matmul.tokens, most_tokens)
        and _pipelined(case, block_m, rows, _block_k(case, block_m)).num_stages >= 3
    ]


def _pipelined(case: QuantizedCase, block_m: int, rows: int, block_k: int) -> MatmulTiling:
    """Smaller tiles leave room for more programs on a multiprocessor."""
    layout = case.layout
    input_bytes = 1 if layout.has_fp8_inputs else case.matmul.dtype.itemsize
    scale_bytes = 4 * (block_m + rows * ceil_div(block_k, layout.group_size or block_k))
    stage_bytes = block_k * (block_m * input_bytes + rows * layout.bits // 8) + scale_bytes
    # Blackwell passes the widened tile through shared memory too.
    room = case.card.shared_bytes - 1024 - 2 * rows * block_k
    programs = _SMALL_PROGRAMS_PER_SM if block_m <= 32 else 128 // rows
    stages = min(max(room // programs // stage_bytes, 3), room // stage_bytes, _MAX_STAGES)
    block_n = rows // 2 if case.matmul.shape.gated else rows
    return MatmulTiling(block_m, block_n, block_k, num_warps=rows // 16, num_stages=stages)


def candidate_tilings(case: QuantizedCase) -> list[MatmulTiling]:
    """The default first."""
    tokens, candidates = case.matmul.tokens, [default_tiling(case), _own_tiling(case), CUBLAS]
    tiles = [*_tiles(case), (16, 128), (32, 128)] if case.matmul.suits_large_tiles else []
    for (block_m, rows), factor in product(tiles, (1,) if case.layout.has_fp8_inputs else (1, 2)):
        tiling = _pipelined(case, block_m, rows, factor * _block_k(case, block_m))
        if min(tokens // 2, 128) <= block_m <= tokens and tiling.num_stages >= 3:
            splits = case.filling_splits(tokens, block_m, rows)
            counts = 1, ceil_div(splits, 2), splits
            candidates += (_with_splits(case, tiling, count) for count in counts)
    return [tiling for tiling in dict.fromkeys(candidates) if case.allows(tiling)]


def cases_by_bucket(
    shape: LinearShape, dtype: torch.dtype, batch_invariant: bool, card: Card
) -> list[QuantizedCase]:
    return [QuantizedCase(MatmulCase(shape, dtype, n, batch_invariant), card) for n in BUCKETS]


def choose_tiling(case: QuantizedCase, tilings: Tilings) -> MatmulTiling:
    """The table's, unless it would change a bit under `batch_invariant`, or cannot run here."""
    default = default_tiling(case)
    tiling = tilings.choose("quantized_matmul", case.key, default)
    return tiling if case.allows(tiling) else default
