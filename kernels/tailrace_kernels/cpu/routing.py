"""Chooses each token's experts, and groups a step's choices by expert.

A choice is numbered `token * top_k + rank`.
"""

import math
from typing import NamedTuple

from tailrace_kernels.cpu.activation import times_sigmoid
from tailrace_kernels.cpu.intrinsics import vector
from tailrace_kernels.cpu.intrinsics.compiler import ceil_div, routine, split_range
from tailrace_kernels.cpu.intrinsics.memory import Pointer, at
from tailrace_kernels.cpu.intrinsics.vector import LANES, load, store
from tailrace_kernels.cpu.matmul.strips import BAND_ROWS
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
from tailrace_kernels.cpu.pointwise import scale_row

_LOWEST = -3e38  # Stands in for NaN, and still ranks above the experts that cannot be chosen.


class RouteArgs(NamedTuple):
    logits: Rows  # [tokens, experts]
    choice_bias: Floats  # [experts]
    expert_scales: Floats  # [experts]
    chosen: Ints  # [tokens, top_k], the expert of each choice
    shares: Floats  # [tokens, top_k], its weight
    scratch: Rows  # [threads, experts + groups]
    experts: int
    top_k: int
    is_sigmoid: int
    renormalize: int
    groups: int
    top_groups: int


@task_kernel(Split.BY_TOKENS)
def route(words: Pointer, task: Task) -> None:
    """As `Routing` describes. Even a row of NaN gets `top_k` distinct experts."""
    args = unpack(RouteArgs, words)
    experts = args.experts
    ranked_by = row_at(args.scratch, task.thread)
    for token in share(task, task.tokens):
        scores = row_at(args.logits, token)
        _score(scores, experts, args.is_sigmoid)
        for index in range(0, experts, LANES):
            bias = load(args.choice_bias, index, experts, 0.0)
            biased = vector.add(load(scores, index, experts, 0.0), bias)
            store(ranked_by, index, experts, vector.maximum(biased, _LOWEST))
        if args.groups > 1:
            _keep_top_groups(args, ranked_by)

        chosen = at(args.chosen, token * args.top_k)
        total = 1e-20  # Every sigmoid may have underflowed.
        for rank in range(args.top_k):
            chosen[rank] = _take_best(ranked_by, experts)
            total += scores[chosen[rank]]
        for rank in range(args.top_k):
            weight = scores[chosen[rank]] / (total if args.renormalize else 1.0)
            args.shares[token * args.top_k + rank] = weight * args.expert_scales[chosen[rank]]


@routine
def _score(logits: Pointer, experts: int, is_sigmoid: int) -> None:
    if is_sigmoid:
        for index in range(0, experts, LANES):
            scores = times_sigmoid(vector.splat(1.0), load(logits, index, experts, 0.0))
            store(logits, index, experts, scores)
    else:
        row_max = vector.reduce_max(logits, experts)
        row_sum = vector.exp_and_sum(logits, experts, row_max, 1.0, logits)
        scale_row(logits, experts, 1.0 / row_sum, logits)


@routine
def _take_best(values: Pointer, count: int) -> int:
    """The index of the first largest value, which is then struck out."""
    largest = vector.reduce_max(values, count)
    index = 0
    while values[index] != largest and index < count - 1:
        index += 1
    values[index] = -math.inf
    return index


@routine
def _keep_top_groups(args: RouteArgs, ranked_by: Pointer) -> None:
    size = args.experts // args.groups
    group_scores = at(ranked_by, args.experts)
    for group in range(args.groups):
        members = at(ranked_by, group * size)
        best_score = vector.reduce_max(members, size)
        best = _take_best(members, size)
        group_scores[group] = max(best_score + vector.reduce_max(members, size), _LOWEST)
        members[best] = best_score
    for _ in range(args.top_groups):
        _take_best(group_scores, args.groups)
    for group in range(args.groups):
        if group_scores[group] != -math.inf:
            for expert in range(group * size, (group + 1) * size):
                ranked_by[expert] = -math.inf


class Grouping(NamedTuple):
    """A step's choices, sorted by expert into slots, and cut into bands of one expert each."""

    chosen: Ints  # [tokens, top_k]
    slots: Ints  # [tokens, top_k], each choice's place in that order
    choices: Ints  # [tokens * top_k], the choice in each slot
    bands: Ints  # Their number, then each one's first slot, and then the number of slots.
    cursors: Ints  # [experts], scratch
    experts: int
    top_k: int


@task_kernel(Split.NONE)
def group_by_expert(words: Pointer, task: Task) -> None:
    """A counting sort."""
    args = unpack(Grouping, words)
    cursors = args.cursors
    band_starts = at(args.bands, 1)
    choices = task.tokens * args.top_k
    for expert in range(args.experts):
        cursors[expert] = 0
    for choice in range(choices):
        cursors[args.chosen[choice]] += 1
    slot = bands = 0
    for expert in range(args.experts):
        count = cursors[expert]
        parts = ceil_div(count, BAND_ROWS)
        for part in range(parts):
            band_starts[bands + part] = slot + split_range(count, part, parts).start
        cursors[expert] = slot
        slot += count
        bands += parts
    band_starts[bands] = choices
    args.bands[0] = bands
    for choice in range(choices):
        expert = args.chosen[choice]
        args.slots[choice] = cursors[expert]
        args.choices[cursors[expert]] = choice
        cursors[expert] += 1


@routine
def count_bands(grouping: Grouping) -> int:
    bands: int = grouping.bands[0]
    return bands


@routine
def locate_band(grouping: Grouping, band: int) -> tuple[int, int, int]:
    """Its expert, its first slot, and how many slots it has."""
    starts = at(grouping.bands, 1 + band)
    return grouping.chosen[grouping.choices[starts[0]]], starts[0], starts[1] - starts[0]
