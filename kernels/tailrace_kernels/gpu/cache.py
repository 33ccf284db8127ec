"""The cache of all layers, and the plans that a step's layers share."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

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
from tailrace_kernels.gpu.attention import AttentionVariant, Launcher
from tailrace_kernels.gpu.attention_plan import make_plan
from tailrace_kernels.gpu.card import Card
from tailrace_kernels.gpu.delta_net import DeltaNetLayer, plan_states
from tailrace_kernels.gpu.rope import rotate_and_cache
from tailrace_kernels.gpu.tilings import Tilings

_NO_WINDOW = 2**30
_MAX_HEAD_SIZE = 512


class _AttentionLayer(NamedTuple):
    """keys, values: [blocks, kv_heads, block_size, head_size]"""

    shape: AttentionShape
    keys: Tensor
    values: Tensor
    rope: Rope
    prefills: Launcher
    decodes: Launcher

    @property
    def window(self) -> int:
        return self.shape.window or _NO_WINDOW

    def launchers(self, batch: AttentionBatch) -> list[Launcher]:
        return [self.decodes] if batch.only_decodes else [self.prefills, self.decodes]


class PagedCache:
    def __init__(
        self,
        shape: CacheShape,
        blocks: Sequence[int],
        ropes: Sequence[Rope],
        device: torch.device,
        dtypes: CacheDtypes,
        card: Card,
        batch_invariant: bool,
        tilings: Tilings,
    ) -> None:
        @cache  # Layers with the same heads share its buffers.
        def launcher(variant: AttentionVariant) -> Launcher:
            return Launcher(variant, tilings, device, card.num_sms)

        dtype, stored = dtypes.conv_inputs, dtypes.keys
        if stored == torch.float8_e4m3fn and not card.has_fp8:
            stored = torch.uint8
        self.block_size = shape.block_size
        self.attention: dict[int, _AttentionLayer] = {}
        self.delta_nets: dict[int, DeltaNetLayer] = {}
        ropes = [rope.to(device) for rope in ropes]
        for index, layer in enumerate(shape.layers):
            if isinstance(layer, DeltaNetShape):
                self.delta_nets[index] = DeltaNetLayer(layer, blocks[layer.pool], device, dtype)
                continue
            if layer.head_size % 2 or layer.head_size > _MAX_HEAD_SIZE:
                raise ValueError(
                    f"The triton backend needs an even head size up to {_MAX_HEAD_SIZE}, "
                    f"not {layer.head_size}"
                )
            if layer.kv_source is None:
                size = (blocks[layer.pool], layer.kv_heads, shape.block_size, layer.head_size)
                keys, values = (torch.empty(size, dtype=stored, device=device) for _ in range(2))
            else:
                source = self.attention[layer.kv_source]
                keys, values = source.keys, source.values
            prefills, decodes = (
                launcher(AttentionVariant.of(layer, dtype, is_decode, batch_invariant))
                for is_decode in (False, True)
            )
            self.attention[index] = _AttentionLayer(
                layer, keys, values, ropes[layer.rope], prefills, decodes
            )

    def copy_state(self, source: int, target: int) -> None:
        for layer in self.delta_nets.values():
            layer.conv_inputs[target] = layer.conv_inputs[source]
            layer.matrices[target] = layer.matrices[source]

    def prefault(self) -> None:
        """A GPU supplies memory when it is allocated."""

    def begin_step(self, batch: AttentionBatch) -> "PagedStep":
        return PagedStep(self, batch)


class PagedStep:
    """The host uses only the batch's sizes, so this neither waits nor breaks a CUDA graph."""

    def __init__(self, cache: PagedCache, batch: AttentionBatch) -> None:
        self._cache = cache
        self._batch = batch
        kinds = dict.fromkeys(
            (launcher.rules, layer.window)
            for layer in cache.attention.values()
            for launcher in layer.launchers(batch)
        )
        self._plans = {(rules, window): make_plan(batch, rules, window) for rules, window in kinds}
        pools = dict.fromkeys(layer.shape.pool for layer in cache.delta_nets.values())
        self._state_plans = {pool: plan_states(batch, pool, cache.block_size) for pool in pools}

    def attend(
        self, layer: int, qkv: Tensor, weights: AttentionWeights = NO_ATTENTION_WEIGHTS
    ) -> Tensor:
        own, batch = self._cache.attention[layer], self._batch
        out = qkv.new_empty(len(qkv), own.shape.output_width)
        rotate_and_cache(own.shape, qkv, own.keys, own.values, out, own.rope, batch, weights)
        for launcher in own.launchers(batch):
            launcher.launch(
                plan=self._plans[launcher.rules, own.window],
                qkv=qkv,
                keys=own.keys,
                values=own.values,
                sinks=weights.sinks,
                out=out,
                block_tables=batch.block_tables[own.shape.pool],
                window=own.window,
            )
        return out

    def delta_net(self, layer: int, inputs: Tensor, weights: DeltaNetWeights) -> Tensor:
        own = self._cache.delta_nets[layer]
        return own(inputs, weights, self._state_plans[own.shape.pool], self._batch.query_starts)
