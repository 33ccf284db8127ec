"""Attention, between its projections."""

import torch
from torch import Tensor

from tailrace_kernels.cache import AttentionShape, AttentionWeights, CacheStep
from tailrace_kernels.linear import SIGMOID
from tailrace_kernels.verification.attention import AttentionUse
from tailrace_workers.models.layers import ColumnParallelLinear, ModelContext, RowParallelLinear
from tailrace_workers.models.weights import ShardedAxis
from tailrace_workers.protocol.model_shape import AttentionSpec


class Attention:
    def __init__(
        self,
        context: ModelContext,
        spec: AttentionSpec,
        module: str,
        cache_layer: int,
        inputs: int | None = None,
    ) -> None:
        own = context.cache.layers[cache_layer]
        assert isinstance(own, AttentionShape)
        own_queries, own_keys = context.parallel.shard.heads(spec.query_heads, spec.kv_heads)
        query_heads = ShardedAxis(spec.query_heads, own_queries)
        queries = query_heads.scaled(spec.head_size)
        keys = ShardedAxis(spec.kv_heads, own_keys).scaled(spec.head_size)
        projections = [(spec.query, queries)]
        if spec.kv_source is None:
            projections += [(spec.key, keys), (spec.value, keys)]
        self._backend = context.backend
        self._cache_layer = cache_layer
        self._qkv_proj = ColumnParallelLinear(
            context, module, projections, spec.qkv_bias, inputs=inputs
        )
        self._gate_proj = None
        if spec.output_gate:
            gates = [(spec.output_gate, queries)]
            self._gate_proj = ColumnParallelLinear(context, module, gates, spec.qkv_bias)
            context.uses.gates.append((own.output_width, SIGMOID))
        self.out_proj = RowParallelLinear(context, f"{module}.o_proj", queries, spec.output_bias)

        head_norms = _head_norms(context, spec, module, own) if spec.qk_norm else None
        sinks = None
        if spec.sinks:
            sinks = context.as_float32(context.weights.read(f"{module}.sinks", query_heads))
        self._weights = AttentionWeights(head_norms, context.shape.rms_norm_eps, sinks)
        use = AttentionUse(
            own,
            context.cache.block_size,
            rotary_size=spec.rope.rotary_size,
            has_query_scales=spec.rope.query_scaling is not None,
            normed_heads=0 if head_norms is None else len(head_norms),
            has_sinks=spec.sinks,
        )
        context.uses.attention.append(use)

    def __call__(self, hidden_states: Tensor, step: CacheStep) -> Tensor:
        """[tokens, hidden] -> [tokens, query_heads * head_size], the input of `out_proj`"""
        attended = step.attend(self._cache_layer, self._qkv_proj(hidden_states), self._weights)
        if self._gate_proj is None:
            return attended
        return self._backend.gate(self._gate_proj(hidden_states), attended, SIGMOID)


def _head_norms(
    context: ModelContext, spec: AttentionSpec, module: str, own: AttentionShape
) -> Tensor:
    """[normed heads, head_size]"""
    by_head = [context.norm_weight(f"{module}.q_norm", spec.head_size)] * own.query_heads
    if spec.kv_source is None:
        by_head += [context.norm_weight(f"{module}.k_norm", spec.head_size)] * own.kv_heads
        if spec.value_norm:
            by_head += [torch.ones_like(by_head[0])] * own.kv_heads
    return torch.stack(by_head)
