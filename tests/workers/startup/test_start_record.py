"""Which starts compare the kernels with the reference, and measure the graphs' memory."""

import json
import pickle
import subprocess
import sys
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import numba
import pytest
import torch

from support.commands import adding
from support.engines import make_config, make_engine, run_one
from tailrace import StartupError
from tailrace_kernels.cpu.backend import CpuBackend
from tailrace_kernels.reference.backend import ReferenceBackend
from tailrace_kernels.verification import attention
from tailrace_workers.protocol.messages import AddRequest, Sampling
from tailrace_workers.startup import gpu_profile, start_record
from tailrace_workers.startup.cache_size import cache_bytes
from tailrace_workers.startup.gpu_profile import profile_gpu
from tailrace_workers.startup.start_record import StartRecord

CPU, GIB = torch.device("cpu"), 2**30


@pytest.fixture
def checks(tiny, first_start, monkeypatch):
    """Starts an engine, and says whether it used the reference."""
    sample = Mock(wraps=ReferenceBackend.sample)
    monkeypatch.setattr(ReferenceBackend, "sample", lambda *args: sample(*args))

    def start(**arguments):
        sample.reset_mock()
        assert len(run_one(make_engine(tiny, **arguments), [5], Sampling(2)).token_ids) == 2
        return sample.called

    return start


def test_only_an_identical_start_skips_the_check(checks, monkeypatch):
    assert [checks(), checks(), checks(block_size=8), checks()] == [True, False, True, False]
    for change in (
        lambda: monkeypatch.setattr(start_record, "_SOURCES", "other"),
        lambda: monkeypatch.setattr(start_record, "_VERSION", 0),
        lambda: monkeypatch.setattr(start_record, "_read", lambda _: "model name: other"),
        lambda: monkeypatch.setattr(numba, "__version__", "9"),
        lambda: monkeypatch.setenv("TORCH_SOME_SETTING", "1"),
    ):
        change()
        assert checks()


def test_a_table_of_tilings_that_is_written_after_the_import_counts(checks, monkeypatch, tmp_path):
    monkeypatch.setattr(start_record, "tailrace_kernels", SimpleNamespace(__path__=[tmp_path]))
    assert [checks(), checks()] == [True, False]
    (tmp_path / "sm_90.json").write_text("{}")
    assert checks()


def test_a_failed_check_is_repeated(checks, monkeypatch):
    rms_norm = CpuBackend.rms_norm
    monkeypatch.setattr(CpuBackend, "rms_norm", lambda *args: rms_norm(*args) * 1.01)
    for _ in range(2):
        with pytest.raises(StartupError, match="failed its check"):
            checks()


def test_a_damaged_record_is_replaced(checks, first_start):
    checks()
    (path,) = first_start.glob("*/*")
    whole = path.read_bytes()
    altered = json.dumps(json.loads(whole) | {"facts": {"kernels_checked": 2}}).encode()
    for damaged in (b"", whole[:-3], b"\xff\xfe\xfd", b"[]", b"{}", b"[" * 10**5, altered):
        path.write_bytes(damaged)
        assert checks()
        assert path.read_bytes() == whole


def test_a_record_that_cannot_be_written_only_costs_time(checks, first_start):
    checks()
    (path,) = first_start.glob("*/*")
    path.unlink()
    path.mkdir()
    assert checks()
    assert list(first_start.glob("*/*")) == [path]
    path.rmdir()
    path.parent.rmdir()
    path.parent.touch()
    assert [checks(), checks()] == [True, True]


class Card:
    """A GPU on which graphs take 2 GiB, and their first capture leaves 1 GiB more behind."""

    def __init__(self, monkeypatch, others):
        self.used, self.captures = 16 * GIB + others, 0
        for name in ("empty_cache", "synchronize", "reset_peak_memory_stats"):
            monkeypatch.setattr(torch.cuda, name, lambda: None)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (80 * GIB - self.used, 80 * GIB))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 16 * GIB)
        monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda: 20 * GIB)

    def capture(self, _):
        self.used, self.captures = self.used + 3 * GIB, 1

    def clear(self):
        self.used -= 2 * GIB * self.captures


def test_the_memory_of_graphs_is_measured_once_and_free_memory_always(
    tiny, first_start, monkeypatch
):
    config = make_config(tiny)

    def start(others=0, meanwhile=0, peer_knows=1, fails=False):
        card, record = Card(monkeypatch, others), StartRecord(ReferenceBackend(CPU, torch.float32))
        runner, parallel = Mock(graphs=card), Mock(min_over_ranks=lambda _, n: min(n, peer_knows))
        profile = partial(profile_gpu, lambda: runner, Mock(), free_at_start=80 * GIB - others)

        def capture(runner):
            card.capture(runner)
            card.used += meanwhile

        gpu, has_captured = gpu_profile.profile_with_record(profile, capture, record, parallel)
        assert has_captured == card.captures
        if not fails:
            gpu_profile.record_graph_bytes(gpu, record)
        return has_captured, cache_bytes(config, GIB, gpu) // GIB

    assert start(meanwhile=20 * GIB)[0]
    assert [start(), start()] == [(True, 48), (False, 48)]
    assert start(others=30 * GIB) == (False, 26)
    assert start(peer_knows=0) == (True, 48)
    assert [start(fails=True), start()] == [(False, 48), (True, 48)]


@pytest.mark.slow
def test_no_cpu_kernel_is_loaded_after_a_standby_rank_has_prepared(tiny, first_start):
    """Its launches are those of a start that skips the check."""
    code = """
import pickle, sys
from numba.core import event
from tailrace_workers.engine import process
from tailrace_workers.engine.core import Engine
config, commands = pickle.load(sys.stdin.buffer)
process.prepare(config, 0)
with event.install_recorder("numba:compiler_lock") as recorder:
    engine = Engine(config)
    engine.accept(commands)
    while engine.has_work:
        engine.step()
print(len(recorder.buffer))
"""
    sampling = Sampling(3, temperature=1, top_p=0.9, logprobs=2, prompt_logprobs=1)
    given = pickle.dumps((make_config(tiny), adding(AddRequest(0, [5, 6, 7], [], sampling))))
    assert int(subprocess.check_output([sys.executable, "-c", code], input=given)) == 0


@pytest.mark.parametrize("block_size", [16, 128])
def test_a_wrong_bit_in_decodes_that_share_a_block_is_found(checks, monkeypatch, block_size):
    run = attention._Layers.run

    def off_in_decodes(layers, cache, batch, inputs):
        out = run(layers, cache, batch, inputs)
        share_a_block = batch.only_decodes and (batch.positions >= block_size).sum() > 1
        return out.nextafter(out + 1) if share_a_block else out

    monkeypatch.setattr(attention._Layers, "run", off_in_decodes)
    with pytest.raises(StartupError, match="attention's batch invariance"):
        checks(block_size=block_size)
