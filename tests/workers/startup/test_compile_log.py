"""The log says "compiling" only when a kernel is not in its compiler's cache."""

import logging
from unittest.mock import Mock

import numba
import pytest
import triton
from triton.backends.compiler import GPUTarget

from tailrace_workers.startup import compile_log
from tailrace_workers.startup.compile_log import logged_compiles

EMPTY_TRITON_KERNEL = "module { tt.func public @empty() { tt.return } }"


def double(number):
    return 2 * number


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_only_a_miss_of_the_cache_is_logged(backend, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compile_log, "_SECONDS_BETWEEN_LINES", 0)
    caplog.set_level(logging.INFO, "tailrace_workers")
    (source := tmp_path / "empty.ttir").write_text(EMPTY_TRITON_KERNEL)
    advance = Mock()

    def start():
        caplog.clear()
        with logged_compiles(backend, advance, quiet=False):
            for number, capability in [(1, 80), (1.5, 90)]:
                if backend == "cpu":
                    numba.njit(cache=True)(double)(number)
                else:
                    triton.compile(str(source), target=GPUTarget("cuda", capability, 32))
        return caplog.messages

    first, second, last = start()
    assert first.startswith(f"Compiling the {backend} kernels.")
    assert second == "Compiling: 2 functions so far."
    assert last.startswith("Compiled 2 functions in")
    assert start() == []
    assert advance.call_count == 2
