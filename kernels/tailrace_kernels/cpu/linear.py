"""Matmul and embedding lookup on a packed weight.

The input rows are split into bands, and a piece of a matmul is one band times one strip.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tailrace_kernels.cpu.dot_products import BLOCK_ROWS
from tailrace_kernels.cpu.intrinsics.compiler import ceil_div, routine, split_range
from tailrace_kernels.cpu.intrinsics.memory import (
    DType,
    Pointer,
    at,
    load_float,
    pointer_to,
)
from tailrace_kernels.cpu.intrinsics.pairs import STEP_INPUTS
from tailrace_kernels.cpu.intrinsics.target import PANEL
from tailrace_kernels.cpu.matmul import float_matmul
from tailrace_kernels.cpu.matmul.gated import PRODUCTS_WIDTH, Gating, multiply_gated
from tailrace_kernels.cpu.matmul.packed_weight import PackedWeight
from tailrace_kernels.cpu.matmul.rounding import as_pairs
from tailrace_kernels.cpu.matmul.strips import (
    BAND_ROWS,
    MAX_BAND_ROWS,
    STRIP_WIDTH,
    Band,
    Strips,
    bands_of,
    multiply_strips,
    strip_at,
    strips_of,
)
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
from tailrace_kernels.cpu.pointwise import add_bias
from tailrace_kernels.linear import SILU, Epilogue, LinearShape
from tailrace_kernels.weight import LinearWeight

_MULTIPLY_ADDS_PER_TASK = 2**24  # Large matmuls are split finer, for threads of unequal speed.
_PAIRS_SPEED = 4  # bfloat16 arithmetic does about so many times as much in that time.
_PAIRS_BAND_BYTES = 2**19  # A band of pairs stays in the second cache.
_MEMORY_BOUND_ROWS = 8  # Reading a weight takes about as long as this many multiply-adds with it.


class MatmulArgs(NamedTuple):
    rows: Rows  # [tokens, in_features], or their pairs
    weight: Strips
    out: Floats  # [tokens, out_features]
    in_features: int
    out_features: int
    band_rows: int
    gating: Gating  # Of no units, if the layer is not gated.
    scratch: Rows  # [threads, band_rows * PRODUCTS_WIDTH]


class LookupArgs(NamedTuple):
    ids: Ints  # [tokens]
    panels: Address
    out: Floats  # [tokens, in_features]
    in_features: int
    interleave: int  # 0 for a weight in pairs.


class CpuLinear:
    def __init__(
        self,
        weight: LinearWeight,
        epilogue: Epilogue,
        dtype: torch.dtype,
        arithmetic: str,
        executor: Executor,
    ) -> None:
        self._shape = shape = LinearShape.of(weight, epilogue)
        self._dtype = dtype
        self._executor = executor
        self._weight = PackedWeight(weight, dtype, arithmetic, shape.gated)
        self._bias, activation = epilogue.copied_to(torch.device("cpu"), torch.float32)
        self._gating = Gating.of(None, SILU, units=0)
        if activation:
            self._bias, self._gating = None, Gating.of(self._bias, activation, shape.outputs)
        self._band_rows = BAND_ROWS
        if self._weight.takes_pairs:
            fitting = _PAIRS_BAND_BYTES // (2 * shape.inputs) // BLOCK_ROWS * BLOCK_ROWS
            self._band_rows = min(max(fitting, 2 * BLOCK_ROWS), MAX_BAND_ROWS)

    def __call__(self, rows: Tensor) -> Tensor:
        executor, shape = self._executor, self._shape
        out = executor.output(len(rows), shape.outputs)
        args = MatmulArgs(
            rows=as_pairs(rows, shape.inputs, executor) if self._weight.takes_pairs else rows,
            weight=self._weight.strips,
            out=out,
            in_features=shape.inputs,
            out_features=shape.outputs,
            band_rows=self._band_rows,
            gating=self._gating,
            scratch=executor.scratch(self._band_rows * PRODUCTS_WIDTH),
        )
        executor.submit(_matmul, args)
        if self._bias is not None:
            add_bias(out, self._bias, executor)
        return out

    def lookup(self, ids: Tensor) -> Tensor:
        assert self._shape.format is None and not self._shape.gated
        out = self._executor.output(ids.shape[0], self._shape.inputs)
        args = LookupArgs(
            ids=ids.int().contiguous(),
            panels=self._weight.data,
            out=out,
            in_features=self._shape.inputs,
            interleave=0 if self._weight.takes_pairs else float_matmul.interleave(self._dtype),
        )
        self._executor.submit(_lookup, args, self._dtype)
        return out


@task_kernel(Split.BY_TOKENS)
def _lookup(words: Pointer, task: Task, dtype: DType) -> None:
    args = unpack(LookupArgs, words)
    for token in share(task, task.tokens):
        out = at(args.out, token * args.in_features)
        if args.interleave:
            panel, output = divmod(args.ids[token], PANEL)
            half, lane = divmod(output, PANEL // args.interleave)
            start = panel * args.in_features * PANEL + lane * args.interleave + half
            weights = at(pointer_to(args.panels, dtype), start)
            for k in range(args.in_features):
                out[k] = load_float(at(weights, k * PANEL))
        else:
            strip, output = divmod(args.ids[token], STRIP_WIDTH)
            padded = ceil_div(args.in_features, STEP_INPUTS) * STEP_INPUTS
            weights = at(pointer_to(args.panels, dtype), strip * padded * STRIP_WIDTH + 2 * output)
            for k in range(args.in_features):
                out[k] = load_float(at(weights, (k - k % 2) * STRIP_WIDTH + k % 2))


@routine
def _count_pieces(args: MatmulArgs, rows: int) -> tuple[int, int]:
    """The bands, and the pieces of each: strips, or in a gated layer pairs of strips."""
    return ceil_div(rows, args.band_rows), ceil_div(args.out_features, STRIP_WIDTH)


@routine
def count_tasks(args: MatmulArgs, rows: int, threads: int) -> int:
    weights = args.in_features * (args.out_features + args.gating.units)
    cost = max(rows // _PAIRS_SPEED if args.weight.dot_products else rows, _MEMORY_BOUND_ROWS)
    tasks_per_thread = 1 + cost * weights // (_MULTIPLY_ADDS_PER_TASK * threads)
    bands, pieces = _count_pieces(args, rows)
    return min(tasks_per_thread * threads, bands * pieces)


@routine
def first_weights(args: MatmulArgs, rows: int, task: int, tasks: int) -> Pointer:
    """A pointer to the first bytes of the weight that a task will read."""
    bands, pieces = _count_pieces(args, rows)
    first = split_range(bands * pieces, task, tasks).start % pieces
    return strip_at(args.weight, 2 * first if args.gating.units else first)


@task_kernel(Split.MATMUL)
def _matmul(words: Pointer, task: Task) -> None:
    args = unpack(MatmulArgs, words)
    out_features = args.out_features
    bands, strips = _count_pieces(args, task.tokens)
    pieces = share(task, bands * strips)
    unit = BLOCK_ROWS if args.weight.dot_products else 1
    for index in bands_of(pieces, strips):
        units = split_range(ceil_div(task.tokens, unit), index, bands)
        first = units.start * unit
        rows = min(units.stop * unit, task.tokens) - first
        band = Band(row_at(args.rows, first), row_stride(args.rows), rows, args.in_features)
        own, out = strips_of(pieces, strips, index), at(args.out, first * out_features)
        if args.gating.units:
            products = row_at(args.scratch, task.thread)
            multiply_gated(args.weight, args.gating, 0, own, band, products, out, out_features)
        else:
            column = own.start * STRIP_WIDTH
            columns = min(own.stop * STRIP_WIDTH, out_features) - column
            multiply_strips(args.weight, own.start, band, at(out, column), out_features, columns)
