"""A mixture of experts. A step's choices are grouped by expert, so one read of it serves them all.

A piece is one band of an expert's choices times one strip of its weight. The tile is the dense
matmul's, so a result does not depend on the band. A token's experts are added by their rank.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace_kernels.cpu.intrinsics.compiler import ceil_div
from tailrace_kernels.cpu.intrinsics.memory import Pointer, at, is_null
from tailrace_kernels.cpu.intrinsics.vector import (
    LANES,
    load,
    multiply_add,
    padded_stride,
    splat,
    store,
)
from tailrace_kernels.cpu.matmul.gated import PRODUCTS_WIDTH, Gating, multiply_gated
from tailrace_kernels.cpu.matmul.packed_weight import PackedWeight
from tailrace_kernels.cpu.matmul.rounding import as_pairs, pairs_stride
from tailrace_kernels.cpu.matmul.strips import (
    BAND_ROWS,
    STRIP_WIDTH,
    Band,
    Strips,
    bands_of,
    multiply_strips,
    strips_of,
)
from tailrace_kernels.cpu.operation import (
    Executor,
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
from tailrace_kernels.cpu.pointwise import add_row, copy_row
from tailrace_kernels.cpu.routing import (
    Grouping,
    RouteArgs,
    count_bands,
    group_by_expert,
    locate_band,
    route,
)
from tailrace_kernels.experts import ExpertWeights, Routing
from tailrace_kernels.linear import Activation, Linear


class _GateUpArgs(NamedTuple):
    rows: Rows  # [tokens, hidden], or their pairs
    grouping: Grouping
    weight: Strips  # [experts, pairs of strips, ...]
    gating: Gating
    out: Floats  # [slots, out_stride]
    scratch: Rows  # [threads, BAND_ROWS * (PRODUCTS_WIDTH + gathered_stride)]
    hidden: int
    row_words: int
    gathered_stride: int
    out_stride: int


class _DownArgs(NamedTuple):
    activated: Floats  # [slots, in_stride]
    grouping: Grouping
    weight: Strips  # [experts, strips, ...]
    bias: Floats  # [experts, hidden], or null
    out: Floats  # [slots, hidden]
    hidden: int
    units: int
    in_stride: int


class _CombineArgs(NamedTuple):
    out: Rows  # [tokens, hidden]
    updates: Floats  # [slots, hidden]
    slots: Ints  # [tokens, top_k]
    shares: Floats  # [tokens, top_k]
    top_k: int
    hidden: int


class CpuExperts:
    def __init__(
        self,
        weights: ExpertWeights,
        router: Linear,
        routing: Routing,
        activation: Activation,
        dtype: torch.dtype,
        arithmetic: str,
        executor: Executor,
    ) -> None:
        experts, hidden, units = weights.down.shape
        self._experts, self._hidden, self._units = experts, hidden, units
        self._router = router
        self._routing = routing
        self._executor = executor
        self._choice_bias = _as_floats(weights.choice_bias, default=torch.zeros(experts))
        self._expert_scales = _as_floats(weights.expert_scales, default=torch.ones(experts))
        self._cursors = torch.empty(experts, dtype=torch.int32)
        self._down_bias = _as_floats(weights.down_bias)
        self._gating = Gating.of(weights.gate_up_bias, activation, units)
        self._gate_up = PackedWeight(weights.gate_up, dtype, arithmetic, gated=True)
        self._down = PackedWeight(weights.down, dtype, arithmetic)

    def __call__(self, rows: Tensor, router_rows: Tensor) -> Tensor:
        executor, hidden, units = self._executor, self._hidden, self._units
        tokens, top_k = len(rows), self._routing.top_k
        grouping, shares = self._route(router_rows)

        if self._gate_up.takes_pairs:
            rows = as_pairs(rows, hidden, executor)
        gathered_stride, activated_stride = padded_stride(rows.shape[1]), padded_stride(units)
        activated = executor.output(tokens, top_k * activated_stride)
        gate_up_args = _GateUpArgs(
            rows=rows,
            grouping=grouping,
            weight=self._gate_up.strips,
            gating=self._gating,
            out=activated,
            scratch=executor.scratch(BAND_ROWS * (PRODUCTS_WIDTH + gathered_stride)),
            hidden=hidden,
            row_words=rows.shape[1],
            gathered_stride=gathered_stride,
            out_stride=activated_stride,
        )
        pieces_per_token = top_k * math.ceil(units / STRIP_WIDTH)
        executor.submit(_gate_up, gate_up_args, pieces_per_token=pieces_per_token)

        if self._down.takes_pairs:
            activated, activated_stride = (
                as_pairs(activated, units, executor, top_k),
                pairs_stride(units),
            )
        updates = executor.output(tokens, top_k * hidden)
        down_args = _DownArgs(
            activated=activated,
            grouping=grouping,
            weight=self._down.strips,
            bias=self._down_bias,
            out=updates,
            hidden=hidden,
            units=units,
            in_stride=activated_stride,
        )
        pieces_per_token = top_k * math.ceil(hidden / STRIP_WIDTH)
        executor.submit(_down, down_args, pieces_per_token=pieces_per_token)

        out = executor.output(tokens, hidden)
        combine_args = _CombineArgs(
            out=out,
            updates=updates,
            slots=grouping.slots,
            shares=shares,
            top_k=top_k,
            hidden=hidden,
        )
        executor.submit(_combine, combine_args)
        return out

    def _route(self, router_rows: Tensor) -> tuple[Grouping, Tensor]:
        """The grouped choices, and their weights [tokens, top_k]."""
        executor, routing = self._executor, self._routing
        tokens, top_k = len(router_rows), routing.top_k
        # Outputs serve for int32 as well. Even if each slot is a band, `bands` has room.
        grouping = Grouping(
            chosen=executor.output(tokens, top_k),
            slots=executor.output(tokens, top_k),
            choices=executor.output(tokens, top_k),
            bands=executor.output(tokens, top_k + 2),
            cursors=self._cursors,
            experts=self._experts,
            top_k=top_k,
        )
        shares = executor.output(tokens, top_k)
        args = RouteArgs(
            logits=self._router(router_rows),
            choice_bias=self._choice_bias,
            expert_scales=self._expert_scales,
            chosen=grouping.chosen,
            shares=shares,
            scratch=executor.scratch(self._experts + routing.groups),
            experts=self._experts,
            top_k=top_k,
            is_sigmoid=routing.scoring == "sigmoid",
            renormalize=routing.renormalize,
            groups=routing.groups,
            top_groups=routing.top_groups,
        )
        executor.submit(route, args)
        executor.submit(group_by_expert, grouping)
        return grouping, shares


def _as_floats(tensor: Tensor | None, default: Tensor | None = None) -> Tensor | None:
    return default if tensor is None else torch.empty(tensor.shape).copy_(tensor)


@task_kernel(Split.BY_PIECES)
def _gate_up(words: Pointer, task: Task) -> None:
    args = unpack(_GateUpArgs, words)
    pairs = ceil_div(args.gating.units, STRIP_WIDTH)
    products = row_at(args.scratch, task.thread)
    gathered = at(products, BAND_ROWS * PRODUCTS_WIDTH)
    pieces = share(task, count_bands(args.grouping) * pairs)
    for index in bands_of(pieces, pairs):
        expert, first_slot, rows = locate_band(args.grouping, index)
        for row in range(rows):
            token = args.grouping.choices[first_slot + row] // args.grouping.top_k
            copy_row(
                row_at(args.rows, token), args.row_words, at(gathered, row * args.gathered_stride)
            )
        band = Band(gathered, args.gathered_stride, rows, args.hidden)
        own, out = strips_of(pieces, pairs, index), at(args.out, first_slot * args.out_stride)
        multiply_gated(args.weight, args.gating, expert, own, band, products, out, args.out_stride)


@task_kernel(Split.BY_PIECES)
def _down(words: Pointer, task: Task) -> None:
    args = unpack(_DownArgs, words)
    hidden = args.hidden
    strips = ceil_div(hidden, STRIP_WIDTH)
    pieces = share(task, count_bands(args.grouping) * strips)
    for index in bands_of(pieces, strips):
        expert, first_slot, rows = locate_band(args.grouping, index)
        inputs = at(args.activated, first_slot * args.in_stride)
        band = Band(inputs, args.in_stride, rows, args.units)
        own = strips_of(pieces, strips, index)
        column = own.start * STRIP_WIDTH
        width = min(own.stop * STRIP_WIDTH, hidden) - column
        out = at(args.out, first_slot * hidden + column)
        multiply_strips(args.weight, expert * strips + own.start, band, out, hidden, width)
        if not is_null(args.bias):
            for row in range(rows):
                add_row(at(out, row * hidden), at(args.bias, expert * hidden + column), width)


@task_kernel(Split.BY_TOKENS)
def _combine(words: Pointer, task: Task) -> None:
    args = unpack(_CombineArgs, words)
    hidden = args.hidden
    for token in share(task, task.tokens):
        for index in range(0, hidden, LANES):
            acc = splat(0.0)
            for choice in range(token * args.top_k, (token + 1) * args.top_k):
                update = load(at(args.updates, args.slots[choice] * hidden), index, hidden, 0.0)
                acc = multiply_add(update, args.shares[choice], acc)
            store(row_at(args.out, token), index, hidden, acc)
