"""`make gpu-tune` in its small mode, and how it judges tilings."""

import os
import sys
from functools import partial

import pytest
import torch

from gpu_check.scale import SMALL
from gpu_tune.__main__ import main
from gpu_tune.cases import Attention
from gpu_tune.sweep import Outcome, Trial, call_apart, judge, measure
from support.checkpoints import DEVICE
from support.gpu_machine import make_as_on_a_gpu_machine
from tailrace_kernels.cache import AttentionShape
from tailrace_kernels.gpu.attention import AttentionVariant, default_tiling
from tailrace_kernels.gpu.tilings import Tilings
from tailrace_kernels.verification.attention import AttentionUse


def test_the_small_mode_adds_each_kernel_to_a_table(tmp_path):
    path, earlier = tmp_path / "table.json", {("another", (1, "model")): {"block": 2}}
    Tilings(earlier).write(path, measured_on="")
    done = make_as_on_a_gpu_machine(
        tmp_path, "gpu-tune", f"GPU_TUNE=--small --formats int4 --output {path}"
    )
    assert done.returncode == 0 and "rejected" not in done.stdout, done.stdout + done.stderr
    kernel_names = {kernel_name for kernel_name, _ in Tilings.read(path).entries}
    attention = {"attention_decode", "attention_prefill"}
    assert kernel_names == {
        "another",
        "matmul",
        "quantized_matmul",
        "experts",
        *attention,
        "sample",
    }


@pytest.mark.parametrize("name", ["file/table.json", "."])
def test_a_table_that_cannot_be_written_is_refused_first(tmp_path, monkeypatch, capsys, name):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_INTERPRET", os.environ.get("TRITON_INTERPRET", "0"))  # To undo.
    monkeypatch.setattr(sys, "argv", ["gpu_tune", "--small", "--output", str(tmp_path / name)])
    with pytest.raises(SystemExit):
        main()
    said = capsys.readouterr().err
    assert "cannot be written" in said and "Compiling" not in said


def test_a_tiling_that_changes_bits_is_rejected(monkeypatch):
    def as_listed(variant, tilings):
        return tilings.choose(variant.kernel_name, variant.key, default_tiling(variant))

    # The backend would pass over this tiling. The tuner is for the causes that it does not know.
    monkeypatch.setattr("tailrace_kernels.gpu.attention.choose_tiling", as_listed)
    use = AttentionUse(AttentionShape(3, 1, 16))
    variant = AttentionVariant.of(use.shape, torch.float32, True, batch_invariant=True)
    case = Attention(DEVICE, torch.float32, use, variant, steps=((1, 40),))
    default = default_tiling(variant)
    with pytest.raises(AssertionError, match="changes bits"):
        measure(SMALL, Trial(case, default._replace(block_n=16)), default)


def test_only_a_sound_tiling_that_is_clearly_faster_replaces_the_default():
    default, wrong = Outcome(True, "[1, 100]"), Outcome(False, "wrong")
    others = {"noise": Outcome(True, "[1, 99]"), "wrong": wrong}
    assert judge({"default": default, **others}) == ("default", 1, {"wrong": "wrong"})
    faster = {"mixed": Outcome(True, "[2, 50]"), "faster": Outcome(True, "[0.5, 100]")}
    assert judge({"default": default, **others, **faster})[:2] == ("faster", 0.75)
    assert judge({"default": wrong, **faster}).best is None


def test_a_tiling_that_ends_its_process_costs_no_other():
    calls = [partial(str, "first"), partial(os._exit, 3), partial(str, "third")]
    assert call_apart(SMALL, calls) == [
        (True, "first"),
        (False, "its process ended with status 3"),
        (True, "third"),
    ]
