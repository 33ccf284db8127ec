"""AVX-512 has a weight layout of its own. Each layout must be right on every machine."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

needs_x86 = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="compiles for another x86 processor"
)


def run_python(code, cache, **variables):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache)} | variables
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_kernels_are_right_in_the_layout_of_other_processors(cache):
    tests = str(Path(__file__).parent)
    code = f"""
import pytest, tailrace_kernels.cpu.intrinsics.target as target
target.PANEL = 16 if target.PANEL == 32 else 32
chosen = "(matmul_matches or attention_matches or experts_match) and dtype0"
raise SystemExit(pytest.main(["-q", "--noconftest", "-k", chosen, {tests!r}]))
"""
    compiled = cache.mkdir("other-layout")  # Kept between runs, apart from this processor's own.
    assert "20 passed" in run_python(code, compiled, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


@needs_x86
def test_matmul_compiles_to_full_width_avx512(tmp_path):
    code = """
import torch
from tailrace_kernels.cpu.matmul import float_matmul
float_matmul.compile_for(torch.bfloat16)
print(*float_matmul._matmul_tile.inspect_asm().values())
"""
    features = "+avx,+avx2,+fma,+f16c,+avx512f,+avx512vl,+avx512bw,+avx512dq"
    listing = run_python(
        code, tmp_path, NUMBA_CPU_NAME="skylake-avx512", NUMBA_CPU_FEATURES=features
    )
    multiply_adds = [line for line in listing.splitlines() if "vfmadd" in line]
    assert multiply_adds
    assert all("%zmm" in line for line in multiply_adds)


@needs_x86
def test_attention_keeps_its_accumulators_in_avx2s_sixteen_registers(tmp_path):
    code = """
import torch
from tailrace_kernels.cpu.attention import float_attention as attention
from tailrace_kernels.cpu.operation import compile_kernel
compile_kernel(attention.attend, torch.float16)
print(*attention._qk_matmul.inspect_asm().values(), *attention._pv_matmul.inspect_asm().values())
"""
    features = "+avx,+avx2,+fma,+f16c"
    listing = run_python(code, tmp_path, NUMBA_CPU_NAME="znver3", NUMBA_CPU_FEATURES=features)
    innermost = re.finditer(r"^(\.LBB\w+):\n(\t.*\n)*?\tj\w+\t\1$", listing, re.MULTILINE)
    loops = [loop[0] for loop in innermost if "vfmadd" in loop[0]]
    assert len(loops) >= 4  # QK and PV, for full and half tiles.
    assert not [loop for loop in loops if re.search(r"%ymm\d+, .*\(%r[sb]p\)", loop)]
