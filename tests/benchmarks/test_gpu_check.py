"""`make gpu-check` in its small mode, so that it works on the day a GPU is at hand."""

import os
import subprocess
import time
from functools import partial
from operator import truediv
from unittest.mock import Mock

import psutil
import pytest
import torch
import transformers

from gpu_check import sections
from gpu_check.kernel_uses import kernel_uses
from gpu_check.limits import Rates, decode_bytes, least_seconds, weight_bytes
from gpu_check.scale import SMALL, Scale
from gpu_check.shapes import LLAMA_1B, LLAMA_8B, NAMES, QWEN3_30B, named_shape
from gpu_check.timing import GraphClock
from support.gpu_machine import make_as_on_a_gpu_machine
from support.servers import wait_until
from tailrace_workers.execution.graphs import Graphs
from tailrace_workers.protocol.messages import Sampling


def test_the_small_mode_passes_and_prints_one_table(tmp_path, first_start):
    done = make_as_on_a_gpu_machine(tmp_path, "gpu-check", "GPU_CHECK=--small")
    assert done.returncode == 0, done.stdout + done.stderr
    title, blank, *rows = done.stdout.splitlines()
    assert "no figure here says anything of a GPU" in title and not blank
    assert {row.split("|")[2].strip() for row in rows[2:]} == {"ok"}
    topics = "Kernels", "against transformers", "Graphs", "Same bits", "Collectives", "TP=2"
    figures = "SDPA", "of the limit", "idle", "top-p", "by kernel", "costs", "transformers, a batch"
    starts = "An identical start", "s loading the weights"
    families = "Family qwen3_5_moe_text", "Experts of", "mixture: batch 1"
    topics += "Engine in int4", "Speculation by ngram", "verifies 4 drafts"
    assert all(topic in done.stdout for topic in (*topics, *figures, *starts, *families))
    assert not list(first_start.iterdir()), "it left records of its starts"


def test_it_goes_on_past_failures_crashes_and_hangs():
    def rows(*checks, seconds=120):
        return sections.run_apart("section", partial(list, checks), seconds)

    failure, success = ("first", partial(truediv, 1, 0)), ("second", partial(str, "fine"))
    assert rows(failure, success, ("third", partial(os._exit, 3))) == [
        ["first", "FAILED", "ZeroDivisionError: division by zero"],
        ["second", "ok", "fine"],
        ["section", "FAILED", "its process ended with status 3"],
    ]
    hang = "first", partial(time.sleep, 600)
    assert rows(hang, seconds=1) == [["section", "FAILED", "stopped after 1 s"]]


@pytest.mark.parametrize(("per_row", "periods"), [(False, 1), (True, 2)])
def test_a_limit_per_row_begins_anew_after_a_row(tmp_path, monkeypatch, per_row, periods):
    flag = tmp_path / "flag"
    time_out = Mock(side_effect=lambda *_: wait_until(flag.exists) and [])
    monkeypatch.setattr(sections, "wait", time_out)
    checks = [
        ("first", str),
        ("", partial(subprocess.call, f"touch {flag}; sleep 600", shell=True)),
    ]
    rows = sections.run_apart("section", partial(list, checks), 9, per_row)
    assert rows == [["first", "ok", ""], ["section", "FAILED", "stopped after 9 s"]]
    assert time_out.call_count == periods


def test_parts_that_run_at_once_all_report_their_own_status():
    parts = [partial(list, [(str(index), str)]) for index in range(16)]
    section = sections.Section(parts, is_parallel=True)
    rows = sections.run_sections({"section": section}, time.monotonic() + 120, processes=8)
    assert list(rows) == [[str(index), "ok", ""] for index in range(16)]


def test_an_interrupt_ends_the_running_part_and_starts_no_other(tmp_path):
    def noting_its_process(name, then):
        command = f"echo $PPID > {tmp_path}/draft; mv {tmp_path}/draft {tmp_path}/{name}; {then}"
        return partial(list, [(name, partial(subprocess.call, command, shell=True))])

    slow = f"sleep 60; touch {tmp_path}/finished"
    parts = [noting_its_process(*each) for each in (("a", ""), ("b", slow), ("c", ""))]
    rows = sections.run_sections({"it": sections.Section(parts)}, time.monotonic() + 120, 1)
    assert next(rows) == ["a", "ok", ""]
    wait_until((tmp_path / "b").exists)
    with pytest.raises(KeyboardInterrupt):
        rows.throw(KeyboardInterrupt)
    assert not psutil.pid_exists(int((tmp_path / "b").read_text()))
    assert not (tmp_path / "finished").exists() and not (tmp_path / "c").exists()


def test_the_limits_of_an_h100():
    requests, rates = [([0] * 128, Sampling(128))] * 1000, Rates(3085e9, flops=798e12)
    limits = [128_000 / least_seconds(shape, requests, rates) for shape in (LLAMA_8B, LLAMA_1B)]
    assert limits == pytest.approx([22_500, 132_000], rel=0.01)


def test_a_mixture_reads_only_the_experts_that_its_tokens_choose():
    assert weight_bytes(QWEN3_30B) / 2 == pytest.approx(30.5e9, rel=0.01)
    assert decode_bytes(QWEN3_30B, context=0) / 2 == pytest.approx(3.04e9, rel=0.01)
    requests, rates = [([0] * 128, Sampling(128))] * 256, Rates(3085e9, flops=798e12)
    assert least_seconds(QWEN3_30B, requests, rates) == pytest.approx(2.7, rel=0.01)


def test_a_hybrid_counts_its_recurrent_layers_weights_and_no_cache_for_them():
    with torch.device("meta"):
        model = transformers.Qwen3NextForCausalLM(transformers.Qwen3NextConfig())
    shape = named_shape("qwen3-next")
    assert weight_bytes(shape) / 2 == pytest.approx(model.num_parameters(), rel=0.0005)
    layers = model.config.layer_types.count("full_attention")
    width = model.config.num_key_value_heads * model.config.head_dim
    assert decode_bytes(shape, context=1) - decode_bytes(shape, context=0) == 4 * layers * width


def test_a_model_that_the_gpu_cannot_hold_is_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(Scale, "memory_bytes", lambda _: 40 * 2**30)
    section = sections.by_name(SMALL._replace(mixtures={"30B": QWEN3_30B}), tmp_path)["serving-30B"]
    rows = sections.run_sections({"it": section}, time.monotonic() + 120, processes=1)
    assert list(rows) == [["it", "skipped", "its weights take 57 GiB"]]


def test_every_named_shape_gives_a_ranks_kernels():
    uses = {name: kernel_uses(named_shape(name), tensor_parallel_size=2) for name in NAMES}
    assert {each[:3] for each in uses["30B-A3B"].experts} == {(128, 2048, 384)}
    assert {each.shape.head_size for each in uses["gemma4"].attention} == {256, 512}
    assert {each.shape.value_heads for each in uses["qwen3.5"].delta_nets} == {24}


def test_time_between_graphs_is_idle(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[-1])

    def take(seconds):
        now.append(now[-1] + seconds)

    with GraphClock(SMALL) as clock:
        for _ in range(2):
            take(2)
            Graphs(torch.device("cpu")).run(take, 3)
    assert clock.idle_share() == 2 / 8
