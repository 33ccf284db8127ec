"""Choosing the device, checking the kernels and sizing the cache."""

import logging
from unittest.mock import Mock

import pytest
import torch

from support.checkpoints import TINY_VOCAB_SIZE
from support.engines import kernels_unchecked, make_config, make_engine, run_one
from tailrace import StartupError
from tailrace_kernels.cpu.backend import CpuBackend
from tailrace_kernels.gpu import backend as triton_backend
from tailrace_workers.distributed.device import choose_device
from tailrace_workers.distributed.parallel_state import ParallelState
from tailrace_workers.models.layers import VocabParallelEmbedding
from tailrace_workers.protocol import gpus as gpu_files
from tailrace_workers.protocol.messages import Sampling
from tailrace_workers.scheduling.plan import PoolConfig, SchedulerConfig
from tailrace_workers.startup import host_memory
from tailrace_workers.startup.cache_size import cache_bytes
from tailrace_workers.startup.decoder import start_runner
from tailrace_workers.startup.gpu_profile import GpuMemory, heaviest_plan, run_heaviest_step
from tailrace_workers.startup.hardware import scheduler_config

GIB, BLOCK = 2**30, 2**20
GPU = GpuMemory(total=80 * GIB, free=63 * GIB, ours=16 * GIB, step=GIB, graphs=GIB)


def test_a_kernel_that_differs_from_the_reference_is_named(tiny, first_start, monkeypatch):
    rms_norm = CpuBackend.rms_norm
    monkeypatch.setattr(CpuBackend, "rms_norm", lambda *args: rms_norm(*args) * 1.01)
    with pytest.raises(StartupError, match=r"the RMS norm .* set kernel_backend to reference"):
        make_engine(tiny)
    assert make_engine(tiny, kernel_backend="reference").backend == "reference"


@pytest.mark.parametrize(
    ("backend", "asked", "holds"),
    [("cpu", False, True), ("cpu", True, True), ("triton", False, False), ("triton", True, True)],
)
def test_the_log_says_whether_batch_invariance_holds(tiny, caplog, backend, asked, holds):
    with caplog.at_level(logging.INFO, "tailrace_workers"), kernels_unchecked():
        make_engine(tiny, kernel_backend=backend, batch_invariant=asked, enforce_eager=True)
    assert ("Batch invariance is on" in caplog.text) == holds
    assert ("set batch_invariant" in caplog.text) != holds


def test_batch_invariance_is_refused_where_it_cannot_hold(tiny):
    with pytest.raises(ValueError, match="batch_invariant cannot hold on kernel_backend 'refer"):
        make_config(tiny, kernel_backend="reference", batch_invariant=True)


@pytest.mark.parametrize(
    ("scale", "operation"), [(lambda x: x * 8, "mul"), (lambda x: x.mul_(8), "mul_")]
)
def test_a_torch_operation_that_the_recorded_pass_would_skip_is_named(
    tiny, monkeypatch, scale, operation
):
    unscaled = run_one(make_engine(tiny), [5, 6], Sampling(8)).token_ids
    embed = VocabParallelEmbedding.embed
    monkeypatch.setattr(VocabParallelEmbedding, "embed", lambda *args: scale(embed(*args)))
    with pytest.raises(StartupError, match=rf"{operation}\b.* cannot be recorded.*enforce_eager"):
        make_engine(tiny)
    eager, reference = (
        run_one(make_engine(tiny, **way), [5, 6], Sampling(8)).token_ids
        for way in ({"enforce_eager": True}, {"kernel_backend": "reference"})
    )
    assert eager == reference != unscaled


def test_triton_without_a_gpu_or_its_interpreter_is_refused(tiny, monkeypatch):
    monkeypatch.setattr(triton_backend, "is_interpreted", lambda: False)
    with pytest.raises(StartupError, match="triton needs a CUDA GPU"):
        make_engine(tiny, kernel_backend="triton")


@pytest.mark.parametrize(
    ("gpus", "words"), [(0, "no CUDA GPU.* needs 4"), (3, "needs 4 GPUs.* has 3")]
)
def test_missing_gpus_are_counted(tiny, gpus, words, monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_files, "_DEVICES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    with pytest.raises(StartupError, match=words):
        choose_device(make_config(tiny, device="cuda", tensor_parallel_size=4), gpu=3)


@pytest.fixture
def old_driver(tmp_path, monkeypatch):
    """A machine with a GPU, whose driver is older than torch's CUDA."""

    def init():
        raise RuntimeError(
            "The NVIDIA driver on your system is too old (found version 12040). Please update..."
        )

    (tmp_path / "nvidia3").touch()
    monkeypatch.setattr(gpu_files, "_DEVICES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_an_unusable_gpu_is_named(tiny, old_driver, device):
    with pytest.raises(StartupError, match=r"too old \(found version 12040\); .* CUDA 13\.0"):
        choose_device(make_config(tiny, device), gpu=0)


def test_the_cpu_is_taken_where_no_gpu_is_meant_to_be_used(
    tiny, old_driver, tmp_path, monkeypatch, caplog
):
    auto = make_config(tiny, "auto")
    assert choose_device(make_config(tiny, "cpu"), gpu=0).type == "cpu"
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert choose_device(auto, gpu=0).type == "cpu"
    with monkeypatch.context() as patch:
        patch.setattr(torch.version, "cuda", None)
        assert choose_device(auto, gpu=0).type == "cpu"
        assert "has a GPU, but torch was built without CUDA" in caplog.text
    (tmp_path / "nvidia3").rename(tmp_path / "nvidiactl")
    assert choose_device(auto, gpu=0).type == "cpu"


V1 = "memory.limit_in_bytes", f"total_rss {GIB // 4}\ntotal_cache {GIB}\ntotal_shmem 0\n"
V2 = "memory.max", f"anon {GIB // 8}\nfile {GIB}\nshmem {GIB // 8}\n"


@pytest.mark.parametrize(
    ("memberships", "files", "limits"),
    [
        ("0::/", V2, {".": GIB}),
        ("0::/pod/main", V2, {"pod/main": "max", "pod": GIB}),
        ("0::/pod/main", V2, {"pod/main": GIB, "pod": 2 * GIB}),
        ("5:cpu,cpuacct:/a\n4:memory:/a\n0::/", V1, {"memory/a": GIB, "memory": 2**63 - 4096}),
        ("4:memory:/docker/f00", V1, {"memory": GIB}),
    ],
)
def test_the_cache_must_fit_the_container(tiny, tmp_path, monkeypatch, memberships, files, limits):
    (tmp_path / "memberships").write_text(memberships)
    monkeypatch.setattr(host_memory, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path)
    config = make_config(tiny, kv_cache_memory_bytes=GIB // 2)
    assert cache_bytes(config, BLOCK, None, local_group_ranks=2) == GIB // 2

    limit_file, stats = files
    for folder, limit in limits.items():
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / limit_file).write_text(f"{limit}\n")
        (tmp_path / folder / "memory.stat").write_text(stats)
    assert cache_bytes(config, BLOCK, None) == GIB // 2
    with pytest.raises(StartupError, match=r"1\.00 GiB exceeds this container's .* 0\.75 GiB"):
        cache_bytes(config, BLOCK, None, local_group_ranks=2)


@pytest.mark.parametrize(
    ("gibibytes", "arguments", "expected"),
    [
        ([69], {}, (256, 2048)),
        ([70], {}, (1024, 8192)),
        ([40, 80], {}, (256, 2048)),
        ([80], {"max_num_seqs": 256}, (256, 8192)),
        ([80], {"max_num_batched_tokens": 2048}, (1024, 2048)),
        ([80], {"gpu_memory_utilization": 0.4}, (256, 2048)),
        ([80], {"kv_cache_memory_bytes": 40 * GIB}, (1024, 8192)),
        ([80], {"kv_cache_memory_bytes": 55 * GIB}, (256, 2048)),
        ([80], {"kernel_backend": "reference"}, (256, 2048)),
    ],
)
def test_defaults_follow_the_smallest_gpu(tiny, monkeypatch, gibibytes, arguments, expected):
    """Each holds 20 GiB of weights. The last rank hears from all the others."""
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 20 * GIB)
    told = []

    def min_over_ranks(_, value):
        told.append(value)
        return min(told)

    parallel = Mock(device=torch.device("cuda"), min_over_ranks=min_over_ranks)
    for size in gibibytes:
        properties = Mock(return_value=Mock(total_memory=size * GIB))
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
        config = scheduler_config(make_config(tiny, **arguments), parallel)
    assert (config.max_num_seqs, config.token_budget) == expected


def test_the_log_gives_the_caches_tokens_and_concurrency(tiny, caplog):
    with caplog.at_level(logging.INFO, "tailrace_workers"):
        make_engine(tiny, num_gpu_blocks_override=80)
        assert "1280 tokens, for a concurrency of 2.5 at 512 tokens a request" in caplog.text
        assert "limited" not in caplog.text
        make_engine(tiny, num_gpu_blocks_override=8)
        assert "Requests are limited to 128 tokens" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "gpu", "ranks", "gibibytes"),
    [
        ({}, None, 1, 2),
        ({}, None, 4, 0.5),
        ({"kv_cache_memory_bytes": GIB}, None, 4, 1),
        ({"kv_cache_memory_bytes": GIB, "num_gpu_blocks_override": 256}, GPU, 1, 0.25),
        ({}, GPU, 4, 72 - 16 - 2.25),
        ({"gpu_memory_utilization": 0.5}, GPU, 1, 40 - 16 - 2.25),
        ({}, GPU._replace(free=10 * GIB), 1, 10 - 2.25),
    ],
)
def test_the_caches_size(tiny, arguments, gpu, ranks, gibibytes):
    least = BLOCK * arguments.get("num_gpu_blocks_override", 1)
    size = cache_bytes(make_config(tiny, tensor_parallel_size=ranks, **arguments), least, gpu)
    assert size == gibibytes * GIB


@pytest.mark.parametrize(
    ("arguments", "gpu", "words"),
    [
        ({"gpu_memory_utilization": 0.2}, GPU, "takes 16.00 GiB.*raise gpu_memory_utilization"),
        ({}, GPU._replace(free=GIB), "stop other programs"),
        ({"kv_cache_memory_bytes": 62 * GIB}, GPU, "61.00 GiB; lower kv_cache_memory_bytes"),
    ],
)
def test_too_little_gpu_memory_says_what_to_change(tiny, arguments, gpu, words):
    with pytest.raises(StartupError, match=words):
        cache_bytes(make_config(tiny, **arguments), BLOCK, gpu)


@pytest.mark.parametrize(
    ("max_num_seqs", "budget", "length"), [(8, 50, 512), (8, 5, 512), (4, 100, 30)]
)
def test_the_heaviest_plan_fills_a_step_and_runs(tiny, max_num_seqs, budget, length):
    plan = heaviest_plan(
        SchedulerConfig(max_num_seqs, budget, (PoolConfig(1),), 16, True, 1), length
    )
    assert sum(chunk.stop - chunk.start for chunk in plan.chunks) == budget
    assert max(chunk.stop for chunk in plan.chunks) == length
    sizes = {
        "max_num_seqs": max_num_seqs,
        "max_num_batched_tokens": budget,
        "max_model_len": length,
    }
    config = make_config(tiny, **sizes)
    runner = start_runner(config, ParallelState(config))
    assert len(run_heaviest_step(runner, length, TINY_VOCAB_SIZE).logprobs) == min(
        max_num_seqs, budget
    )
