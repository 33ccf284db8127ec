"""AVX-512 has a weight layout of its own. Each layout must be right on every machine."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest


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


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for another x86 processor")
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
