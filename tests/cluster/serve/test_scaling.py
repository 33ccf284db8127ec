"""`tailrace serve`, from a wheel: its queue fills, it scales up, fails over, and scales down."""

import os
import shutil
import signal
import subprocess
import sys
import zipfile
from importlib.util import cache_from_source
from pathlib import Path

import psutil
import pytest

from support.servers import ROOT, tailrace_serve, wait_until
from support.streams import ENDLESS, Stream, traffic

STORY = {"prompt": "a cat", "seed": 1, "max_tokens": 1500, "ignore_eos": True, "stream_n": 8}
FLAGS = """
    --device cpu --served-model-name a b --max_model_len 8100 --no-enable-prefix-caching
    --max-num-seqs 4 --max-queued-requests 5
    --max-replicas 2 --upscale-delay-s 0 --downscale-delay-s 5 --drain-timeout-s 0
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The unpacked wheel, with the kernels that the checkout has already compiled."""
    site = tmp_path_factory.mktemp("site")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", site]
    subprocess.run(build, cwd=ROOT, check=True)
    (wheel,) = site.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(site)
    ours, theirs = ROOT / "kernels/tailrace_kernels/cpu", site / "tailrace_kernels/cpu"
    for compiled in ours.rglob("*.nb?"):
        copy = theirs / compiled.relative_to(ours)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(compiled, copy)
    for source in ours.rglob("*.py"):
        shutil.copystat(source, theirs / source.relative_to(ours))  # Numba's cache goes by times.
    return site


@pytest.fixture(scope="module")
def server(long_tiny, site):
    variables = {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": ""}
    with tailrace_serve(long_tiny, *FLAGS.split(), **variables) as server:
        server.wait_until_ready()
        yield server


@pytest.fixture(scope="module")
def undisturbed(server):
    return Stream(server, **STORY).result()


def leader(group):
    return psutil.Process(group["ranks"][0]["pid"])


def test_the_command_serves_from_a_wheel_with_its_flags(server, site):
    models = server.http.get("/v1/models").json()["data"]
    assert [(model["id"], model["max_model_len"]) for model in models] == [("a", 8100), ("b", 8100)]
    body = {"model": "b", "prompt": "a", "max_tokens": 2, "logit_bias": {"288": 100}}
    reply = server.http.post("/v1/completions", json=body).json()
    assert reply["choices"][0]["text"] == " cat cat"
    for module in ("tailrace_kernels/cpu/program", "tailrace_workers/engine/core", "tailrace/llm"):
        assert Path(cache_from_source(site / f"{module}.py")).exists(), "it is not the wheel's"
    assert wait_until(lambda: "Tailrace is ready to serve a," in server.log)

    rank = leader(server.groups()[0])
    ports = [link.laddr for link in rank.net_connections() if link.status == "LISTEN"]
    assert {address.ip.removeprefix("::ffff:") for address in ports} == {"127.0.0.1"}


def test_a_full_queue_refuses_with_retry_after(server):
    paused = leader(server.groups()[0])
    paused.suspend()
    try:
        streams = [Stream(server, **STORY | {"max_tokens": 2}) for _ in range(9)]
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 9)
        reply = server.http.post("/v1/completions", json=STORY)
    finally:
        paused.resume()
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
    assert [stream.result()[2] for stream in streams] == [2] * 9


def test_a_queue_adds_a_group_and_no_stream_notices_a_death_or_the_way_down(server, undisturbed):
    # After the death all five may have to wait, and the queue has room for them.
    with traffic(server, 5, STORY) as streams:
        wait_until(lambda: [group["running"] > 0 for group in server.groups()] == [True, True])
        leader(server.groups()[0]).kill()
        wait_until(lambda: server.metric("tailrace_resumed_streams_total") > 0)
        wait_until(lambda: len(server.groups()) == 2 and server.groups()[0]["running"])
    with traffic(server, 2, STORY) as calmer:
        wait_until(lambda: len(server.http.get("/status").json()["groups"]) == 1)
    assert all(stream.result() == undisturbed for stream in streams + calmer)
    wait_until(lambda: "is retiring" in server.log)
    wait_until(lambda: "A worker died" in server.log)  # Ray's report, which may name the cause.
    assert server.metric("tailrace_group_restarts_total") == 1


def test_sigterm_to_the_process_group_ends_an_open_stream_with_an_error(server):
    """It ends the server, so it comes last."""
    stream = Stream(server, **ENDLESS | {"n": 4})
    wait_until(lambda: not server.is_idle())
    before = len(server.log)
    os.killpg(server.process.pid, signal.SIGTERM)
    assert stream.join().is_done
    assert "the server stopped" in stream.events[-1]["error"]["message"]
    assert server.process.wait(120) == 0
    assert not server.processes()
    said = server.log[before:]
    assert "Tailrace is stopping" in said
    assert said.endswith("Tailrace has stopped.\n")
    assert not any(word in said for word in ("ERROR", "Traceback", "failed"))
