"""Runs a test with each kind of bfloat16 instruction that this processor has."""

import pytest

from tailrace_kernels.cpu.intrinsics.target import arithmetics

each_bfloat16_arithmetic = pytest.mark.parametrize(
    "arithmetic",
    [
        pytest.param(name, marks=pytest.mark.skipif(name not in arithmetics(), reason=f"no {name}"))
        for name in ("amx", "avx512_bf16")
    ],
)
