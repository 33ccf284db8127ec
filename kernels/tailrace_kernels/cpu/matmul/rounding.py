"""Rounds a matmul's inputs to pairs of bfloat16, once for all its tasks."""

import math
from typing import NamedTuple

from torch import Tensor

from tailrace_kernels.cpu.intrinsics.memory import Pointer, at
from tailrace_kernels.cpu.intrinsics.pairs import round_row
from tailrace_kernels.cpu.intrinsics.vector import padded_stride
from tailrace_kernels.cpu.operation import (
    Executor,
    Rows,
    Split,
    Task,
    row_at,
    share,
    task_kernel,
    unpack,
)


class _RoundArgs(NamedTuple):
    rows: Rows  # [tokens, parts * part_stride]
    out: Rows  # [tokens, parts * out_stride]
    parts: int
    width: int
    part_stride: int
    out_stride: int


def pairs_stride(width: int) -> int:
    """In words, each of which holds two numbers."""
    return padded_stride(math.ceil(width / 2))


def as_pairs(rows: Tensor, width: int, executor: Executor, parts: int = 1) -> Tensor:
    """Each row has `parts` of equal size, of which the first `width` numbers count."""
    stride = pairs_stride(width)
    out = executor.output(len(rows), parts * stride)
    executor.submit(_round, _RoundArgs(rows, out, parts, width, rows.shape[1] // parts, stride))
    return out


@task_kernel(Split.BY_TOKENS)
def _round(words: Pointer, task: Task) -> None:
    args = unpack(_RoundArgs, words)
    for token in share(task, task.tokens):
        for part in range(args.parts):
            values = at(row_at(args.rows, token), part * args.part_stride)
            round_row(values, args.width, at(row_at(args.out, token), part * args.out_stride))
