"""What every check needs: the two backends, random inputs and the tolerance."""

import torch
from torch import Tensor

from tailrace_kernels.backend import Backend
from tailrace_kernels.reference.backend import ReferenceBackend
from tailrace_kernels.weight import LinearWeight, QuantizedWeight, WeightFormat

_TOLERANCES = {
    torch.bfloat16: 4e-2,
    torch.float16: 5e-3,
    torch.float32: 1e-4,
    torch.float8_e4m3fn: 0.15,
}
_TYPICAL_CODES = {"int8": 128, "int4": 8, "fp8": 128, "fp4": 4}


class Verifier:
    def __init__(self, backend: Backend, use_reference: bool = True) -> None:
        """Without the reference, the same kernels are launched, and so compiled and loaded."""
        self.backend = backend
        self.use_reference = use_reference
        # With the same type for cached values, so that its rounding is not counted as an error.
        cached = backend.cache_dtypes.values
        is_fp8 = cached == torch.float8_e4m3fn
        dtype = backend.activation_dtype if is_fp8 else cached
        self.reference = ReferenceBackend(backend.device, dtype, fp8_cache=is_fp8)
        self.generator = torch.Generator().manual_seed(0)

    def random(self, *size: int) -> Tensor:
        """Normally distributed, as an activation of the backend."""
        values = torch.randn(size, generator=self.generator)
        return values.to(self.backend.device, self.backend.activation_dtype)

    def random_weight(self, *size: int) -> Tensor:
        """Small integers over a power of two survive any weight type. This keeps sums near 1."""
        inputs = size[-1]
        divisor: int = 2 ** (1 + ((inputs - 1).bit_length() + 1) // 2)
        return (self.random(*size) * 2).round() / divisor

    def random_matrix(self, weight_format: WeightFormat | None, *size: int) -> LinearWeight:
        """Any codes, with scales that keep sums near 1."""
        if weight_format is None:
            return self.random_weight(*size)
        *rows, inputs = size
        groups = (*rows, inputs // (weight_format.group_size or inputs))
        count = 256 if weight_format.encoding in ("int8", "fp8") else 16
        codes = torch.randint(count, size, generator=self.generator, dtype=torch.uint8)
        if weight_format.encoding == "fp8":
            codes[codes & 0x7F == 0x7F] = 0  # These two are NaN.
        scale = 1 / (_TYPICAL_CODES[weight_format.encoding] * inputs**0.5)
        scales = 0.5 + torch.rand(groups, generator=self.generator)
        zeros = row_scales = None
        if weight_format.has_zeros:
            zeros = torch.randint(count, groups, generator=self.generator, dtype=torch.uint8)
        if weight_format.has_row_scales:
            row_scales = scale * (0.5 + torch.rand(rows, generator=self.generator))
        else:
            scales *= scale
        scales = scales.to(weight_format.scale_dtype)
        weight = QuantizedWeight(weight_format, codes, scales, zeros, row_scales)
        return weight.to(self.backend.device)

    def compare(self, ours: Tensor, expected: Tensor, precision: torch.dtype | None = None) -> None:
        """Within the rounding of the type `precision`, which by default is the activations'."""
        tolerance = _TOLERANCES[precision or self.backend.activation_dtype]
        assert_close(ours.float(), expected, atol=tolerance, rtol=tolerance)


def assert_close(ours: Tensor, expected: Tensor, atol: float = 0, rtol: float = 0) -> None:
    """torch's own check takes most of a second to import, so it only explains a mismatch."""
    is_alike = ours.shape == expected.shape and ours.dtype == expected.dtype
    if not (is_alike and torch.allclose(ours, expected, atol=atol, rtol=rtol)):
        torch.testing.assert_close(ours, expected, atol=atol, rtol=rtol)


def exact_copy(rows: Tensor) -> Tensor:
    """For the reference, since an operation may overwrite its input."""
    return rows.to(torch.float32, copy=True)


def shortened(size: int, about: int) -> int:
    """The remainder stays, since Triton compiles anew for a size that 16 does not divide."""
    return min(size, about - about % 16 + size % 16)
