"""Attention for one sequence, which gathers all the keys and values that it sees."""

import torch
from torch import Tensor

from tailrace_kernels.cache import AttentionShape, AttentionWeights, CacheDtypes, Rope
from tailrace_kernels.reference.pointwise import rms_norm


class AttentionLayer:
    def __init__(
        self, shape: AttentionShape, block_size: int, rope: Rope, keys: Tensor, values: Tensor
    ) -> None:
        """`keys` and `values` are [blocks * block_size, kv_heads, head_size]."""
        self._shape = shape
        self._block_size = block_size
        self._rope = rope
        self.keys = keys
        self.values = values

    @classmethod
    def allocate(
        cls, shape: AttentionShape, block_size: int, rope: Rope, blocks: int, dtypes: CacheDtypes
    ) -> "AttentionLayer":
        size = (blocks * block_size, shape.kv_heads, shape.head_size)
        keys = rope.cos_sin.new_empty(size, dtype=dtypes.keys)
        return cls(shape, block_size, rope, keys, keys.new_empty(size, dtype=dtypes.values))

    def __call__(self, qkv: Tensor, start: int, table: Tensor, weights: AttentionWeights) -> Tensor:
        """The tokens from the position `start` on. `table` is the sequence's row of blocks."""
        shape = self._shape
        stop = start + len(qkv)
        first = max(start + 1 - shape.window, 0) if shape.window else 0
        positions = torch.arange(first, stop, device=qkv.device)
        slots = table[positions // self._block_size].long() * self._block_size
        slots += positions % self._block_size
        new = slice(start - first, None)

        heads = qkv.view(len(qkv), shape.input_heads, shape.head_size)
        if weights.head_norms is not None:
            normed = heads[:, : len(weights.head_norms)]
            normed.copy_(rms_norm(normed, weights.head_norms, weights.eps))
        cos_sin = self._rope.cos_sin[start:stop, None]
        queries = _rotate(heads[:, : shape.query_heads], cos_sin) * shape.score_scale
        if self._rope.query_scales is not None:
            queries *= self._rope.query_scales[start:stop, None, None]
        if shape.kv_source is None:
            keys, values = heads[:, shape.query_heads :].chunk(2, dim=1)
            self.keys[slots[new]] = _saturated(_rotate(keys, cos_sin), self.keys.dtype)
            self.values[slots[new]] = _saturated(values, self.values.dtype)

        distances = positions[new, None] - positions
        visible = (distances >= 0) & (distances < (shape.window or stop))
        keys, values = self.keys[slots].float(), self.values[slots].float()
        return _attention(queries, keys, values, visible, weights.sinks).flatten(1)


def _saturated(values: Tensor, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(dtype).max
    return values.clamp(-largest, largest).to(dtype)


def _rotate(heads: Tensor, cos_sin: Tensor) -> Tensor:
    rotary_size = cos_sin.shape[-1]
    cos, sin = cos_sin.chunk(2, dim=-1)
    first, second = heads[..., :rotary_size].chunk(2, dim=-1)
    rest = heads[..., rotary_size:]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def _attention(
    queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, sinks: Tensor | None
) -> Tensor:
    """`queries` are [tokens, heads, size], and `keys` and `values` [length, kv_heads, size]."""
    kv_heads = keys.shape[1]
    scores = torch.einsum("thgd,lhd->hgtl", torch.unflatten(queries, 1, (kv_heads, -1)), keys)
    scores.masked_fill_(~visible, -torch.inf)
    probs = scores.softmax(-1)
    if sinks is not None:
        # The share of the whole softmax that the keys are left with.
        probs *= (scores.logsumexp(-1, keepdim=True) - sinks.view(kv_heads, -1, 1, 1)).sigmoid()
    return torch.einsum("hgtl,lhd->thgd", probs, values)
