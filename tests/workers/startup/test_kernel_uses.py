"""A start compiles the CPU kernels that its model runs, and no others."""

import pytest
import torch

from support.checkpoints import save_tiny
from support.engines import make_config, run_one
from tailrace_kernels.cpu import program
from tailrace_workers.engine.core import Engine
from tailrace_workers.protocol.messages import Sampling
from tailrace_workers.startup.kernels import load_kernels_ahead
from tiny_models import FAMILY_SAMPLES


@pytest.mark.parametrize("family", FAMILY_SAMPLES)
def test_a_start_and_a_standby_launch_just_the_kernels_of_a_step(family, tmp_path, monkeypatch):
    launched, compile_kernel = set(), program.compile_kernel

    def noting(kernel, dtype):
        launched.add((kernel.function.__name__, dtype))
        return compile_kernel(kernel, dtype)

    def take():
        kernels = launched.copy()
        launched.clear()
        return kernels

    monkeypatch.setattr(program, "compile_kernel", noting)
    save_tiny(tmp_path, torch.float32, family=family, **FAMILY_SAMPLES[family])
    config = make_config(str(tmp_path), enforce_eager=True)
    load_kernels_ahead(config, rank=0)
    ahead = take()
    engine = Engine(config)
    at_start = take()
    run_one(engine, [5, 6, 7], Sampling(2))
    assert ahead == at_start == take()
