"""Rotary position embeddings."""

import math

import numpy as np
import torch
from torch import Tensor

from tailrace_kernels.cache import Rope
from tailrace_workers.protocol.model_shape import RopeScaling, RopeSpec


def rope_tables(spec: RopeSpec, length: int) -> Rope:
    exponents = torch.arange(0, spec.rotary_size, 2) / spec.rotary_size
    frequencies = 1 / spec.theta**exponents
    attention_factor = 1.0
    if scaling := spec.scaling:
        frequencies = _scaled(frequencies, spec.theta, scaling)
        attention_factor = scaling.attention_factor
    if spec.rotated_pairs is not None:
        frequencies[spec.rotated_pairs :] = 0
    # The angles are rounded to float32 because the models were trained with that rounding.
    angles = torch.outer(torch.arange(length), frequencies).numpy().astype(np.float64)
    cos_sin = np.hstack([np.cos(angles), np.sin(angles)]) * attention_factor
    query_scales = None
    if growth := spec.query_scaling:
        query_scales = 1 + growth.beta * torch.log1p(torch.arange(length) // growth.period)
    return Rope(torch.from_numpy(cos_sin).float(), query_scales)


def _scaled(frequencies: Tensor, theta: float, scaling: RopeScaling) -> Tensor:
    if scaling.kind == "longrope":
        return frequencies / torch.tensor(scaling.pair_factors)
    unscaled = _unscaled_shares(frequencies, theta, scaling)
    return torch.lerp(frequencies / scaling.factor, frequencies, unscaled)


def _unscaled_shares(frequencies: Tensor, theta: float, scaling: RopeScaling) -> Tensor:
    """For each pair of a head: 0 to scale its frequency in full, 1 to keep it as it is."""
    if scaling.kind == "linear":
        return torch.zeros_like(frequencies)
    low, high = scaling.low_rotations, scaling.high_rotations
    length = scaling.original_length
    if scaling.kind == "llama3":
        return _ramp(frequencies * length / (2 * math.pi), low, high)
    # YaRN's ramp is linear in the pair's index, where Llama 3's is linear in the rotations.
    pairs = len(frequencies)
    first, last = (pairs * math.log(length / (2 * math.pi * n), theta) for n in (high, low))
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    return 1 - _ramp(torch.arange(pairs), max(first, 0), min(last, 2 * pairs - 1))


def _ramp(values: Tensor, start: float, end: float) -> Tensor:
    if start == end:
        return (values > end).float()
    return ((values - start) / (end - start)).clamp(0, 1)
