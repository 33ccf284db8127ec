"""The cache of all layers, and a step as a loop over its sequences."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from tailrace_kernels.cache import (
    NO_ATTENTION_WEIGHTS,
    AttentionBatch,
    AttentionWeights,
    CacheDtypes,
    CacheShape,
    DeltaNetShape,
    DeltaNetWeights,
    Rope,
)
from tailrace_kernels.reference.attention import AttentionLayer
from tailrace_kernels.reference.delta_net import DeltaNetLayer


class ReferenceCache:
    def __init__(
        self,
        shape: CacheShape,
        blocks: Sequence[int],
        ropes: Sequence[Rope],
        dtypes: CacheDtypes,
        device: torch.device,
    ) -> None:
        self.shape = shape
        self.attention: dict[int, AttentionLayer] = {}
        self.delta_nets: dict[int, DeltaNetLayer] = {}
        ropes, block_size = [rope.to(device) for rope in ropes], shape.block_size
        for index, layer in enumerate(shape.layers):
            if isinstance(layer, DeltaNetShape):
                states = blocks[layer.pool]
                self.delta_nets[index] = DeltaNetLayer(layer, block_size, states, device)
            elif layer.kv_source is None:
                self.attention[index] = AttentionLayer.allocate(
                    layer, block_size, ropes[layer.rope], blocks[layer.pool], dtypes
                )
            else:
                source = self.attention[layer.kv_source]
                self.attention[index] = AttentionLayer(
                    layer, block_size, ropes[layer.rope], source.keys, source.values
                )

    def copy_state(self, source: int, target: int) -> None:
        for layer in self.delta_nets.values():
            layer.conv_inputs[target] = layer.conv_inputs[source]
            layer.matrices[target] = layer.matrices[source]

    def prefault(self) -> None:
        for attention in self.attention.values():
            attention.keys.zero_()
            attention.values.zero_()
        for delta_net in self.delta_nets.values():
            delta_net.matrices.zero_()

    def begin_step(self, batch: AttentionBatch) -> "ReferenceStep":
        return ReferenceStep(self, batch)


class ReferenceStep:
    def __init__(self, cache: ReferenceCache, batch: AttentionBatch) -> None:
        self._cache = cache
        self._batch = batch

    def attend(
        self, layer: int, qkv: Tensor, weights: AttentionWeights = NO_ATTENTION_WEIGHTS
    ) -> Tensor:
        return self._by_sequence(layer, qkv, partial(self._cache.attention[layer], weights=weights))

    def delta_net(self, layer: int, inputs: Tensor, weights: DeltaNetWeights) -> Tensor:
        compute = partial(self._cache.delta_nets[layer], weights=weights)
        return self._by_sequence(layer, inputs, compute)

    def _by_sequence(
        self, layer: int, inputs: Tensor, compute: Callable[[Tensor, int, Tensor], Tensor]
    ) -> Tensor:
        batch, shape = self._batch, self._cache.shape.layers[layer]
        tables = batch.block_tables[shape.pool]
        out = inputs.new_zeros(len(inputs), shape.output_width)
        for first, stop in pairwise(batch.query_starts.tolist()):
            if first < stop:
                start, table = int(batch.positions[first]), tables[batch.table_rows[first]]
                out[first:stop] = compute(inputs[first:stop], start, table)
        return out
