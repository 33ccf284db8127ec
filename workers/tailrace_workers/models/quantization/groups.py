"""Fits groups of inputs to a rank's shard, which may begin or end inside one."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from tailrace_kernels.weight import QuantizedWeight, WeightFormat
from tailrace_workers.distributed.sharding import Shard
from tailrace_workers.models.weights import ShardedAxis
from tailrace_workers.protocol.config import EngineConfig, StartupError
from tailrace_workers.protocol.model_shape import AttentionSpec, ModelShape
from tailrace_workers.protocol.quantization import GROUP_MULTIPLE, NARROWINGS, Scheme


def groups_of(scheme: Scheme, inputs: ShardedAxis) -> ShardedAxis:
    """Those that hold some of this rank's inputs."""
    return inputs.in_groups(scheme.group_size or inputs.size)[0]


def shard_weight(
    scheme: Scheme,
    inputs: ShardedAxis,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    row_scales: Tensor | None = None,
) -> QuantizedWeight:
    """A group that is cut becomes several smaller ones with its scale, so no weight changes.

    codes: [..., rows, this rank's inputs]
    scales, zeros: [..., rows, `groups_of` those]
    """
    size = scheme.group_size
    if size is None or (size >= inputs.size and scheme.encoding != "fp4"):
        smaller, scales = None, scales.float()
    else:
        smaller = math.gcd(size, inputs.own.start, inputs.own.stop)
        if smaller < size:
            starts = torch.arange(inputs.own.start, inputs.own.stop, smaller, device=scales.device)
            groups = starts // size - inputs.own.start // size
            scales, zeros = scales[..., groups], None if zeros is None else zeros[..., groups]
    weight_format = WeightFormat(
        encoding=scheme.encoding,
        group_size=smaller,
        scale_dtype=scales.dtype,
        has_zeros=zeros is not None,
        has_row_scales=row_scales is not None,
        allows_fp8_inputs=scheme.fp8_inputs,
    )
    return QuantizedWeight(weight_format, codes, scales, zeros, row_scales)


def check_shards(config: EngineConfig) -> None:
    """Refuses tensor parallelism that would leave a smaller part of a group than kernels take."""
    shape, tp_size = config.shape, config.tensor_parallel_size
    schemes = list(shape.quantization.schemes) if shape.quantization else []
    if config.quantization:
        schemes.append(NARROWINGS[config.quantization])
    if not any(scheme.group_size for scheme in schemes) or _can_shard(shape, tp_size):
        return
    sizes = [str(size) for size in range(1, shape.fewest_heads + 1) if _can_shard(shape, size)]
    raise StartupError(
        f"tensor_parallel_size is {tp_size}, but weights that are quantised in groups can be cut "
        f"only at multiples of {GROUP_MULTIPLE} inputs; these sizes work: {', '.join(sizes)}"
    )


def _can_shard(shape: ModelShape, tp_size: int) -> bool:
    return all(
        # Inputs that are themselves no multiple cannot be in groups at all.
        axis.own.start % GROUP_MULTIPLE == 0 or axis.size % GROUP_MULTIPLE
        for tp_rank in range(tp_size)
        for axis in _sharded_inputs(shape, Shard(range(0), range(0), tp_rank, tp_size))
    )


def _sharded_inputs(shape: ModelShape, shard: Shard) -> Iterator[ShardedAxis]:
    for layer in set(shape.decoder_layers):
        mixer = layer.mixer
        if isinstance(mixer, AttentionSpec):
            heads, shared, size = mixer.query_heads, mixer.kv_heads, mixer.head_size
        else:
            heads, shared, size = mixer.value_heads, mixer.key_heads, mixer.value_size
        yield ShardedAxis(heads, shard.heads(heads, shared)[0]).scaled(size)
        for units in (part.units for part in (layer.mlp, layer.experts) if part):
            yield ShardedAxis(units, shard.units(units))
