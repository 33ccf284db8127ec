"""The cache of all layers, and the operations that a step runs on it."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from tailrace_kernels.cache import (
    NO_ATTENTION_WEIGHTS,
    AttentionBatch,
    AttentionShape,
    AttentionWeights,
    CacheDtypes,
    CacheShape,
    DeltaNetShape,
    DeltaNetWeights,
    Rope,
)
from tailrace_kernels.cpu import delta_net, dot_products, pointwise
from tailrace_kernels.cpu.attention import float_attention, kv_blocks, pair_attention, pair_blocks
from tailrace_kernels.cpu.intrinsics.memory import allocate, prefault_in_background
from tailrace_kernels.cpu.intrinsics.vector import LANES
from tailrace_kernels.cpu.operation import Batch, Executor

_WIDEST_LOAD = 4 * LANES


class PagedCache:
    """It is its own `CacheStep`, since the executor holds the batch."""

    def __init__(
        self,
        shape: CacheShape,
        blocks: Sequence[int],
        ropes: Sequence[Rope],
        dtypes: CacheDtypes,
        arithmetic: str,
        executor: Executor,
    ) -> None:
        self._shape = shape
        self._ropes = [rope.to(torch.device("cpu")) for rope in ropes]
        self._executor = executor
        self._arithmetic = arithmetic
        self._holds_pairs = dtypes.keys == torch.bfloat16
        self._kernels = pair_attention if self._holds_pairs else float_attention
        # Keys and values, or the convolution's inputs and the matrices.
        self._tensors: dict[int, tuple[Tensor, Tensor]] = {}
        self._states: list[Tensor] = []  # The same, by state.
        # Layers with as many query heads to a KV head share a tiling of each step.
        self._groups: list[int] = []
        for index, layer in enumerate(shape.layers):
            count = blocks[layer.pool]
            if isinstance(layer, DeltaNetShape):
                self._tensors[index] = (
                    _allocate(count * (layer.conv_width - 1) * layer.channels, dtypes.conv_inputs),
                    _allocate(count * layer.output_width * layer.key_size, torch.float32),
                )
                self._states += (
                    each[:-_WIDEST_LOAD].view(count, -1) for each in self._tensors[index]
                )
                continue
            if layer.kv_source is None:
                size = count * layer.kv_heads * shape.block_size * layer.head_size
                self._tensors[index] = _allocate(size, dtypes.keys), _allocate(size, dtypes.values)
            if (group := layer.query_heads // layer.kv_heads) not in self._groups:
                self._groups.append(group)

    def copy_state(self, source: int, target: int) -> None:
        for states in self._states:
            states[target] = states[source]

    def prefault(self) -> None:
        prefault_in_background([tensor for pair in self._tensors.values() for tensor in pair])

    def begin_step(self, batch: AttentionBatch) -> "PagedCache":
        with self._executor.unchecked():  # A replay is given its own batch.
            query_starts = list(dict.fromkeys(batch.query_starts.tolist()))  # Without the padding.
            tile_starts: list[int] = []
            tiling_starts = [0]
            for group in self._groups:
                tile_starts += _tile_starts(query_starts, group, self._kernels.TILE_ROWS)
                tiling_starts.append(len(tile_starts))
            _, table_height, table_width = batch.block_tables.shape
            record = Batch(
                positions=_as_int32(batch.positions),
                table_rows=_as_int32(batch.table_rows),
                query_starts=_as_int32(batch.query_starts),
                block_tables=_as_int32(batch.block_tables),
                tile_starts=torch.from_numpy(np.array(tile_starts, np.int32)),
                tiling_starts=torch.from_numpy(np.array(tiling_starts, np.int32)),
                sequences=len(query_starts) - 1,
                table_height=table_height,
                table_width=table_width,
            )
        self._executor.use_batch(record)
        return self

    def attend(
        self, layer: int, qkv: Tensor, weights: AttentionWeights = NO_ATTENTION_WEIGHTS
    ) -> Tensor:
        shape, executor = self._shape.layers[layer], self._executor
        assert isinstance(shape, AttentionShape)
        if weights.head_norms is not None:
            norm_args = pointwise.RmsNormArgs(
                rows=qkv,
                weights=weights.head_norms,
                out=qkv,
                heads=len(weights.head_norms),
                head_size=shape.head_size,
                eps=weights.eps,
            )
            executor.submit(pointwise.rms_norm, norm_args)
        keys, values = self._tensors[layer if shape.kv_source is None else shape.kv_source]
        rope = self._ropes[shape.rope]
        group = shape.query_heads // shape.kv_heads
        tile_rows = self._kernels.TILE_ROWS
        scratch_stride = self._kernels.scratch_stride(shape.head_size, self._shape.max_length)
        unit = dot_products.compile_for(self._arithmetic).address if self._holds_pairs else 0
        out = executor.output(qkv.shape[0], shape.output_width)
        args = kv_blocks.AttentionArgs(
            qkv=qkv,
            keys=keys,
            values=values,
            cos_sin=rope.cos_sin,
            query_scales=rope.query_scales,
            sinks=weights.sinks,
            out=out,
            scratch=executor.scratch((tile_rows + 1) * scratch_stride),
            scratch_stride=scratch_stride,
            query_heads=shape.query_heads,
            kv_heads=shape.kv_heads,
            written_heads=shape.kv_heads if shape.kv_source is None else 0,
            head_size=shape.head_size,
            rotary_size=rope.cos_sin.shape[1],
            block_size=self._shape.block_size,
            window=shape.window or self._shape.max_length,
            score_scale=shape.score_scale,
            pool=shape.pool,
            tiling=self._groups.index(group),
            dot_products=unit,
        )
        pieces_per_token = shape.kv_heads * math.ceil(group / tile_rows)
        if self._holds_pairs:
            executor.submit(pair_blocks.rotate_and_cache_pairs, args)
            executor.submit(pair_attention.attend_pairs, args, pieces_per_token=pieces_per_token)
        else:
            executor.submit(kv_blocks.rotate_and_cache, args, values.dtype)
            executor.submit(float_attention.attend, args, values.dtype, pieces_per_token)
        return out

    def delta_net(self, layer: int, inputs: Tensor, weights: DeltaNetWeights) -> Tensor:
        shape, executor = self._shape.layers[layer], self._executor
        assert isinstance(shape, DeltaNetShape)
        conv_inputs, matrices = self._tensors[layer]
        out = executor.output(inputs.shape[0], shape.output_width)
        args = delta_net.DeltaNetArgs(
            inputs=inputs,
            conv_inputs=conv_inputs,
            matrices=matrices,
            conv=weights.conv,
            decay_rates=weights.decay_rates,
            decay_biases=weights.decay_biases,
            norm=weights.norm,
            out=out,
            scratch=executor.scratch(delta_net.SCRATCH_FLOATS),
            eps=weights.eps,
            key_heads=shape.key_heads,
            value_heads=shape.value_heads,
            key_size=shape.key_size,
            value_size=shape.value_size,
            channels=shape.channels,
            conv_width=shape.conv_width,
            block_size=self._shape.block_size,
            pool=shape.pool,
        )
        all_heads = 2 * shape.key_heads + shape.value_heads
        executor.submit(delta_net.convolve, args, pieces_per_token=all_heads)
        executor.submit(delta_net.recur, args, pieces_per_token=shape.value_heads)
        return out


def _allocate(count: int, dtype: torch.dtype) -> Tensor:
    """Loads take whole vectors, and may pass the end of the last block."""
    return allocate(count + _WIDEST_LOAD, dtype)


def _as_int32(tensor: Tensor) -> Tensor:
    """The kernels are called by address, so nothing else checks the types of a `Batch`."""
    return tensor.int().contiguous()


def _tile_starts(query_starts: list[int], group: int, tile_rows: int) -> list[int]:
    """Each tile's first row (token * group + head in the group), and then the number of rows."""
    bounds = [start * group for start in query_starts]
    starts = [row for start, stop in pairwise(bounds) for row in range(start, stop, tile_rows)]
    return [*starts, bounds[-1]]
