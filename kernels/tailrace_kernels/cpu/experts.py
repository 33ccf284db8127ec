"""A mixture of experts. A step's choices are grouped by expert, so one read of it serves them all.

A piece is one band of an expert's choices times one strip of its weight. The tile is the dense
matmul's, so a result does not depend on the band. A token's experts are added by their rank.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.cpu.activation import ActivationArgs, gate_row
from tailrace_kernels.cpu.intrinsics.compiler import ceil_div, routine
from tailrace_kernels.cpu.intrinsics.memory import Pointer, at, is_null
from tailrace_kernels.cpu.intrinsics.vector import LANES, load, multiply_add, splat, store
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
from tailrace_kernels.cpu.packed_weight import PackedWeight
from tailrace_kernels.cpu.pointwise import add_row, scale_row
from tailrace_kernels.cpu.routing import (
    Grouping,
    RouteArgs,
    count_bands,
    group_by_expert,
    locate_band,
    route,
)
from tailrace_kernels.cpu.strips import (
    BAND_ROWS,
    STRIP_WIDTH,
    Band,
    Strips,
    bands_of,
    multiply_strips,
    strips_of,
)
from tailrace_kernels.experts import ExpertWeights, Routing
from tailrace_kernels.linear import Activation, Linear

_PAIR_WIDTH = 2 * STRIP_WIDTH  # A strip of gates, and then the strip of their values.
_PAIRS_AT_ONCE = 2  # A narrow weight's matmul wants four strips for one row.
_PRODUCTS_WIDTH = _PAIRS_AT_ONCE * _PAIR_WIDTH


class _GateUpArgs(NamedTuple):
    rows: Rows  # [tokens, hidden]
    grouping: Grouping
    weight: Strips  # [experts, pairs of strips, ...]
    bias: Floats  # [experts, pairs of strips, _PAIR_WIDTH], or null
    out: Floats  # [slots, out_stride]
    scratch: Rows  # [threads, BAND_ROWS * (_PRODUCTS_WIDTH + gathered_stride)]
    hidden: int
    units: int
    gathered_stride: int
    out_stride: int
    activation: ActivationArgs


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
        executor: Executor,
    ) -> None:
        experts, hidden, units = weights.down.shape
        self._experts, self._hidden, self._units = experts, hidden, units
        self._router = router
        self._routing = routing
        self._activation = ActivationArgs.of(activation)
        self._executor = executor
        self._choice_bias = _as_floats(weights.choice_bias, default=torch.zeros(experts))
        self._expert_scales = _as_floats(weights.expert_scales, default=torch.ones(experts))
        self._cursors = torch.empty(experts, dtype=torch.int32)
        self._down_bias = _as_floats(weights.down_bias)
        self._gate_up_bias = None
        if weights.gate_up_bias is not None:
            self._gate_up_bias = _as_floats(_in_pairs_of_strips(weights.gate_up_bias))
        self._gate_up = PackedWeight(weights.gate_up, dtype, in_pairs=True)
        self._down = PackedWeight(weights.down, dtype)

    def __call__(self, rows: Tensor, router_rows: Tensor) -> Tensor:
        executor, hidden, units = self._executor, self._hidden, self._units
        tokens, top_k = len(rows), self._routing.top_k
        grouping, shares = self._route(router_rows)

        gathered_stride, activated_stride = _padded(hidden), _padded(units)
        activated = executor.output(tokens, top_k * activated_stride)
        gate_up_args = _GateUpArgs(
            rows=rows,
            grouping=grouping,
            weight=self._gate_up.strips,
            bias=self._gate_up_bias,
            out=activated,
            scratch=executor.scratch(BAND_ROWS * (_PRODUCTS_WIDTH + gathered_stride)),
            hidden=hidden,
            units=units,
            gathered_stride=gathered_stride,
            out_stride=activated_stride,
            activation=self._activation,
        )
        pieces_per_token = top_k * math.ceil(units / STRIP_WIDTH)
        executor.submit(_gate_up, gate_up_args, pieces_per_token=pieces_per_token)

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


def _in_pairs_of_strips(bias: Tensor) -> Tensor:
    """[experts, 2 * units], gates and then values -> each strip of gates before its values"""
    halves = torch.unflatten(bias, 1, (2, -1))
    halves = functional.pad(halves, (0, -halves.shape[2] % STRIP_WIDTH))
    return torch.unflatten(halves, 2, (-1, STRIP_WIDTH)).transpose(1, 2).flatten(1)


def _padded(width: int) -> int:
    """An odd number of cache lines, so that a tile's rows do not compete for one cache set."""
    return (math.ceil(width / LANES) | 1) * LANES


@task_kernel(Split.BY_PIECES)
def _gate_up(words: Pointer, task: Task) -> None:
    args = unpack(_GateUpArgs, words)
    pairs = ceil_div(args.units, STRIP_WIDTH)
    products = row_at(args.scratch, task.thread)
    gathered = at(products, BAND_ROWS * _PRODUCTS_WIDTH)
    pieces = share(task, count_bands(args.grouping) * pairs)
    for index in bands_of(pieces, pairs):
        expert, first_slot, rows = locate_band(args.grouping, index)
        _gather(args, first_slot, rows, gathered)
        band = Band(gathered, args.gathered_stride, rows, args.hidden)
        own = strips_of(pieces, pairs, index)
        for pair in range(own.start, own.stop, _PAIRS_AT_ONCE):
            width = min(_PAIRS_AT_ONCE, own.stop - pair) * _PAIR_WIDTH
            first_strip = 2 * (expert * pairs + pair)
            multiply_strips(args.weight, first_strip, band, products, width, width)
            for row in range(rows):
                gate_up = at(products, row * width)
                if not is_null(args.bias):
                    add_row(gate_up, at(args.bias, first_strip * STRIP_WIDTH), width)
                _activate(args, gate_up, width, first_slot + row, pair * STRIP_WIDTH)


@routine
def _activate(args: _GateUpArgs, gate_up: Pointer, width: int, slot: int, first_unit: int) -> None:
    """`gate_up` is pairs of strips, `width` numbers in all."""
    for pair in range(width // _PAIR_WIDTH):
        gates = at(gate_up, pair * _PAIR_WIDTH)
        unit = first_unit + pair * STRIP_WIDTH
        units = min(STRIP_WIDTH, args.units - unit)
        out = at(args.out, slot * args.out_stride + unit)
        gate_row(args.activation, gates, at(gates, STRIP_WIDTH), units, out)


@routine
def _gather(args: _GateUpArgs, first_slot: int, rows: int, out: Pointer) -> None:
    for row in range(rows):
        token = args.grouping.choices[first_slot + row] // args.grouping.top_k
        scale_row(row_at(args.rows, token), args.hidden, 1.0, at(out, row * args.gathered_stride))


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
