"""The benchmarks reach into the engine, so a change there can break them unseen."""

import importlib
import os

import pytest

import scheduling
import stalls
from support.checkpoints import ROOT


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("benchmarks/*.py")))
def test_each_can_be_imported_and_says_what_it_is_for(name, monkeypatch):
    monkeypatch.setattr("os.environ", dict(os.environ))  # gpu_compile sets some for Triton.
    assert importlib.import_module(name).__doc__


@pytest.mark.parametrize("workload", scheduling.WORKLOADS)
def test_the_hosts_step_runs_without_a_model(workload):
    milliseconds = scheduling.measure(128, **scheduling.WORKLOADS[workload])
    assert len(milliseconds) == len(scheduling.PARTS)


def test_the_hosts_pauses_are_reported(capsys):
    stalls.many_choices("", 100)
    assert " ms " in capsys.readouterr().out
