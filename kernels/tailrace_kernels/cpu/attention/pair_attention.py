"""Paged attention in bfloat16 arithmetic, over the cache of `pair_blocks`.

Runs start at multiples of 16, and a probability of 0 leaves a sum as it is, so chunking cannot
change a result.
"""

from typing import NamedTuple

import numpy as np

from tailrace_kernels.cpu.attention.kv_blocks import AttentionArgs
from tailrace_kernels.cpu.attention.pair_blocks import RUN, RUN_PAIRS, run_index
from tailrace_kernels.cpu.attention.tile import (
    Piece,
    count_tiles,
    locate_piece,
    scale_query,
    softmax,
    store_output,
)
from tailrace_kernels.cpu.dot_products import (
    BLOCK_ROWS,
    COLUMNS,
    Left,
    Right,
    Sums,
    Unit,
    Upcoming,
    multiply_pairs,
)
from tailrace_kernels.cpu.intrinsics.compiler import ceil_div, routine
from tailrace_kernels.cpu.intrinsics.memory import (
    CACHE_LINE_BYTES,
    Pointer,
    as_bytes,
    at,
    cast_pointer,
    on_stack,
    pointer_to,
    prefetch,
)
from tailrace_kernels.cpu.intrinsics.pairs import round_row
from tailrace_kernels.cpu.intrinsics.vector import LANES, padded_stride
from tailrace_kernels.cpu.operation import (
    Batch,
    Split,
    Task,
    row_at,
    share,
    task_kernel,
    unpack,
)

TILE_ROWS = BLOCK_ROWS

_PREFETCH_RUNS = 4
_FEWEST_SHARED_RUNS = 4


def scratch_stride(head_size: int, max_length: int) -> int:
    """A row has its query, its accumulator and its scores. One more row lists the runs."""
    return padded_stride(2 * head_size + max_length + COLUMNS + 4 * LANES)


class _Scratch(NamedTuple):
    queries: Pointer
    acc: Pointer
    scores: Pointer
    runs: Pointer  # int32: the piece's own, its last again, and then the next piece's first.


class _Group(NamedTuple):
    """Pieces in a row, whose contexts begin with the same blocks. Those are read once for all."""

    start: int
    stop: int
    rows: int
    shared_runs: int


class _Part(NamedTuple):
    """Some rows of a group, over some of their runs."""

    first_row: int
    rows: int
    first_run: int
    end_run: int
    prefetches: bool


@task_kernel(Split.BY_PIECES)
def attend_pairs(words: Pointer, task: Task) -> None:
    args = unpack(AttentionArgs, words)
    batch = unpack(Batch, task.batch)
    unit, row_sums = Unit(args.dot_products, on_stack(1, np.int64)), on_stack(TILE_ROWS, np.float32)
    unit.shape[0] = 0
    start, stride = row_at(args.scratch, task.thread), args.scratch_stride
    runs = cast_pointer(at(start, TILE_ROWS * stride), np.int32)
    scratch = _Scratch(start, at(start, args.head_size), at(start, 2 * args.head_size), runs)
    own = share(task, args.kv_heads * count_tiles(args, batch))
    index = _first_group_from(args, batch, own.start) if len(own) else own.stop
    while index < own.stop:
        group = _find_group(args, batch, index)
        _score(unit, args, batch, group, scratch, row_sums)
        _sum_values(unit, args, batch, group, scratch, row_sums)
        index = group.stop


@routine
def _first_group_from(args: AttentionArgs, batch: Batch, index: int) -> int:
    """A group belongs to the task that has its first piece."""
    start = _span_of(args, batch, index).start
    if start == index:
        return index
    before, piece = locate_piece(args, batch, index - 1), locate_piece(args, batch, index)
    if _common_runs(args, before, piece) < _FEWEST_SHARED_RUNS:
        return index
    while start < index:
        start = _find_group(args, batch, start).stop
    return start


@routine
def _span_of(args: AttentionArgs, batch: Batch, index: int) -> range:
    """No group crosses its ends, so that each task finds the same groups without a long search."""
    tiles, size = count_tiles(args, batch), max(TILE_ROWS * args.kv_heads // args.query_heads, 1)
    head_start = index - index % tiles
    start = index - (index - head_start) % size
    return range(start, min(start + size, head_start + tiles))


@routine
def _find_group(args: AttentionArgs, batch: Batch, start: int) -> _Group:
    first, limit = locate_piece(args, batch, start), _span_of(args, batch, start).stop
    stop, rows, shared_runs = start + 1, first.rows, 0
    while stop < limit and rows < TILE_ROWS:
        piece = locate_piece(args, batch, stop)
        common = _common_runs(args, first, piece)
        least = piece.length // RUN // 4  # Less is not worth a loss of parallelism.
        if rows + piece.rows > TILE_ROWS or common < max(
            _FEWEST_SHARED_RUNS, shared_runs // 2, least
        ):
            break
        shared_runs = min(shared_runs, common) if shared_runs else common
        stop, rows = stop + 1, rows + piece.rows
    return _Group(start, stop, rows, shared_runs)


@routine
def _common_runs(args: AttentionArgs, one: Piece, other: Piece) -> int:
    """An even number, which leaves each a run of its own."""
    blocks, most = 0, (min(one.length, other.length) - 1) // args.block_size
    while blocks < most and one.block_table[blocks] == other.block_table[blocks]:
        blocks += 1
    runs: int = blocks * args.block_size // RUN // 2 * 2
    return runs


@routine
def _score(
    unit: Unit, args: AttentionArgs, batch: Batch, group: _Group, scratch: _Scratch, sums: Pointer
) -> None:
    """Leaves each row's probabilities in its scores, and their sum in `sums`."""
    stride, first_row = args.scratch_stride, 0
    for index in range(group.start, group.stop):
        piece = locate_piece(args, batch, index)
        for row in range(piece.rows):
            query = at(scratch.queries, (first_row + row) * stride)
            scale_query(args, batch, piece, row, query)
            round_row(query, args.head_size, query)
        first_row += piece.rows
    first_row, last = 0, args.kv_heads * count_tiles(args, batch) - 1
    for index in range(group.start, group.stop):
        piece, upcoming = (
            locate_piece(args, batch, index),
            locate_piece(args, batch, min(index + 1, last)),
        )
        _list_runs(args, piece, group.shared_runs if first_row else 0, scratch.runs)
        next_run = group.shared_runs if index + 1 < group.stop else 0
        _list_upcoming(args, upcoming, next_run, at(scratch.runs, ceil_div(piece.length, RUN)))
        if not first_row:
            _qk_matmul(unit, args, _Part(0, group.rows, 0, group.shared_runs, True), scratch)
        _qk_matmul(unit, args, _own_part(group, piece, first_row), scratch)
        for row in range(piece.rows):
            scores = at(scratch.scores, (first_row + row) * stride)
            sums[first_row + row] = softmax(args, batch, piece, row, scores)
            round_row(scores, piece.length, scores)
        first_row += piece.rows


@routine
def _sum_values(
    unit: Unit, args: AttentionArgs, batch: Batch, group: _Group, scratch: _Scratch, sums: Pointer
) -> None:
    if group.shared_runs:
        _pv_matmul(unit, args, _Part(0, group.rows, 0, group.shared_runs, True), scratch)
    first_row = 0
    for index in range(group.start, group.stop):
        piece = locate_piece(args, batch, index)
        if group.shared_runs:
            _list_runs(args, piece, group.shared_runs, scratch.runs)
        _pv_matmul(unit, args, _own_part(group, piece, first_row), scratch)
        for row in range(piece.rows):
            acc = at(scratch.acc, (first_row + row) * args.scratch_stride)
            store_output(args, piece, row, acc, sums[first_row + row])
        first_row += piece.rows


@routine
def _own_part(group: _Group, piece: Piece, first_row: int) -> _Part:
    return _Part(
        first_row,
        piece.rows,
        group.shared_runs,
        ceil_div(piece.length, RUN),
        piece.rows < TILE_ROWS,
    )


@routine
def _list_runs(args: AttentionArgs, piece: Piece, first: int, runs: Pointer) -> None:
    count = ceil_div(piece.length, RUN)
    for run in range(first, count):
        runs[run] = run_index(args, piece.block_table, piece.kv_head, run)
    runs[count] = runs[count - 1]


@routine
def _list_upcoming(args: AttentionArgs, piece: Piece, first: int, runs: Pointer) -> None:
    last = ceil_div(piece.length, RUN) - 1
    for run in range(_PREFETCH_RUNS + 1):
        runs[1 + run] = run_index(args, piece.block_table, piece.kv_head, min(first + run, last))


@routine
def _qk_matmul(unit: Unit, args: AttentionArgs, part: _Part, scratch: _Scratch) -> None:
    """Two runs at a time. A decode also prefetches their values, and later runs' keys."""
    runs, stride, run_words = scratch.runs, args.scratch_stride, RUN_PAIRS * args.head_size
    left = Left(at(scratch.queries, part.first_row * stride), stride, part.rows)
    values = pointer_to(args.values, np.float32)
    for run in range(part.first_run, part.end_run, 2):
        if part.prefetches:
            for each in range(run, run + 2):
                _prefetch_run(at(args.keys, runs[each + _PREFETCH_RUNS] * run_words), run_words)
                _prefetch_run(at(values, runs[each] * run_words), run_words)
        keys = Right(
            pairs=at(args.keys, runs[run] * run_words),
            second_panel=(runs[run + 1] - runs[run]) * run_words,
            pair_stride=RUN,
            step_pairs=LANES,
            steps=args.head_size // COLUMNS,
            step_stride=LANES * RUN,
            step_table=pointer_to(0, np.int32),
        )
        scores = Sums(at(scratch.scores, part.first_row * stride + run * RUN), stride, 0)
        multiply_pairs(unit, left, keys, scores, Upcoming(as_bytes(values), 0))


@routine
def _prefetch_run(start: Pointer, words: int) -> None:
    for offset in range(0, words, CACHE_LINE_BYTES // 4):
        prefetch(at(start, offset))


@routine
def _pv_matmul(unit: Unit, args: AttentionArgs, part: _Part, scratch: _Scratch) -> None:
    """It adds to the sums of the runs before its own."""
    stride, start = args.scratch_stride, pointer_to(args.values, np.float32)
    top = part.first_row * stride
    left = Left(at(scratch.scores, top + part.first_run * RUN_PAIRS), stride, part.rows)
    for column in range(0, args.head_size, COLUMNS):
        values = Right(
            pairs=at(start, column),
            second_panel=LANES,
            pair_stride=args.head_size,
            step_pairs=RUN_PAIRS,
            steps=part.end_run - part.first_run,
            step_stride=RUN_PAIRS * args.head_size,
            step_table=at(scratch.runs, part.first_run),
        )
        acc = Sums(at(scratch.acc, top + column), stride, part.first_run)
        multiply_pairs(unit, left, values, acc, Upcoming(as_bytes(start), 0))
