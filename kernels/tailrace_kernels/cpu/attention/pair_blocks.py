"""The layout of a cache in bfloat16, and RoPE fused with the write to it.

A block of one KV head is runs of 16 positions. A run's keys are [head_size / 2, 16] pairs of
neighbouring elements, and its values [8, head_size] pairs of neighbouring positions.
"""

import numpy as np

from tailrace_kernels.cpu.attention.kv_blocks import AttentionArgs, rotate_token
from tailrace_kernels.cpu.dot_products import (
    COLUMNS,
)
from tailrace_kernels.cpu.intrinsics.compiler import routine
from tailrace_kernels.cpu.intrinsics.memory import (
    Pointer,
    at,
    cast_pointer,
    pointer_to,
)
from tailrace_kernels.cpu.intrinsics.pairs import round_row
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
    head_size = args.head_size
    for token in share(task, task.tokens):
        if not rotate_token(args, batch, token):
            continue
        run, slot = divmod(batch.positions[token], RUN)
        table = block_table(batch, args.pool, token)
        for kv_head in range(args.written_heads):
            start = run_index(args, table, kv_head, run) * RUN_PAIRS * head_size
            key = at(row_at(args.qkv, token), (args.query_heads + kv_head) * head_size)
            value = at(key, args.kv_heads * head_size)
            round_row(key, head_size, key)
            round_row(value, head_size, value)
            for pair in range(head_size // 2):
                args.keys[start + pair * RUN + slot] = key[pair]
            values = at(pointer_to(args.values, np.uint16), 2 * start)
            halves = cast_pointer(value, np.uint16)
            for index in range(head_size):
                values[(slot - slot % 2) * head_size + 2 * index + slot % 2] = halves[index]
            # The rest of a new run may hold NaN, which even a probability of 0 would let through.
            for later in range(slot + 1, RUN if _ends_in_a_new_run(batch, token) else 0):
                _make_finite(at(values, (later - later % 2) * head_size + later % 2), head_size)


@routine
def _make_finite(halves: Pointer, count: int) -> None:
    """Every other one."""
    for index in range(0, 2 * count, 2):
        if halves[index] & _EXPONENT_BITS == _EXPONENT_BITS:
            halves[index] = 0


@routine
def _ends_in_a_new_run(batch: Batch, token: int) -> bool:
    """Whether it is its sequence's last token in this step, which also began its run."""
    row, first = batch.table_rows[token], token - batch.positions[token] % RUN
    is_last = is_padding(batch, token + 1) or batch.table_rows[token + 1] != row
    return bool(is_last and first >= 0 and batch.table_rows[first] == row)
