"""How a gate and a value are combined, for every kernel that does so."""

import math

import triton.language as tl

from tailrace_kernels.gpu.compiler import routine
from tailrace_kernels.linear import Activation

# The tanh form of GELU is `x * sigmoid(x * (linear + cubic * x^2))`.
_GELU_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
_GELU_CUBIC = tl.constexpr(0.044715 * _GELU_LINEAR.value)


def activation_arguments(activation: Activation | None) -> dict[str, str | float | None]:
    """For a kernel that calls `activate`."""
    if activation is None:
        return {"ACTIVATION": None, "alpha": 0.0, "limit": 0.0}
    kind, alpha, limit = activation
    return {"ACTIVATION": kind, "alpha": float(alpha), "limit": float(limit)}


@routine
def times_sigmoid(factor: tl.tensor, argument: tl.tensor) -> tl.tensor:
    return factor / (1 + tl.exp(tl.minimum(-argument, 80.0)))


@routine
def activate(
    gate: tl.tensor, value: tl.tensor, alpha: float, limit: float, ACTIVATION: tl.constexpr
) -> tl.tensor:
    """In float32. No product feeds a plain sum, which only some tilings might contract."""
    if ACTIVATION == "silu":
        result = times_sigmoid(gate, gate) * value
    elif ACTIVATION == "gelu_tanh":
        result = times_sigmoid(gate, gate * tl.fma(gate * gate, _GELU_CUBIC, _GELU_LINEAR)) * value
    elif ACTIVATION == "sigmoid":
        result = times_sigmoid(value, gate)
    else:
        tl.static_assert(ACTIVATION == "clamped_silu")
        gate = tl.minimum(gate, limit)
        result = times_sigmoid(gate, alpha * gate) * (tl.clamp(value, -limit, limit) + 1)
    return result


@routine
def activate_rounded(
    gate: tl.tensor,
    value: tl.tensor,
    alpha: float,
    limit: float,
    ACTIVATION: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """For an epilogue, so that it has the bits of a plain matmul and then `gate`, as under LoRA."""
    gate, value = gate.to(DTYPE).to(tl.float32), value.to(DTYPE).to(tl.float32)
    return activate(gate, value, alpha, limit, ACTIVATION)
