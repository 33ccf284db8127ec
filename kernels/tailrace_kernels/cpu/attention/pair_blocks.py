"""The layout of a cache in bfloat16, and RoPE fused with the write to it.

A block of one KV head is runs of 16 positions. A run's keys are [head_size / 2, 16] pairs of
neighbouring elements, and its values [8, head_size] pairs of neighbouring positions.
"""

import numpy as np

from tailrace_kernels.cpu.attention.kv_blocks import AttentionArgs, rotate_token
from tailrace_kernels.cpu.dot_products import COLUMNS
from tailrace_kernels.cpu.intrinsics.compiler import routine
from tailrace_kernels.cpu.intrinsics.memory import (
    Pointer,
    at,
    cast_pointer,
    pointer_to,
    prefetch,
)
from tailrace_kernels.cpu.intrinsics.pairs import round_row, set_halves
from tailrace_kernels.cpu.intrinsics.vector import LANES
from tailrace_kernels.cpu.operation import (
    Batch,
    Split,
    Task,
    block_table,
    is_padding,
    row_at,
    share,
    task_kernel,
    unpack,
)

RUN = LANES
RUN_PAIRS = RUN // 2

_EXPONENT_BITS = 0x7F80


def suits(block_size: int, head_size: int) -> bool:
    return block_size % RUN == 0 and head_size % COLUMNS == 0


@routine
def run_index(args: AttentionArgs, table: Pointer, kv_head: int, run: int) -> int:
    """Where a sequence's `run`th run is, counted through the whole cache."""
    runs = args.block_size // RUN
    index: int = (table[run // runs] * args.kv_heads + kv_head) * runs + run % runs
    return index


@task_kernel(Split.BY_TOKENS)
def rotate_and_cache_pairs(words: Pointer, task: Task) -> None:
    args = unpack(AttentionArgs, words)
    batch = unpack(Batch, task.batch)
    head_size, own = args.head_size, share(task, task.tokens)
    for token in own:
        if token + 1 < own.stop and not is_padding(batch, token + 1):
            _prefetch_slot(args, batch, token + 1)
        if not rotate_token(args, batch, token):
            continue
        slot = batch.positions[token] % RUN
        for kv_head in range(args.written_heads):
            keys, values = _locate_run(args, batch, token, kv_head)
            key = at(row_at(args.qkv, token), (args.query_heads + kv_head) * head_size)
            value = at(key, args.kv_heads * head_size)
            round_row(key, head_size, key)
            for pair in range(head_size // 2):
                keys[pair * RUN + slot] = key[pair]
            for index in range(0, head_size, LANES):
                set_halves(at(values, slot // 2 * head_size + index), slot % 2, at(value, index))
            # The rest of a new run may hold NaN, which even a probability of 0 would let through.
            for later in range(slot + 1, RUN if _ends_in_a_new_run(batch, token) else 0):
                _make_finite(at(values, later // 2 * head_size), later % 2, head_size)


@routine
def _locate_run(
    args: AttentionArgs, batch: Batch, token: int, kv_head: int
) -> tuple[Pointer, Pointer]:
    """The keys and the values of the run that a token is in."""
    table, run = block_table(batch, args.pool, token), batch.positions[token] // RUN
    start = run_index(args, table, kv_head, run) * RUN_PAIRS * args.head_size
    return at(args.keys, start), at(pointer_to(args.values, np.float32), start)


@routine
def _prefetch_slot(args: AttentionArgs, batch: Batch, token: int) -> None:
    """A key is spread over all lines of its run, and stores would wait for them one by one."""
    slot = batch.positions[token] % RUN
    follows_in_run = slot > 0 and batch.table_rows[token - 1] == batch.table_rows[token]
    for kv_head in range(0 if follows_in_run else args.written_heads):
        keys, values = _locate_run(args, batch, token, kv_head)
        for pair in range(args.head_size // 2):
            prefetch(at(keys, pair * RUN))
        first = slot // 2 * args.head_size
        for index in range(
            first, first + args.head_size if slot else RUN_PAIRS * args.head_size, LANES
        ):
            prefetch(at(values, index))


@routine
def _make_finite(pairs: Pointer, half: int, count: int) -> None:
    """The first (0) or the second (1) number of each."""
    words = cast_pointer(pairs, np.uint32)
    exponent, other_half = (
        np.uint32(_EXPONENT_BITS << 16 * half),
        np.uint32(0xFFFF0000 >> 16 * half),
    )
    for index in range(count):
        word = words[index]
        words[index] = word & other_half if word & exponent == exponent else word


@routine
def _ends_in_a_new_run(batch: Batch, token: int) -> bool:
    """Whether it is its sequence's last token in this step, which also began its run."""
    row, first = batch.table_rows[token], token - batch.positions[token] % RUN
    is_last = is_padding(batch, token + 1) or batch.table_rows[token + 1] != row
    return bool(is_last and first >= 0 and batch.table_rows[first] == row)
