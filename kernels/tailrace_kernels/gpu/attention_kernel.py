"""Attention over paged blocks with an online softmax, for the items of a plan.

A program takes a tile of one sequence's tokens with all query heads of one KV head, so each key is
read once for the whole group. A row is one query head of one token.

With `SEGMENT`, a row's bits depend only on its query and on the keys and values that it sees:

- Key tiles start at multiples of `BLOCK_N`. One that a row cannot see leaves its sums as they are.
- Sums restart at multiples of `SEGMENT`, and the segments are merged from first to last, whether
  one program computed them all or each had its own.
- A tile's probabilities are summed as integers, since `tl.sum`'s order follows the layout.
- The launch must forbid contracting a product and a sum, which a compiler does where it likes.
- The tilings must agree on `BLOCK_N`, and on the instruction that `tl.dot` becomes.
"""

import math

import triton.language as tl

from tailrace_kernels.gpu.attention_plan import (
    FIELDS,
    FIRST_POSITION,
    FIRST_TOKEN,
    LENGTH,
    SPLIT,
    SPLITS,
    TABLE_ROW,
)
from tailrace_kernels.gpu.compiler import kernel, routine
from tailrace_kernels.gpu.fp8 import widened

# Finite, so that rows that have seen no key yet do not subtract two infinities.
_NO_MAX = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(math.log2(math.e))
_BITS_OF_ONE = tl.constexpr(0x3F800000)
_ULP_OF_ONE = tl.constexpr(2.0**-23)

Sums = tuple[tl.tensor, tl.tensor, tl.tensor]
"""The softmax over some keys: `row_max` and `row_sum` [rows, 1], and `acc` [rows, head_size].

Annotations quote it, since Triton refuses a global that it cannot hash.
"""


@routine
def _no_sums(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> "Sums":
    row_max = tl.full([ROWS, 1], _NO_MAX, tl.float32)
    return row_max, tl.full([ROWS, 1], 0, tl.float32), tl.full([ROWS, COLUMNS], 0, tl.float32)


@routine
def _merge(
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
    next_max: tl.tensor,
    next_sum: tl.tensor,
    next_acc: tl.tensor,
) -> "Sums":
    """If either side is over no keys, the result is exactly the other."""
    new_max = tl.maximum(row_max, next_max)
    alpha, beta = tl.exp2(row_max - new_max), tl.exp2(next_max - new_max)
    return new_max, row_sum * alpha + next_sum * beta, acc * alpha + next_acc * beta


@routine
def _sum_in_any_order(probs: tl.tensor) -> tl.tensor:
    """Adding 1 rounds a number in [0, 1] to a multiple of 2^-23, which its bits then count."""
    ulps = (probs + 1.0).to(tl.int32, bitcast=True) - _BITS_OF_ONE
    return tl.sum(ulps, 1).to(tl.float32) * _ULP_OF_ONE


@routine
def _attend_to_range(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    block_table: tl.tensor,
    first_position: tl.tensor,
    last_position: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    window: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> "Sums":
    """`keys` and `values` point to one KV head of block 0."""
    columns = tl.arange(0, queries.shape[1])[None, :]
    query_positions = first_position + tl.arange(0, queries.shape[0])[:, None] // GROUP
    lanes = tl.arange(0, BLOCK_N)
    row_max, row_sum, acc = _no_sums(queries.shape[0], queries.shape[1])
    if SEGMENT:
        merged_max, merged_sum, merged_acc = row_max, row_sum, acc

    # The table is read one tile ahead. Triton would otherwise spend half of the stages on it.
    next_positions = (start + lanes[:, None]).to(tl.uint32)
    blocks = tl.load(block_table + next_positions // BLOCK_SIZE, next_positions < stop, 0)
    for offset in range(start, stop, BLOCK_N):
        key_positions = (offset + lanes[:, None]).to(tl.uint32)
        block_offsets = blocks.to(tl.int64) * (KV_HEADS * BLOCK_SIZE * HEAD_SIZE)
        kv_offsets = block_offsets + (key_positions % BLOCK_SIZE * HEAD_SIZE + columns)
        # Blocks behind the window may hold NaN, which even a probability of 0 would let through.
        is_behind = key_positions.to(tl.int32) <= first_position - window
        kv_mask = (key_positions < stop) & ~is_behind & (columns < HEAD_SIZE)
        key_tile = widened(tl.load(keys + kv_offsets, kv_mask, 0.0), queries.dtype)
        value_tile = widened(tl.load(values + kv_offsets, kv_mask, 0.0), queries.dtype)
        next_positions = key_positions + BLOCK_N
        blocks = tl.load(block_table + next_positions // BLOCK_SIZE, next_positions < stop, 0)

        # Branches, where more loops would each have to fill the pipeline of loads again.
        if SEGMENT:  # noqa: SIM102 (This one is decided when compiling.)
            if (offset % SEGMENT == 0) & (offset > start):
                merged_max, merged_sum, merged_acc = _merge(
                    merged_max, merged_sum, merged_acc, row_max, row_sum, acc
                )
                row_max, row_sum, acc = _no_sums(queries.shape[0], queries.shape[1])
        # The mask goes into the first product: behind it, a branch would hide from Triton that
        # the products are chained, and it would pass `probs` through shared memory.
        bias = tl.full([queries.shape[0], BLOCK_N], 0, tl.float32)
        if (offset + BLOCK_N - 1 > first_position) | (offset + window <= last_position):
            own_lanes = query_positions - offset
            is_visible = (lanes[None, :] <= own_lanes) & (lanes[None, :] > own_lanes - window)
            bias = tl.where(is_visible, 0.0, float("-inf"))
        scores = tl.dot(queries, tl.trans(key_tile), bias, input_precision="ieee")

        new_max = tl.maximum(row_max, tl.max(scores, 1)[:, None])
        probs = tl.exp2(scores - new_max)
        alpha = tl.exp2(row_max - new_max)
        tile_sum = _sum_in_any_order(probs) if SEGMENT else tl.sum(probs, 1)
        row_sum = row_sum * alpha + tile_sum[:, None]
        acc = tl.dot(probs.to(value_tile.dtype), value_tile, acc * alpha, input_precision="ieee")
        row_max = new_max
    if SEGMENT:
        row_max, row_sum, acc = _merge(merged_max, merged_sum, merged_acc, row_max, row_sum, acc)
    return row_max, row_sum, acc


@routine
def _merge_splits(
    partial_acc: tl.tensor,
    partial_stats: tl.tensor,
    first_slot: tl.tensor,
    splits: tl.tensor,
    used_rows: tl.tensor,
    KV_HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> "Sums":
    """Other multiprocessors wrote them, so the loads go past this one's cache."""
    UNROLL: tl.constexpr = 8 if ROWS * COLUMNS <= 1024 else 1  # So that the loads overlap.
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    row_max, row_sum, acc = _no_sums(ROWS, COLUMNS)
    for base in range(0, splits, UNROLL):
        for ahead in tl.static_range(UNROLL):
            mask = (rows < used_rows) & (base + ahead < splits)
            sources = (first_slot + (base + ahead) * KV_HEADS) * ROWS + rows
            next_max = tl.load(partial_stats + 2 * sources, mask, _NO_MAX, cache_modifier=".cg")
            next_sum = tl.load(partial_stats + 2 * sources + 1, mask, 0.0, cache_modifier=".cg")
            next_acc = tl.load(
                partial_acc + sources * COLUMNS + columns, mask, 0.0, cache_modifier=".cg"
            )
            row_max, row_sum, acc = _merge(row_max, row_sum, acc, next_max, next_sum, next_acc)
    return row_max, row_sum, acc


@routine
def _store_output(
    out: tl.tensor,
    sinks: tl.tensor,
    kv_head: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
    used_rows: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
) -> None:
    """`out` points to the tile's first row."""
    rows, columns = tl.arange(0, acc.shape[0])[:, None], tl.arange(0, acc.shape[1])[None, :]
    if sinks is not None:  # If this overflows, the keys' share is rightly 0.
        row_sum += tl.exp2(tl.load(sinks + kv_head * GROUP + rows % GROUP) * _LOG2_E - row_max)
    result = acc * tl.div_rn(1.0, tl.maximum(row_sum, 1.0))  # Only unused rows have less.
    targets = out + (rows // GROUP * GROUP * KV_HEADS + rows % GROUP) * HEAD_SIZE + columns
    tl.store(targets, result.to(out.dtype.element_ty), (rows < used_rows) & (columns < HEAD_SIZE))


@kernel(varying=("block_tables", "table_stride", "window"))
def attend(
    qkv: tl.tensor,
    qkv_stride: int,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    partial_acc: tl.tensor,
    partial_stats: tl.tensor,
    arrivals: tl.tensor,
    items: tl.tensor,
    count: tl.tensor,
    block_tables: tl.tensor,
    table_stride: int,
    window: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    COLUMNS: tl.constexpr,
    PARTIAL_ROWS: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> None:
    """The last split of a tile to finish merges them all, so no program waits for another.

    qkv: rows that start with the queries, as `rotate_and_cache` left them
    sinks: [GROUP * KV_HEADS], or None
    out: [tokens, GROUP * KV_HEADS, HEAD_SIZE]
    partial_acc: [items, KV_HEADS, PARTIAL_ROWS, COLUMNS], for the items of split tiles
    partial_stats: [items, KV_HEADS, PARTIAL_ROWS, 2], their `row_max` and `row_sum`
    arrivals: [items, KV_HEADS], a tile's finished splits at its first item; 0 between launches
    """
    program, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    programs = tl.num_programs(0) // KV_HEADS
    # It mostly runs once, so whatever was hoisted out of it would only hold registers.
    for index in tl.range(program, tl.load(count), programs, disable_licm=True):
        rows, columns = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, COLUMNS)[None, :]
        item = items + index * FIELDS
        first_token = tl.load(item + FIRST_TOKEN).to(tl.int64)
        length, first_position = tl.load(item + LENGTH), tl.load(item + FIRST_POSITION)
        block_table = block_tables + tl.load(item + TABLE_ROW).to(tl.int64) * table_stride
        split, splits = tl.load(item + SPLIT), tl.load(item + SPLITS)

        first_query = qkv + first_token * qkv_stride + kv_head * GROUP * HEAD_SIZE
        query_rows = rows // GROUP * qkv_stride + rows % GROUP * HEAD_SIZE
        query_mask = (rows < length * GROUP) & (columns < HEAD_SIZE)
        queries = tl.load(first_query + query_rows + columns, query_mask, 0.0)

        start = tl.maximum(first_position - window + 1, 0) // BLOCK_N * BLOCK_N
        stop = first_position + length
        if splits > 1:
            if SEGMENT:
                split_start = (start // SEGMENT + split) * SEGMENT
                split_stop = split_start + SEGMENT
            else:
                key_tiles = (stop - start + BLOCK_N - 1) // BLOCK_N
                split_start = start + key_tiles * split // splits * BLOCK_N
                split_stop = start + key_tiles * (split + 1) // splits * BLOCK_N
            start, stop = tl.maximum(start, split_start), tl.minimum(stop, split_stop)

        row_max, row_sum, acc = _attend_to_range(
            queries=queries,
            keys=keys + kv_head * BLOCK_SIZE * HEAD_SIZE,
            values=values + kv_head * BLOCK_SIZE * HEAD_SIZE,
            block_table=block_table,
            first_position=first_position,
            last_position=first_position + length - 1,
            start=start,
            stop=stop,
            window=window,
            KV_HEADS=KV_HEADS,
            GROUP=GROUP,
            HEAD_SIZE=HEAD_SIZE,
            BLOCK_SIZE=BLOCK_SIZE,
            BLOCK_N=BLOCK_N,
            SEGMENT=SEGMENT,
        )

        # Loaded again, so as not to hold registers meanwhile. ".ca" keeps Triton from seeing that.
        first_token = tl.load(item + FIRST_TOKEN, cache_modifier=".ca").to(tl.int64)
        used_rows = tl.load(item + LENGTH, cache_modifier=".ca") * GROUP
        split = tl.load(item + SPLIT, cache_modifier=".ca")
        splits = tl.load(item + SPLITS, cache_modifier=".ca")
        first_out = out + (first_token * KV_HEADS + kv_head) * GROUP * HEAD_SIZE
        if splits == 1:
            _store_output(
                out=first_out,
                sinks=sinks,
                kv_head=kv_head,
                row_max=row_max,
                row_sum=row_sum,
                acc=acc,
                used_rows=used_rows,
                KV_HEADS=KV_HEADS,
                GROUP=GROUP,
                HEAD_SIZE=HEAD_SIZE,
            )
        else:
            targets = (index * KV_HEADS + kv_head) * PARTIAL_ROWS + rows
            tl.store(partial_acc + targets * COLUMNS + columns, acc, rows < used_rows)
            tl.store(partial_stats + 2 * targets, row_max, rows < used_rows)
            tl.store(partial_stats + 2 * targets + 1, row_sum, rows < used_rows)
            tl.debug_barrier()  # One thread counts, after the stores of all.
            slot = (index - split) * KV_HEADS + kv_head
            if tl.atomic_add(arrivals + slot, 1, sem="acq_rel", scope="gpu") == splits - 1:
                tl.store(arrivals + slot, 0)
                merged_max, merged_sum, merged_acc = _merge_splits(
                    partial_acc=partial_acc,
                    partial_stats=partial_stats,
                    first_slot=slot,
                    splits=splits,
                    used_rows=used_rows,
                    KV_HEADS=KV_HEADS,
                    ROWS=PARTIAL_ROWS,
                    COLUMNS=COLUMNS,
                )
                _store_output(
                    out=first_out,
                    sinks=sinks,
                    kv_head=kv_head,
                    row_max=merged_max,
                    row_sum=merged_sum,
                    acc=merged_acc,
                    used_rows=used_rows,
                    KV_HEADS=KV_HEADS,
                    GROUP=GROUP,
                    HEAD_SIZE=HEAD_SIZE,
                )
