"""Attention, with the norms of heads, RoPE and the cache write."""

import dataclasses
import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace_kernels.backend import Backend
from tailrace_kernels.cache import (
    AttentionBatch,
    AttentionShape,
    AttentionWeights,
    CacheShape,
    KVCache,
    Rope,
)
from tailrace_kernels.verification.batches import STEPS, batch_of, pad_batch, pad_rows
from tailrace_kernels.verification.verifier import Verifier, assert_close, exact_copy

LONG_STEPS = ((1500, 700, 1), (1, 1, 1), (1, 40, 0), (20, 0, 0), (1, 0, 0))
"""Contexts that are split, and pass several restarts of the sums. Too slow for the interpreter."""


class AttentionUse(NamedTuple):
    """All that decides which kernels a layer runs."""

    shape: AttentionShape
    block_size: int = 16
    rotary_size: int | None = None
    """By default, the whole head."""
    has_query_scales: bool = False
    normed_heads: int = 0
    has_sinks: bool = False

    def standalone(self) -> "AttentionUse":
        """Without the layer's place in its model, so that alike layers are equal."""
        source = None if self.shape.kv_source is None else 0
        shape = dataclasses.replace(self.shape, rope=0, pool=0, kv_source=source)
        return self._replace(shape=shape)


class _Layers:
    """The layer under test, after its source of keys and values if it has one."""

    def __init__(self, verifier: Verifier, use: AttentionUse, max_length: int) -> None:
        shape = use.standalone().shape
        source = dataclasses.replace(shape, kv_source=None)
        layers = (source,) if shape.kv_source is None else (source, shape)
        self._widths = [layer.input_width for layer in layers]
        self.input_width = sum(self._widths)
        self._shape = CacheShape(layers, use.block_size, max_length)
        self._rope = _rope(use, max_length)
        # Near 1, since larger scores would magnify the rounding of keys.
        norms = 1 + verifier.random(use.normed_heads, shape.head_size).float() / 4
        self._weights = AttentionWeights(
            head_norms=norms if use.normed_heads else None,
            eps=1e-5,
            sinks=verifier.random(shape.query_heads).float() * 2 if use.has_sinks else None,
        )
        # With a larger scale, such as Gemma 4's 1, random scores would be as large.
        self.input_scale = min(1.0, (shape.score_scale * shape.head_size**0.5) ** -0.5)
        if use.normed_heads:
            norms *= self.input_scale

    def cache(self, backend: Backend, blocks: int) -> KVCache:
        return backend.kv_cache(self._shape, [blocks], [self._rope])

    def run(self, cache: KVCache, batch: AttentionBatch, inputs: Tensor) -> Tensor:
        """[tokens, input_width] -> the outputs of the layers, side by side"""
        step = cache.begin_step(batch)
        by_layer = enumerate(torch.split(inputs, self._widths, dim=1))
        outs = [step.attend(layer, qkv.contiguous(), self._weights) for layer, qkv in by_layer]
        return torch.cat(outs, dim=1)


def check_attention(
    verifier: Verifier,
    use: AttentionUse,
    steps: Sequence[Sequence[int]] = STEPS,
    first_block: int = 0,
    padding: int = 0,
) -> None:
    """Run ragged `steps` through shuffled blocks that held NaN before.

    The backend under test uses the blocks from `first_block` on, and its steps end in `padding`
    tokens and as many empty sequences.
    """
    block_size = use.block_size
    lengths = [sum(counts) for counts in zip(*steps, strict=True)]
    needed = [math.ceil(length / block_size) for length in lengths]
    blocks = 1 + sum(needed)
    unused = random.Random(0).sample(range(1, blocks), blocks - 1)
    listed = [[unused.pop() for _ in range(n)] + [0] * (max(needed) - n) for n in needed]
    listed.append([0] * max(needed))
    tables = torch.tensor(listed, dtype=torch.int32, device=verifier.backend.device)
    layers = _Layers(verifier, use, max(needed) * block_size)
    ours = layers.cache(verifier.backend, first_block + blocks)
    reference = layers.cache(verifier.reference, blocks)

    # Block 0 stands in every stale entry.
    whole_blocks = [count * block_size for count in [*needed, 1]]
    poison = batch_of([0] * len(whole_blocks), whole_blocks, tables + first_block)
    layers.run(ours, poison, verifier.random(sum(whole_blocks), layers.input_width) * torch.nan)

    # Normed values differ in their last bit, so the two caches may round one to either side.
    norms_values = use.normed_heads > use.shape.query_heads + use.shape.kv_heads
    cached = verifier.backend.cache_dtypes.values
    precision = cached if norms_values or cached == torch.bfloat16 else None
    done = [0] * len(lengths)
    for counts in steps:
        if window := use.shape.window:
            for row, start in enumerate(done):
                tables[row, : max(start + 1 - window, 0) // block_size] = 0
        inputs = verifier.random(sum(counts), layers.input_width) * layers.input_scale
        padded = pad_batch(batch_of(done, counts, tables + first_block), padding)
        out = layers.run(ours, padded, pad_rows(inputs, padding))
        if verifier.use_reference:
            expected = layers.run(reference, batch_of(done, counts, tables), exact_copy(inputs))
            verifier.compare(out, pad_rows(expected, padding, value=0), precision)
        done = [start + count for start, count in zip(done, counts, strict=True)]


def check_attention_invariance(
    verifier: Verifier,
    use: AttentionUse,
    length: int = 1300,
    decodes: int = 600,
    others: Sequence[Backend] = (),
) -> None:
    """Parts of one prompt, in any step, must have the bits of its whole prefill.

    So they must on `others`, which are this backend with other tilings. Rounding to 16 bits hides
    all but a few differences in the sums, so it takes many `decodes` to show one.
    """
    blocks = math.ceil(length / use.block_size)
    table = torch.randperm(blocks, generator=verifier.generator).int().to(verifier.backend.device)
    layers = _Layers(verifier, use, length)
    inputs = verifier.random(length, layers.input_width) * layers.input_scale
    third, last = length // 3, length - 1
    spread = [(last - index * length // decodes, 1) for index in range(decodes)]
    steps = [  # Each sequence's first position and tokens. Small steps are split.
        [(0, length)],
        spread,
        *([decode] for decode in spread[:: math.ceil(math.sqrt(decodes))]),
        [(length - 3, 3)],
        [(last, 1), (third, third + 1), (1, 2), (0, 1)],
    ]
    expected = None
    for backend in (verifier.backend, *others):
        cache = layers.cache(backend, blocks)
        for step in steps:
            starts, counts = zip(*step, strict=True)
            batch = batch_of(starts, counts, table.repeat(len(step), 1))
            out = layers.run(cache, batch, inputs[batch.positions])
            expected = out if expected is None else expected
            assert_close(out, expected[batch.positions])


def _rope(use: AttentionUse, max_length: int) -> Rope:
    pairs = (use.rotary_size or use.shape.head_size) // 2
    angles = torch.outer(torch.arange(max_length), torch.linspace(1, 0.01, pairs))
    query_scales = torch.linspace(0.5, 1.2, max_length) if use.has_query_scales else None
    return Rope(torch.cat([angles.cos(), angles.sin()], 1), query_scales)
