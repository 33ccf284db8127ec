"""Sums, scaling and norms, a row at a time."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from tailrace_kernels.cpu.intrinsics import vector
from tailrace_kernels.cpu.intrinsics.compiler import routine
from tailrace_kernels.cpu.intrinsics.memory import Pointer, at, is_null
from tailrace_kernels.cpu.intrinsics.vector import LANES, load, multiply, store
from tailrace_kernels.cpu.operation import (
    Executor,
    Floats,
    Rows,
    Split,
    Task,
    row_at,
    share,
    task_kernel,
    unpack,
)


class ScaleArgs(NamedTuple):
    rows: Rows  # [tokens, width]
    width: int
    factor: float


@task_kernel(Split.BY_TOKENS)
def scale(words: Pointer, task: Task) -> None:
    args = unpack(ScaleArgs, words)
    for token in share(task, task.tokens):
        row = row_at(args.rows, token)
        scale_row(row, args.width, args.factor, row)


class CopyArgs(NamedTuple):
    rows: Rows  # [tokens, width]
    out: Rows  # [tokens, width]
    width: int


@task_kernel(Split.BY_TOKENS)
def copy(words: Pointer, task: Task) -> None:
    args = unpack(CopyArgs, words)
    for token in share(task, task.tokens):
        copy_row(row_at(args.rows, token), args.width, row_at(args.out, token))


class RmsNormArgs(NamedTuple):
    """Each of a row's leading `heads` is normed on its own. `out` may be `rows`."""

    rows: Rows  # [tokens, heads * head_size or more]
    weights: Floats  # [heads, head_size]
    out: Rows
    heads: int
    head_size: int
    eps: float


@task_kernel(Split.BY_TOKENS)
def rms_norm(words: Pointer, task: Task) -> None:
    args = unpack(RmsNormArgs, words)
    for token in share(task, task.tokens):
        for head in range(args.heads):
            start = head * args.head_size
            source = at(row_at(args.rows, token), start)
            out = at(row_at(args.out, token), start)
            norm_row(source, at(args.weights, start), args.head_size, args.eps, out)


class AddRmsNormArgs(NamedTuple):
    residual: Rows  # [tokens, width]
    update: Rows  # [tokens, width]
    weight: Floats  # [width], or null for the sum alone
    out: Rows  # [tokens, width]
    width: int
    eps: float


@task_kernel(Split.BY_TOKENS)
def add_rms_norm(words: Pointer, task: Task) -> None:
    args = unpack(AddRmsNormArgs, words)
    for token in share(task, task.tokens):
        residual = row_at(args.residual, token)
        add_row(residual, row_at(args.update, token), args.width)
        if not is_null(args.weight):
            norm_row(residual, args.weight, args.width, args.eps, row_at(args.out, token))


def add(rows: Tensor, update: Tensor, executor: Executor) -> None:
    args = AddRmsNormArgs(rows, update, weight=None, out=rows, width=rows.shape[1], eps=0.0)
    executor.submit(add_rms_norm, args)


def add_bias(rows: Tensor, bias: Tensor, executor: Executor) -> None:
    with executor.unchecked():
        update = bias.expand(rows.shape)
    add(rows, update, executor)


@routine
def add_row(target: Pointer, addend: Pointer, width: int) -> None:
    for index in range(0, width, LANES):
        values = vector.add(load(target, index, width, 0.0), load(addend, index, width, 0.0))
        store(target, index, width, values)


@routine
def clear_row(target: Pointer, width: int) -> None:
    for index in range(0, width, LANES):
        store(target, index, width, vector.splat(0.0))


@routine
def copy_row(source: Pointer, width: int, out: Pointer) -> None:
    for index in range(0, width, LANES):
        store(out, index, width, load(source, index, width, 0.0))


@routine
def scale_row(source: Pointer, width: int, factor: float, out: Pointer) -> None:
    for index in range(0, width, LANES):
        store(out, index, width, multiply(load(source, index, width, 0.0), factor))


@routine
def dot(first: Pointer, second: Pointer, width: int) -> float:
    acc = vector.splat(0.0)
    for index in range(0, width, LANES):
        values = load(first, index, width, 0.0)
        acc = vector.multiply_add(values, load(second, index, width, 0.0), acc)
    total: float = vector.lane_sum(acc)
    return total


@routine
def norm_row(source: Pointer, weight: Pointer, width: int, eps: float, out: Pointer) -> None:
    factor = 1.0 / np.sqrt(dot(source, source, width) / width + eps)
    for index in range(0, width, LANES):
        values = multiply(load(source, index, width, 0.0), factor)
        store(out, index, width, multiply(values, load(weight, index, width, 0.0)))
