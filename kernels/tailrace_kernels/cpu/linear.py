"""Matmul and embedding lookup on a packed weight.

The input rows are split into bands, and a piece of a matmul is one band times one strip.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tailrace_kernels.cpu import float_matmul
from tailrace_kernels.cpu.intrinsics.compiler import ceil_div, routine, split_range
from tailrace_kernels.cpu.intrinsics.memory import (
    DType,
    Pointer,
    at,
    load_float,
    pointer_to,
)
from tailrace_kernels.cpu.intrinsics.target import PANEL
from tailrace_kernels.cpu.operation import (
    Address,
    Executor,
    Floats,
    Ints,
    Rows,
    Split,
    Task,
    row_at,
    row_stride,
    share,
    task_kernel,
    unpack,
)
from tailrace_kernels.cpu.packed_weight import PackedWeight
from tailrace_kernels.cpu.strips import (
    BAND_ROWS,
    STRIP_WIDTH,
    Band,
    Strips,
    bands_of,
    multiply_strips,
    strip_at,
    strips_of,
)
from tailrace_kernels.weight import LinearWeight

_MULTIPLY_ADDS_PER_TASK = 2**24  # Large matmuls are split finer, for threads of unequal speed.
_MEMORY_BOUND_ROWS = 8  # Reading a weight takes about as long as this many multiply-adds with it.


class MatmulArgs(NamedTuple):
    rows: Rows  # [tokens, in_features]
    weight: Strips
    out: Floats  # [tokens, out_features]
    in_features: int
    out_features: int


class LookupArgs(NamedTuple):
    ids: Ints  # [tokens]
    panels: Address
    out: Floats  # [tokens, in_features]
    in_features: int
    interleave: int


class PackedMatrix:
    def __init__(self, weight: LinearWeight, dtype: torch.dtype, executor: Executor) -> None:
        self._out_features, self._in_features = weight.shape
        self._dtype = dtype
        self._executor = executor
        self._weight = PackedWeight(weight, dtype)
        self._is_in_floats = isinstance(weight, Tensor)

    def matmul(self, rows: Tensor) -> Tensor:
        tokens, in_features = rows.shape
        out = self._executor.output(tokens, self._out_features)
        args = MatmulArgs(
            rows=rows,
            weight=self._weight.strips,
            out=out,
            in_features=in_features,
            out_features=self._out_features,
        )
        self._executor.submit(_matmul, args)
        return out

    def lookup(self, ids: Tensor) -> Tensor:
        assert self._is_in_floats
        out = self._executor.output(ids.shape[0], self._in_features)
        args = LookupArgs(
            ids=ids.int().contiguous(),
            panels=self._weight.data,
            out=out,
            in_features=self._in_features,
            interleave=float_matmul.interleave(self._dtype),
        )
        self._executor.submit(_lookup, args, self._dtype)
        return out


@task_kernel(Split.BY_TOKENS)
def _lookup(words: Pointer, task: Task, dtype: DType) -> None:
    args = unpack(LookupArgs, words)
    for token in share(task, task.tokens):
        panel, output = divmod(args.ids[token], PANEL)
        half, lane = divmod(output, PANEL // args.interleave)
        start = panel * args.in_features * PANEL + lane * args.interleave + half
        weights = at(pointer_to(args.panels, dtype), start)
        out = at(args.out, token * args.in_features)
        for k in range(args.in_features):
            out[k] = load_float(at(weights, k * PANEL))


@routine
def count_tasks(args: MatmulArgs, rows: int, threads: int) -> int:
    cost = max(rows, _MEMORY_BOUND_ROWS) * args.in_features * args.out_features
    tasks_per_thread = 1 + cost // (_MULTIPLY_ADDS_PER_TASK * threads)
    pieces = ceil_div(rows, BAND_ROWS) * ceil_div(args.out_features, STRIP_WIDTH)
    return min(tasks_per_thread * threads, pieces)


@routine
def first_weights(args: MatmulArgs, rows: int, task: int, tasks: int) -> Pointer:
    """A pointer to the first bytes of the weight that a task will read."""
    strips = ceil_div(args.out_features, STRIP_WIDTH)
    first_piece = split_range(ceil_div(rows, BAND_ROWS) * strips, task, tasks).start
    return strip_at(args.weight, first_piece % strips)


@task_kernel(Split.MATMUL)
def _matmul(words: Pointer, task: Task) -> None:
    args = unpack(MatmulArgs, words)
    out_features = args.out_features
    bands = ceil_div(task.tokens, BAND_ROWS)
    strips = ceil_div(out_features, STRIP_WIDTH)
    pieces = share(task, bands * strips)
    for index in bands_of(pieces, strips):
        rows = split_range(task.tokens, index, bands)
        inputs = row_at(args.rows, rows.start)
        band = Band(inputs, row_stride(args.rows), len(rows), args.in_features)
        own = strips_of(pieces, strips, index)
        column = own.start * STRIP_WIDTH
        columns = min(own.stop * STRIP_WIDTH, out_features) - column
        out = at(args.out, rows.start * out_features + column)
        multiply_strips(args.weight, own.start, band, out, out_features, columns)
