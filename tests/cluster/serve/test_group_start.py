"""A pipeline on two worker nodes: a first start with every passing fault, and then a drain."""

import json
import re
from pathlib import Path

import psutil
import pytest

from support.hub import REPOSITORY, UNRETRIED, running_hub
from support.servers import BIN, serve_run, wait_until
from support.streams import Stream, traffic

ARGS = {
    "model": REPOSITORY,
    "device": "cpu",
    "kv_cache_memory_bytes": 2**25,
    "pipeline_parallel_size": 2,
    "startup_stall_timeout_s": 12,
    "standby_ranks": False,
    "log_format": "json",
}
STORY = {"prompt": "a cat", "seed": 1, "max_tokens": 300, "ignore_eos": True}


def find(server, title):
    return next(iter(server.processes_titled(title)), None)


@pytest.fixture(scope="module")
def server(long_tiny, tmp_path_factory):
    with running_hub(Path(long_tiny)) as hub, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARE_HEAD", "1")
        patch.setenv("HF_ENDPOINT", hub.url)
        patch.setenv("HF_HUB_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_HUB_OFFLINE", "0")
        patch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        hub.fault = lambda name: name == "model.safetensors" and UNRETRIED
        with serve_run(on_two_nodes=True, **ARGS) as server:
            wait_until(lambda: "Trying again in" in server.log, 400)
            lost = find(server, ":WorkerGroup")
            lost.kill()  # As when the first stage's pod is lost.
            wait_until(lambda: not find(server, "ray::Rank"))
            hub.fault = lambda _: None
            # A rank that it had just asked for may still appear, and end at once.
            wait_until(lambda: find(server, ":WorkerGroup") not in (None, lost))
            wait_until(lambda: find(server, "ray::Rank")).suspend()
            server.wait_until_ready()
            yield server


def logged(server, logger):
    lines = re.findall(r'\{"time".*\}', server.log)
    return [each["message"] for each in map(json.loads, lines) if each["logger"].startswith(logger)]


def test_each_fault_is_outlasted_and_named(server):
    assert "it answered 520" in logged(server, "tailrace.config.retry")[0]
    (stall,) = logged(server, "tailrace.serve.worker_group")
    assert re.search(r"is replaced: the start has made no progress .*: ranks? 0.* answer", stall)
    assert "cannot start" not in server.log


def test_the_ranks_log_json(server):
    wait_until(lambda: any("KV cache holds" in line for line in logged(server, "tailrace_workers")))
    assert "Loading weights: 100% (1 of 1)." in logged(server, "tailrace_workers")
    assert "%|" not in server.log


def test_the_drain_of_a_later_stages_node_retires_the_group(server):
    def node_of(rank):
        raylet = next(p for p in psutil.Process(rank["pid"]).parents() if p.name() == "raylet")
        return re.search(r"--node_id=(\w+)", " ".join(raylet.cmdline()))[1]

    undisturbed = Stream(server, **STORY).result()
    (group,) = server.groups()
    first, last = map(node_of, group["ranks"])
    assert first != last
    drain = [BIN / "ray", "drain-node", "--address", server.ray_address(), "--node-id", last]
    drain += ["--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "a test"]
    with traffic(server, 2, STORY) as streams:
        server.run(drain)
        wait_until(lambda: "Group 0 is retiring" in server.log)
    assert all(stream.result() == undisturbed for stream in streams)
    wait_until(lambda: not any(psutil.pid_exists(rank["pid"]) for rank in group["ranks"]))
    (group,) = wait_until(server.groups)
    assert set(map(node_of, group["ranks"])) == {first}
    assert Stream(server, **STORY).result() == undisturbed
    assert server.metric("tailrace_group_restarts_total") == 0
