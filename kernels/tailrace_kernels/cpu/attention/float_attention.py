"""Paged attention that reads the cache's blocks in place.

A query's scores are all computed before its softmax, and values are summed in position order, so
chunking cannot change a result. Under a window, a tile starts at the first block that it sees.

A decode is bound by memory latency, with little arithmetic to hide it behind. So each read also
prefetches the same offset of a later block: the processor drops prefetches that come in bursts.
"""

from typing import NamedTuple

from tailrace_kernels.cpu.attention.kv_blocks import (
    AttentionArgs,
    KVHead,
    block_offset,
    locate_head,
)
from tailrace_kernels.cpu.attention.tile import (
    Piece,
    count_tiles,
    locate_piece,
    scale_query,
    softmax,
    store_output,
)
from tailrace_kernels.cpu.intrinsics.compiler import ceil_div, routine
from tailrace_kernels.cpu.intrinsics.memory import (
    DType,
    Pointer,
    as_bytes,
    at,
    itemsize,
    prefetch,
)
from tailrace_kernels.cpu.intrinsics.target import PANEL
from tailrace_kernels.cpu.intrinsics.tile import (
    Tile,
    accumulate,
    count_panels,
    store_tile,
    zero_tile,
)
from tailrace_kernels.cpu.intrinsics.vector import LANES, padded_stride
from tailrace_kernels.cpu.operation import Batch, Split, Task, row_at, share, task_kernel, unpack
from tailrace_kernels.cpu.pointwise import clear_row

TILE_ROWS = 6

_HALF_TILE_ROWS = TILE_ROWS // 2
# The widths, in vectors, of full and half tiles: for queries times keys (QK), and for
# probabilities times values (PV). Short contexts would waste most of a wider QK tile.
_QK_VECTORS = PANEL // LANES
_HALF_QK_VECTORS = 2
_PV_VECTORS = 4 if PANEL > LANES else 1
_HALF_PV_VECTORS = 4 if PANEL > LANES else 2
# A half tile takes its keys and values a register at a time. With whole vectors, AVX2 would be one
# register short, and keep an accumulator in memory.
_REGISTER_LANES = PANEL // 2  # On x86. Arm has registers to spare.
_VECTOR_REGISTERS = LANES // _REGISTER_LANES
_HALF_PV_REGISTERS = _HALF_PV_VECTORS * _VECTOR_REGISTERS
_PREFETCH_BLOCKS = 2
_KEY_ITEMSIZE = 4


class _Context(NamedTuple):
    """The cached positions that a tile attends to, and the next tile's, to be prefetched."""

    head: KVHead
    length: int
    next_head: KVHead
    next_length: int


def scratch_stride(head_size: int, max_length: int) -> int:
    """A row of scratch holds a query [head_size], its accumulator [head_size] and its scores."""
    return padded_stride(2 * head_size + max_length + 4 * LANES)


@task_kernel(Split.BY_PIECES)
def attend(words: Pointer, task: Task, dtype: DType) -> None:
    args = unpack(AttentionArgs, words)
    batch = unpack(Batch, task.batch)
    pieces = args.kv_heads * count_tiles(args, batch)
    for index in share(task, pieces):
        piece = locate_piece(args, batch, index)
        upcoming = locate_piece(args, batch, min(index + 1, pieces - 1))
        context = _Context(
            head=locate_head(args, piece.block_table, piece.kv_head, dtype),
            length=piece.length,
            next_head=locate_head(args, upcoming.block_table, upcoming.kv_head, dtype),
            next_length=upcoming.length,
        )
        _attend_piece(args, batch, piece, context, row_at(args.scratch, task.thread))


@routine
def _attend_piece(
    args: AttentionArgs, batch: Batch, piece: Piece, context: _Context, scratch: Pointer
) -> None:
    rows, stride = piece.rows, args.scratch_stride
    padded_rows = _HALF_TILE_ROWS if rows <= _HALF_TILE_ROWS else TILE_ROWS
    queries = scratch
    acc = at(queries, args.head_size)
    scores = at(queries, 2 * args.head_size)
    for row in range(padded_rows):
        scale_query(args, batch, piece, min(row, rows - 1), at(queries, row * stride))

    if args.block_size % LANES != 0:
        _qk_matmul(zero_tile(TILE_ROWS, 1, LANES), 1, queries, context, scores, stride)
    elif padded_rows == TILE_ROWS:
        _qk_matmul(zero_tile(TILE_ROWS, 1, LANES), _QK_VECTORS, queries, context, scores, stride)
    else:
        half_qk = zero_tile(_HALF_TILE_ROWS, _VECTOR_REGISTERS, _REGISTER_LANES)
        _qk_matmul(half_qk, _HALF_QK_VECTORS, queries, context, scores, stride)

    row_sums = queries  # The queries are not needed again.
    for row in range(rows):
        row_sums[row * stride] = softmax(args, batch, piece, row, at(scores, row * stride))
    for row in range(rows, padded_rows):
        clear_row(at(scores, row * stride), context.length)

    if padded_rows == TILE_ROWS:
        full_pv = zero_tile(TILE_ROWS, _PV_VECTORS, LANES)
        _pv_matmul(full_pv, _PV_VECTORS, scores, context, acc, stride)
    else:
        half_pv = zero_tile(_HALF_TILE_ROWS, _HALF_PV_REGISTERS, _REGISTER_LANES)
        _pv_matmul(half_pv, _HALF_PV_VECTORS, scores, context, acc, stride)

    for row in range(rows):
        store_output(args, piece, row, at(acc, row * stride), row_sums[row * stride])


@routine
def _block_to_prefetch(context: _Context, blocks: int, blocks_read: int) -> tuple[Pointer, int]:
    """A pointer to a block's bytes, and the size of its elements.

    A tile reads `blocks` of keys and as many of values, and then the next tile reads its keys.
    """
    head = context.head
    block = blocks_read + _PREFETCH_BLOCKS
    if block < blocks:
        return as_bytes(at(head.keys, block_offset(head, block))), _KEY_ITEMSIZE
    if block < 2 * blocks:
        return as_bytes(at(head.values, block_offset(head, block - blocks))), itemsize(head.values)
    block = min(block - 2 * blocks, (context.next_length - 1) // head.block_size)
    next_head = context.next_head
    return as_bytes(at(next_head.keys, block_offset(next_head, block))), _KEY_ITEMSIZE


@routine
def _qk_matmul(
    zeros: Tile, vectors: int, queries: Pointer, context: _Context, scores: Pointer, stride: int
) -> None:
    """`scores` [rows, length] = `queries` [rows, head_size] @ keys. Rows are `stride` apart.

    It takes one or two `vectors` of 16 positions at a time, each in a tile like `zeros`. Two
    vectors need a block size that 16 divides. Lanes past a block's end hold junk, which the next
    block overwrites or nobody reads.
    """
    head = context.head
    block_size = head.block_size
    blocks = ceil_div(context.length, block_size)
    panel_lanes = LANES // count_panels(zeros)
    block = slot = 0
    while block * block_size + slot < context.length:
        position = block * block_size + slot
        offset = block_offset(head, block) + slot
        upcoming, upcoming_itemsize = _block_to_prefetch(context, blocks, block)
        upcoming = at(upcoming, slot * upcoming_itemsize)
        block, slot = _next_vector(block, slot, block_size)

        # Where there is no second vector, the first stands in for it.
        second_distance = 0
        second_upcoming = upcoming
        second_itemsize = upcoming_itemsize
        if vectors == 2 and block * block_size + slot < context.length:
            second_distance = block_offset(head, block) + slot - offset
            second_upcoming, second_itemsize = _block_to_prefetch(context, blocks, block)
            second_upcoming = at(second_upcoming, slot * second_itemsize)
            block, slot = _next_vector(block, slot, block_size)

        keys = at(head.keys, offset)
        first = second = zeros
        for k in range(head.head_size):
            query, key = at(queries, k), at(keys, k * block_size)
            prefetch(at(upcoming, k * block_size * upcoming_itemsize))
            first = accumulate(first, query, stride, key, panel_lanes)
            if vectors == 2:
                prefetch(at(second_upcoming, k * block_size * second_itemsize))
                second = accumulate(second, query, stride, at(key, second_distance), panel_lanes)
        store_tile(first, at(scores, position), stride, LANES)
        if vectors == 2:
            store_tile(second, at(scores, position + LANES), stride, LANES)


@routine
def _next_vector(block: int, slot: int, block_size: int) -> tuple[int, int]:
    """The block and slot at which the following vector of positions starts."""
    return (block, slot + LANES) if slot + LANES < block_size else (block + 1, 0)


@routine
def _pv_matmul(
    zeros: Tile, vectors: int, probs: Pointer, context: _Context, out: Pointer, stride: int
) -> None:
    """`out` [rows, head_size] = `probs` [rows, length] @ values. Rows are `stride` apart."""
    head = context.head
    block_size = head.block_size
    blocks = ceil_div(context.length, block_size)
    panel_lanes = vectors * LANES // count_panels(zeros)
    for column in range(0, head.head_size, vectors * LANES):
        acc = zeros
        for block in range(blocks):
            start = block * block_size
            values = at(head.values, block_offset(head, block))
            upcoming, upcoming_itemsize = _block_to_prefetch(context, blocks, blocks + block)
            for slot in range(min(block_size, context.length - start)):
                offset = slot * head.head_size + column
                for index in range(vectors):
                    prefetch(at(upcoming, (offset + index * LANES) * upcoming_itemsize))
                prob, value = at(probs, start + slot), at(values, offset)
                acc = accumulate(acc, prob, stride, value, panel_lanes)
        store_tile(acc, at(out, column), stride, head.head_size - column)
