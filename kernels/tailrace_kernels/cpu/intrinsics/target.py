"""What the kernels know about the processor that they are compiled for."""

import ctypes
import math
import os
import platform
import sys
from pathlib import Path

import numba
import psutil
from llvmlite import binding
from numba.np.ufunc.parallel import threading_layer

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


def _features() -> frozenset[str]:
    chosen = vars(numba.config)["CPU_FEATURES"]
    listed = binding.get_host_cpu_features().flatten() if chosen is None else chosen
    return frozenset(name[1:] for name in listed.split(",") if name.startswith("+"))


HAS_AVX512 = "avx512f" in _features()

PANEL = 32 if HAS_AVX512 else 16
"""Outputs in one panel of a packed weight: two registers on x86, four on Arm."""


def converts_float16() -> bool:
    """Without the instruction, LLVM would call a helper that Numba does not link."""
    return platform.machine() != "x86_64" or "f16c" in _features()


def arithmetics() -> list[str]:
    """Those for bfloat16 weights, the fastest first. This also asks Linux to allow AMX."""
    if "avx512bf16" not in _features():
        return ["float32"]
    if "amx-bf16" not in _features() or sys.platform != "linux":
        return ["avx512_bf16", "float32"]
    is_allowed = ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA) == 0
    # On these processors, bfloat16 in vectors is slower than float32.
    return [*(["amx"] if is_allowed else []), "float32", "avx512_bf16"]


def thread_count() -> int:
    """One thread for each core that this process may use: all of them spin at every barrier."""
    allowed: int = vars(numba.config)["NUMBA_NUM_THREADS"]
    if "NUMBA_NUM_THREADS" in os.environ:
        return allowed
    return min(allowed, psutil.cpu_count(logical=False) or allowed, _container_cores() or allowed)


def has_fast_threads() -> bool:
    """False for Numba's fallback pool, which sleeps between kernels. Threads must have started."""
    return bool(threading_layer() != "workqueue")


def _container_cores() -> int | None:
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
    except OSError:
        return None
    return None if quota == "max" else math.ceil(int(quota) / int(period))
