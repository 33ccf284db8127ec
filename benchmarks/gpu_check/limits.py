"""The least time that a workload can take on this device: an estimate from two measured rates."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

from gpu_check.driving import Request
from gpu_check.scale import Scale
from gpu_check.timing import device_seconds
from tailrace_workers.models.quantization.stored import BITS
from tailrace_workers.protocol.model_shape import AttentionSpec, ModelShape
from tailrace_workers.scheduling.cost import projected_width


class Rates(NamedTuple):
    bytes_per_second: float
    flops: float


def measure_rates(scale: Scale) -> Rates:
    """Of a sum over 2 GiB, and of cuBLAS on square matrices."""
    values = torch.ones(scale.of(2**29), device=scale.device)
    side = scale.of(8192)
    left, right = torch.randn(2, side, side, dtype=scale.dtypes[0], device=scale.device)
    return Rates(
        bytes_per_second=values.nbytes / device_seconds(scale, values.sum),
        flops=2 * side**3 / device_seconds(scale, partial(functional.linear, left, right)),
    )


def weight_bytes(shape: ModelShape) -> float:
    """In 16 bits."""
    embeddings = _head_weights(shape) * (1 if shape.tied_embeddings else 2)
    return 2 * (_layer_weights(shape, tokens=math.inf) + embeddings)


def decode_bytes(shape: ModelShape, context: int, tokens: int = 1) -> float:
    """The matrices that a step of so many tokens must read, and `context` cached tokens."""
    bits = BITS[shape.quantization.schemes[0].encoding] if shape.quantization else 16
    weights = _layer_weights(shape, tokens) * bits / 8 + 2 * _head_weights(shape)
    return weights + context * _cached_bytes(shape)


def least_seconds(shape: ModelShape, requests: Sequence[Request], rates: Rates) -> float:
    """The arithmetic, or reading the weights in each step if that is slower, and the KV reads."""
    operations = cached_tokens = 0
    active_weights = _layer_weights(shape, tokens=1)
    if shape.quantization and shape.quantization.schemes[0].fp8_inputs:
        active_weights /= 2  # Tensor cores multiply FP8 at twice the rate.
    query_width = sum(layer.query_heads * layer.head_size for layer in _attention_layers(shape))
    for prompt, sampling in requests:
        length, decodes = len(prompt), sampling.max_tokens - 1
        operations += 2 * (length + decodes) * active_weights
        operations += 2 * sampling.max_tokens * _head_weights(shape)
        operations += 2 * length**2 * query_width
        cached_tokens += decodes * length + decodes * (decodes + 1) // 2
    steps = max(sampling.max_tokens for _, sampling in requests)
    weights = steps * decode_bytes(shape, context=0, tokens=len(requests)) / rates.bytes_per_second
    cache = cached_tokens * _cached_bytes(shape) / rates.bytes_per_second
    return max(operations / rates.flops, weights) + cache


def _layer_weights(shape: ModelShape, tokens: float) -> float:
    """Those that so many tokens use between them, if each picks its experts at random."""
    rows = 0.0
    for layer in shape.decoder_layers:
        rows += projected_width(layer.mixer)
        if (attention := layer.attention) and attention.output_gate:
            rows += attention.query_heads * attention.head_size
        if layer.mlp:
            rows += 3 * layer.mlp.units
        if experts := layer.experts:
            used_share = 1 - (1 - experts.top_k / experts.count) ** tokens
            rows += experts.count * (1 + used_share * 3 * experts.units)
    return rows * shape.hidden_size


def _head_weights(shape: ModelShape) -> int:
    return shape.vocab_size * shape.hidden_size


def _cached_bytes(shape: ModelShape) -> int:
    """One token's keys and values."""
    return sum(4 * layer.kv_heads * layer.head_size for layer in _attention_layers(shape))


def _attention_layers(shape: ModelShape) -> list[AttentionSpec]:
    return [layer.attention for layer in shape.decoder_layers if layer.attention]
