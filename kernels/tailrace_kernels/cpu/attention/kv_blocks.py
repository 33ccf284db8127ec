"""The layout of an attention layer's blocks, and RoPE fused with the write of keys and values.

A block of one KV head holds its keys as [head_size, block_size], so that one load serves 16
positions, and its values as [block_size, head_size].
"""

from typing import NamedTuple

from tailrace_kernels.cpu.intrinsics import vector
from tailrace_kernels.cpu.intrinsics.compiler import routine
from tailrace_kernels.cpu.intrinsics.memory import DType, Pointer, at, pointer_to, store_float
from tailrace_kernels.cpu.intrinsics.vector import LANES
from tailrace_kernels.cpu.operation import (
    Address,
    Batch,
    Floats,
    Rows,
    Split,
    Task,
    block_table,
    is_padding,
    row_at,
    share,
    task_kernel,
    unpack,
)
from tailrace_kernels.cpu.pointwise import clear_row


class AttentionArgs(NamedTuple):
    """For both of a layer's operations: the cache write, and then attention."""

    qkv: Rows  # [tokens, (query_heads + 2 * written_heads) * head_size]
    keys: Floats  # [blocks, kv_heads, head_size, block_size], or as in `pair_blocks`
    values: Address  # [blocks, kv_heads, block_size, head_size]
    cos_sin: Floats  # [positions, rotary_size]
    query_scales: Floats  # [positions], or null
    sinks: Floats  # [query_heads], or null
    out: Floats  # [tokens, query_heads * head_size]
    scratch: Rows  # [threads, (rows of a tile + 1) * scratch_stride]
    scratch_stride: int
    query_heads: int
    kv_heads: int
    written_heads: int  # The KV heads, or none in a layer that reads another's.
    head_size: int
    rotary_size: int
    block_size: int
    window: int
    score_scale: float
    pool: int
    tiling: int
    dot_products: int  # Their address, if the cache holds pairs of bfloat16.


class KVHead(NamedTuple):
    """The part of a layer's cache that one sequence has in one KV head, from some block on."""

    keys: Pointer
    values: Pointer
    block_table: Pointer
    block_stride: int
    block_size: int
    head_size: int


@routine
def locate_head(args: AttentionArgs, table: Pointer, kv_head: int, value_dtype: DType) -> KVHead:
    head_elements = args.block_size * args.head_size
    return KVHead(
        keys=at(args.keys, kv_head * head_elements),
        values=at(pointer_to(args.values, value_dtype), kv_head * head_elements),
        block_table=table,
        block_stride=args.kv_heads * head_elements,
        block_size=args.block_size,
        head_size=args.head_size,
    )


@routine
def block_offset(head: KVHead, block: int) -> int:
    """Where the head's `block`th block starts, in `head.keys` and in `head.values`."""
    offset: int = head.block_table[block] * head.block_stride
    return offset


@task_kernel(Split.BY_TOKENS)
def rotate_and_cache(words: Pointer, task: Task, dtype: DType) -> None:
    """Rotate queries and keys in place, and write keys and values to the cache."""
    args = unpack(AttentionArgs, words)
    batch = unpack(Batch, task.batch)
    head_size = args.head_size
    for token in share(task, task.tokens):
        if not rotate_token(args, batch, token):
            continue
        qkv = row_at(args.qkv, token)
        block, slot = divmod(batch.positions[token], args.block_size)
        for kv_head in range(args.written_heads):
            head = locate_head(
                args, at(block_table(batch, args.pool, token), block), kv_head, dtype
            )
            offset = block_offset(head, 0)
            cached_key = at(head.keys, offset + slot)
            cached_value = at(head.values, offset + slot * head_size)
            key = at(qkv, (args.query_heads + kv_head) * head_size)
            value = at(key, args.kv_heads * head_size)
            for index in range(head_size):
                store_float(at(cached_key, index * args.block_size), key[index])
            for index in range(head_size):
                store_float(at(cached_value, index), value[index])


@routine
def rotate_token(args: AttentionArgs, batch: Batch, token: int) -> bool:
    """Returns False for padding, whose output it clears instead."""
    if is_padding(batch, token):
        output_width = args.query_heads * args.head_size
        clear_row(at(args.out, token * output_width), output_width)
        return False
    cos_sin = at(args.cos_sin, batch.positions[token] * args.rotary_size)
    for head in range(args.query_heads + args.written_heads):
        _rotate(at(row_at(args.qkv, token), head * args.head_size), cos_sin, args.rotary_size // 2)
    return True


@routine
def _rotate(head: Pointer, cos_sin: Pointer, half: int) -> None:
    for index in range(0, half, LANES):
        first = vector.load(head, index, half, 0.0)
        second = vector.load(at(head, half), index, half, 0.0)
        cos = vector.load(cos_sin, index, half, 0.0)
        sin = vector.load(at(cos_sin, half), index, half, 0.0)
        low = vector.subtract(vector.multiply(first, cos), vector.multiply(second, sin))
        high = vector.add(vector.multiply(second, cos), vector.multiply(first, sin))
        vector.store(head, index, half, low)
        vector.store(at(head, half), index, half, high)
