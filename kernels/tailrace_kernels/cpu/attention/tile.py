"""What both attention kernels do around their two matmuls.

A row is one query head of one token. A tile's rows share a KV head and a sequence.
"""

import math
from typing import NamedTuple

from tailrace_kernels.cpu.attention.kv_blocks import AttentionArgs
from tailrace_kernels.cpu.intrinsics import vector
from tailrace_kernels.cpu.intrinsics.compiler import routine
from tailrace_kernels.cpu.intrinsics.memory import Pointer, at, is_null
from tailrace_kernels.cpu.operation import Batch, block_table, row_at
from tailrace_kernels.cpu.pointwise import clear_row, scale_row


class Piece(NamedTuple):
    """One tile in one KV head."""

    kv_head: int
    first_row: int
    rows: int
    first_position: int
    """Where the context starts. The blocks before it are behind the window, and may be stale."""
    length: int
    block_table: Pointer
    """From the context's first block on."""


@routine
def count_tiles(args: AttentionArgs, batch: Batch) -> int:
    tiles: int = batch.tiling_starts[args.tiling + 1] - batch.tiling_starts[args.tiling] - 1
    return tiles


@routine
def locate_piece(args: AttentionArgs, batch: Batch, index: int) -> Piece:
    kv_head, tile = divmod(index, count_tiles(args, batch))
    bounds = at(batch.tile_starts, batch.tiling_starts[args.tiling] + tile)
    group = args.query_heads // args.kv_heads
    first_token, last_token = bounds[0] // group, (bounds[1] - 1) // group
    first_block = max(batch.positions[first_token] + 1 - args.window, 0) // args.block_size
    first_position = first_block * args.block_size
    return Piece(
        kv_head=kv_head,
        first_row=bounds[0],
        rows=bounds[1] - bounds[0],
        first_position=first_position,
        length=batch.positions[last_token] + 1 - first_position,
        block_table=at(block_table(batch, args.pool, last_token), first_block),
    )


@routine
def _token_and_head(args: AttentionArgs, piece: Piece, row: int) -> tuple[int, int]:
    group = args.query_heads // args.kv_heads
    token, head_in_group = divmod(piece.first_row + row, group)
    return token, piece.kv_head * group + head_in_group


@routine
def scale_query(args: AttentionArgs, batch: Batch, piece: Piece, row: int, out: Pointer) -> None:
    token, head = _token_and_head(args, piece, row)
    scale = args.score_scale
    if not is_null(args.query_scales):
        scale *= args.query_scales[batch.positions[token]]
    scale_row(at(row_at(args.qkv, token), head * args.head_size), args.head_size, scale, out)


@routine
def softmax(args: AttentionArgs, batch: Batch, piece: Piece, row: int, scores: Pointer) -> float:
    """Turn a row's scores into unnormalised probabilities, and return their sum with the sink.

    They are zero for the positions of the piece that the row does not see.
    """
    token, head = _token_and_head(args, piece, row)
    visible = batch.positions[token] + 1 - piece.first_position
    start = max(visible - args.window, 0)
    in_window = at(scores, start)
    row_max = vector.reduce_max(in_window, visible - start)
    row_sum = vector.exp_and_sum(in_window, visible - start, row_max, 1.0, in_window)
    clear_row(scores, start)
    clear_row(at(scores, visible), piece.length - visible)
    return row_sum if is_null(args.sinks) else row_sum + math.exp(args.sinks[head] - row_max)


@routine
def store_output(args: AttentionArgs, piece: Piece, row: int, acc: Pointer, row_sum: float) -> None:
    token, head = _token_and_head(args, piece, row)
    out = at(args.out, (token * args.query_heads + head) * args.head_size)
    scale_row(acc, args.head_size, 1.0 / row_sum, out)
