"""Gated DeltaNet, between its projections."""

import torch
from torch import Tensor

from tailrace_kernels.cache import CacheStep, DeltaNetShape, DeltaNetWeights
from tailrace_kernels.verification.delta_net import DeltaNetUse
from tailrace_workers.models.layers import ColumnParallelLinear, ModelContext, RowParallelLinear
from tailrace_workers.models.weights import ShardedAxis
from tailrace_workers.protocol.model_shape import DeltaNetSpec


class DeltaNet:
    def __init__(
        self, context: ModelContext, spec: DeltaNetSpec, module: str, cache_layer: int
    ) -> None:
        own, read = context.cache.layers[cache_layer], context.weights.read
        assert isinstance(own, DeltaNetShape)
        own_values, own_keys = context.parallel.shard.heads(spec.value_heads, spec.key_heads)
        heads = ShardedAxis(spec.value_heads, own_values)
        values = heads.scaled(spec.value_size)
        keys = ShardedAxis(spec.key_heads, own_keys).scaled(spec.key_size)
        outputs = (keys, keys, values, values, heads, heads)
        projections = list(zip(spec.projections, outputs, strict=True))
        self._cache_layer = cache_layer
        self._in_proj = ColumnParallelLinear(context, module, projections)
        self.out_proj = RowParallelLinear(context, f"{module}.out_proj", values)

        channels = 2 * keys.size + values.size
        conv = [
            read(f"{module}.conv1d.weight", part.placed(offset, channels), 1, spec.conv_width)
            for part, offset in [(keys, 0), (keys, keys.size), (values, 2 * keys.size)]
        ]
        self._weights = DeltaNetWeights(
            conv=context.as_float32(torch.cat(conv)[:, 0].T.contiguous()),
            decay_rates=context.as_float32(read(f"{module}.A_log", heads)).exp(),
            decay_biases=context.as_float32(read(f"{module}.dt_bias", heads)),
            norm=context.as_float32(read(f"{module}.norm.weight", spec.value_size)),
            eps=context.shape.rms_norm_eps,
        )
        context.uses.delta_nets.append(DeltaNetUse(own, context.cache.block_size))

    def __call__(self, hidden_states: Tensor, step: CacheStep) -> Tensor:
        """[tokens, hidden] -> [tokens, value_heads * value_size], the input of `out_proj`"""
        return step.delta_net(self._cache_layer, self._in_proj(hidden_states), self._weights)
