"""The norms of heads, RoPE and the write to the KV cache, in one launch."""

import math

import triton.language as tl
from torch import Tensor

from tailrace_kernels.cache import AttentionBatch, AttentionShape, AttentionWeights, Rope
from tailrace_kernels.gpu.compiler import kernel, next_power_of_2, row_stride
from tailrace_kernels.gpu.fp8 import to_fp8

_ELEMENTS_PER_WARP = 256  # 16 bytes for each thread.


def rotate_and_cache(
    shape: AttentionShape,
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
    rope: Rope,
    batch: AttentionBatch,
    weights: AttentionWeights,
) -> None:
    """The caches are [blocks, kv_heads, block_size, head_size].

    Queries stay in `qkv`, scaled so that their products with keys are scores in base 2. Attention
    never visits padding, so its rows of attention's output, `out`, are zeroed here.
    """
    used_rows = shape.input_heads // shape.kv_heads
    rows, half = next_power_of_2(used_rows), next_power_of_2(shape.head_size // 2)
    _rotate_and_cache[(len(qkv), shape.kv_heads)](
        qkv=qkv,
        qkv_stride=row_stride(qkv),
        keys=keys,
        values=values,
        out=out,
        cos_sin_cache=rope.cos_sin,
        query_scales=rope.query_scales,
        norm_weights=weights.head_norms,
        eps=float(weights.eps),
        score_scale=math.log2(math.e) * shape.score_scale,
        positions=batch.positions,
        table_rows=batch.table_rows,
        query_starts=batch.query_starts,
        sequences=len(batch.query_starts) - 1,
        block_tables=batch.block_tables[shape.pool],
        table_stride=batch.block_tables.stride(1),
        KV_HEADS=shape.kv_heads,
        GROUP=shape.query_heads // shape.kv_heads,
        HEAD_SIZE=shape.head_size,
        ROTARY_SIZE=rope.cos_sin.shape[1],
        NORMED_HEADS=0 if weights.head_norms is None else len(weights.head_norms),
        BLOCK_SIZE=keys.shape[2],
        USED_ROWS=used_rows,
        ROWS=rows,
        HALF_PADDED=half,
        num_warps=min(max(rows * half // _ELEMENTS_PER_WARP, 1), 8),
    )


@kernel(
    varying=("positions", "table_rows", "query_starts", "sequences", "block_tables", "table_stride")
)
def _rotate_and_cache(
    qkv: tl.tensor,
    qkv_stride: int,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    cos_sin_cache: tl.tensor,
    query_scales: tl.tensor,
    norm_weights: tl.tensor,
    eps: float,
    score_scale: float,
    positions: tl.tensor,
    table_rows: tl.tensor,
    query_starts: tl.tensor,
    sequences: int,
    block_tables: tl.tensor,
    table_stride: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROTARY_SIZE: tl.constexpr,
    NORMED_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USED_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    HALF_PADDED: tl.constexpr,
) -> None:
    """One token in one KV head. Every step runs this one variant, so no bit depends on the batch.

    The tile's rows are the group's queries, and then the key and the value if the layer has its
    own. Its columns are pairs of elements: those that rotate together, and then the rest.
    """
    token = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    position = tl.load(positions + token).to(tl.int64)
    table_row = tl.load(table_rows + token).to(tl.int64)
    rows = tl.arange(0, ROWS)[:, None]
    pairs = tl.arange(0, HALF_PADDED)[None, :]
    is_query, is_key = rows < GROUP, rows == GROUP
    heads = tl.where(is_query, kv_head * GROUP + rows, rows * KV_HEADS + kv_head)
    pair_mask = pairs < HEAD_SIZE // 2
    if token >= tl.load(query_starts + sequences):
        padding = out + (token * GROUP * KV_HEADS + heads) * HEAD_SIZE + pairs
        tl.store(padding, 0.0, is_query & pair_mask)
        tl.store(padding + HEAD_SIZE // 2, 0.0, is_query & pair_mask)
        return

    mask = (rows < USED_ROWS) & pair_mask
    first_ids, second_ids = pairs, pairs + HEAD_SIZE // 2
    if ROTARY_SIZE < HEAD_SIZE:
        first_ids = tl.where(pairs < ROTARY_SIZE // 2, pairs, pairs + ROTARY_SIZE // 2)
        second_ids = tl.where(pairs < ROTARY_SIZE // 2, pairs + ROTARY_SIZE // 2, second_ids)
    sources = qkv + token * qkv_stride + heads * HEAD_SIZE
    first = tl.load(sources + first_ids, mask, 0.0).to(tl.float32)
    second = tl.load(sources + second_ids, mask, 0.0).to(tl.float32)
    is_rotated = (rows <= GROUP) & (pairs < ROTARY_SIZE // 2)
    angles = tl.broadcast_to(cos_sin_cache + position * ROTARY_SIZE + pairs, ROWS, HALF_PADDED)
    cos = tl.load(angles, is_rotated, 1.0)
    sin = tl.load(angles + ROTARY_SIZE // 2, is_rotated, 0.0)
    block = tl.load(block_tables + table_row * table_stride + position // BLOCK_SIZE).to(tl.int64)
    if query_scales is not None:
        score_scale *= tl.load(query_scales + position)

    if NORMED_HEADS:
        weights, is_normed = norm_weights + heads * HEAD_SIZE, heads < NORMED_HEADS
        first_weights = tl.load(weights + first_ids, is_normed & mask, 1.0)
        second_weights = tl.load(weights + second_ids, is_normed & mask, 1.0)
        squares = tl.sum(first * first + second * second, 1)[:, None]
        inverse_rms = tl.where(is_normed, tl.rsqrt(squares / HEAD_SIZE + eps), 1.0)
        first = first * inverse_rms * first_weights
        second = second * inverse_rms * second_weights

    scale = tl.where(is_query, score_scale, 1.0)
    new_first = (first * cos - second * sin) * scale
    new_second = (second * cos + first * sin) * scale
    slot = ((block * KV_HEADS + kv_head) * BLOCK_SIZE + position % BLOCK_SIZE) * HEAD_SIZE
    targets = tl.where(is_key, keys + slot, values + slot)
    dtype: tl.constexpr = qkv.dtype.element_ty
    if keys.dtype.element_ty == dtype:
        targets = tl.where(is_query, sources, targets)
    else:
        cached = mask & ~is_query
        tl.store(targets + first_ids, to_fp8(new_first, keys.dtype.element_ty), cached)
        tl.store(targets + second_ids, to_fp8(new_second, keys.dtype.element_ty), cached)
        targets, mask = sources, mask & is_query
    tl.store(targets + first_ids, new_first.to(dtype), mask)
    tl.store(targets + second_ids, new_second.to(dtype), mask)
