"""Random weights in a quantised checkpoint's format, for measuring speed without a download."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tailrace_kernels.weight import DEFAULT_ZEROS, LinearWeight
from tailrace_workers.models.quantization.groups import groups_of, shard_weight
from tailrace_workers.models.quantization.stored import BITS
from tailrace_workers.models.weights import DummyWeights, ShardedAxis
from tailrace_workers.protocol.quantization import GROUP_MULTIPLE, NVFP4_GROUP_SIZE, Quantization

_LARGEST_WEIGHT = 0.03
_LARGEST_VALUES = {"int8": 128, "int4": 8, "fp8": 240, "fp4": 6}


class QuantizedDummyWeights:
    """Every layer has the config's first scheme, but for the head. mxfp4 is for experts alone."""

    dtype = DummyWeights.dtype

    def __init__(self, floats: DummyWeights, quantization: Quantization) -> None:
        self._floats = floats
        self._method = quantization.method
        self._scheme = quantization.schemes[0]

    def has(self, name: str) -> bool:
        return False

    def read(self, name: str, *axes: int | ShardedAxis) -> Tensor:
        return self._floats.read(name, *axes)

    def read_matrix(
        self, name: str, *axes: int | ShardedAxis, transposed: bool = False
    ) -> LinearWeight:
        is_left_out = ".experts." not in name if self._method == "mxfp4" else "lm_head" in name
        has_odd_inputs = self._scheme.group_size and ShardedAxis.of(axes[-1]).size % GROUP_MULTIPLE
        if is_left_out or has_odd_inputs:
            return self._floats.read_matrix(name, *axes, transposed=transposed)
        return self.read_stacked([name], *axes)[0]

    def read_stacked(self, names: Sequence[str], *axes: int | ShardedAxis) -> LinearWeight:
        scheme, device = self._scheme, self._floats.device
        *outer, inputs = map(ShardedAxis.of, axes)
        rows = (len(names), *(len(axis.own) for axis in outer))
        codes = torch.empty(*rows, len(inputs.own), dtype=torch.uint8, device=device)
        codes.random_(2 ** BITS[scheme.encoding], generator=self._floats.generator(names[0]))
        if scheme.encoding == "fp8":
            codes &= 0xF7  # So that none is NaN.

        def filled(value: float, dtype: torch.dtype, *groups: int) -> Tensor:
            return torch.full((*rows, *groups), value, device=device).to(dtype)

        scale = _LARGEST_WEIGHT / _LARGEST_VALUES[scheme.encoding]
        groups = len(groups_of(scheme, inputs).own)
        if scheme.encoding == "fp4" and scheme.group_size == NVFP4_GROUP_SIZE:
            scales = filled(1.0, torch.float8_e4m3fn, groups)
            return shard_weight(scheme, inputs, codes, scales, None, filled(scale, torch.float32))
        zeros = None
        if scheme.has_zeros:
            zeros = filled(DEFAULT_ZEROS[scheme.encoding], torch.uint8, groups)
        return shard_weight(scheme, inputs, codes, filled(scale, torch.bfloat16, groups), zeros)
