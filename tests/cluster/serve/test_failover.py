"""One group, as a pipeline across two Ray nodes. Whatever is killed, clients see only a pause."""

import contextlib
import os
import random
import re
import signal
import subprocess

import psutil
import pytest

from support import batches
from support.checkpoints import load_oracle
from support.peft_adapters import save_adapter
from support.servers import BIN, serve_run, wait_until
from support.streams import Stream, traffic
from tailrace_kernels.cpu.intrinsics.target import arithmetics

FOLLOWER, LEADER = 0, 1
ARGS = {
    "device": "cpu",
    "kv_cache_memory_bytes": 2**25,
    "pipeline_parallel_size": 2,
    "max_num_batched_tokens": 16,
    "enable_prefix_caching": False,
    "freeze_timeout_s": 5,
    "drain_timeout_s": 15,
    "data_dir": "~/jobs",
    "enable_lora": True,
    "speculative_config": {"method": "ngram"},
    "allow_runtime_lora_updating": True,
}
STORY = {"prompt": "a cat", "seed": 1, "max_tokens": 300, "ignore_eos": True}
DECODES = [
    STORY | {"n": 2, "frequency_penalty": 0.1, "repetition_penalty": 1.2, "stream_n": 3},
    STORY | {"ignore_eos": False, "min_tokens": 250, "stop": ["a", "b"]},
    STORY | {"structured_outputs": {"regex": "([a-m][n-z]){125}"}},
]
PREFILL = STORY | {"prompt": random.Random(0).choices(range(3, 300), k=2400), "max_tokens": 5}


@pytest.fixture(scope="module")
def server(long_tiny):
    with serve_run(on_two_nodes=True, model=long_tiny, **ARGS) as server:
        server.wait_until_ready()
        yield server


@pytest.fixture(scope="module")
def undisturbed(server):
    return [Stream(server, **body).result() for body in (*DECODES, PREFILL)]


@pytest.fixture(scope="module")
def with_adapter(server, long_tiny, undisturbed, tmp_path_factory):
    """The first of `DECODES`, on an adapter that is loaded at run time."""
    folder = tmp_path_factory.mktemp("adapter")
    save_adapter(folder, load_oracle(long_tiny), strength=0.5)
    body = {"lora_name": "tuned", "lora_path": str(folder)}
    server.http.post("/v1/load_lora_adapter", json=body).raise_for_status()
    result = Stream(server, **DECODES[0], model="tuned").result()
    assert result != undisturbed[0]
    return result


def ranks(server):
    (group,) = wait_until(server.groups)
    return [psutil.Process(rank["pid"]) for rank in group["ranks"]]


def standby_ranks(server):
    def find():
        serving = ranks(server)
        found = server.processes_titled("ray::Leader") + server.processes_titled("ray::Rank")
        idle = set(found) - set(serving)
        return len(idle) == len(serving) and idle

    return wait_until(find)


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def raylet_of(process):
    return next(parent for parent in process.parents() if parent.name() == "raylet")


def check_streams_survive(server, undisturbed, strike, first_model=None):
    """Three requests are decoding and one is in its prefill when `strike` gets the ranks."""
    names = ("vllm:generation_tokens_total", "tailrace_resumed_streams_total")
    old, before = ranks(server), [server.metric(name) for name in names]
    bodies = DECODES[0] | {"model": first_model}, *DECODES[1:]
    streams = [Stream(server, **body) for body in bodies]
    for stream in streams:
        stream.begun()
    streams.append(Stream(server, **PREFILL))
    wait_until(lambda: server.groups()[0]["running"] == 5)
    strike(old)
    assert not streams[-1].events
    assert [stream.result() for stream in streams] == undisturbed
    generated = sum(completion_tokens for _, _, completion_tokens in undisturbed)
    assert [server.metric(name) for name in names] == [before[0] + generated, before[1] + 4]
    wait_until(lambda: all(map(is_gone, old)))
    wait_until(server.is_idle)


def test_the_status_shows_stages_on_two_nodes(server, long_tiny):
    assert len({raylet_of(rank) for rank in ranks(server)}) == 2
    pids = [rank.pid for rank in ranks(server)]
    expected = [{"rank": n, "pid": pids[n], "host": "127.0.0.1", "device": "cpu"} for n in (0, 1)]
    group = {"id": 0, "state": "ready", "running": 0, "waiting": 0, "ranks": expected}
    group["arithmetic"] = arithmetics()[0]
    status = server.http.get("/status").json()
    assert (status["backend"], status["groups"]) == ("cpu", [group | {"model": long_tiny}])
    table = subprocess.check_output([BIN / "tailrace", "status", "--url", server.url], text=True)
    assert [line.split() for line in table.splitlines()[2:]] == [
        ["0", "ready", "0", "0", "0", str(pids[0]), "127.0.0.1", "cpu"],
        ["1", str(pids[1]), "127.0.0.1", "cpu"],
    ]


def test_the_log_shows_progress_and_readiness(server, long_tiny):
    assert wait_until(lambda: f"Tailrace is ready to serve {long_tiny}" in server.log)
    started = r"The engine started in [\d.]+ s: .* s importing torch, "
    wait_until(lambda: re.search(started, server.log))
    wait_until(lambda: "Loading weights: 100%" in server.log)


def test_hang_ups_at_random_moments_harm_nobody(server, undisturbed):
    rng, survivor = random.Random(0), Stream(server, **DECODES[0])
    for _ in range(4):
        bodies = rng.choices([*DECODES[:2], PREFILL | {"prompt": PREFILL["prompt"][:50]}], k=6)
        for stream in [Stream(server, rng.randrange(6), **body) for body in bodies]:
            stream.join()
    assert survivor.result() == undisturbed[0]
    wait_until(server.is_idle)
    assert server.metric("vllm:request_success_total", finished_reason="abort") > 0


@pytest.mark.parametrize("victim", [LEADER, FOLLOWER], ids=["leader", "follower"])
def test_a_death_in_prefill_and_decode(server, undisturbed, with_adapter, victim):
    standby, owner = standby_ranks(server), server.process_named(":WorkerGroup")
    expected = [with_adapter, *undisturbed[1:]]
    check_streams_survive(server, expected, lambda old: old[victim].kill(), first_model="tuned")
    assert set(ranks(server)) == standby
    assert not is_gone(owner)


@pytest.mark.parametrize("victim", [LEADER, FOLLOWER], ids=["leader", "follower"])
def test_a_death_while_idle(server, undisturbed, victim):
    paused, _ = standby_ranks(server)
    paused.suspend()  # Or the restart could be over before anyone has looked.
    ranks(server)[victim].kill()
    wait_until(lambda: server.health() == 503)
    assert [group["id"] for group in server.groups("restarting")] == [0]
    paused.resume()
    assert Stream(server, **DECODES[1]).result() == undisturbed[1]
    assert server.health() == 200


def test_a_freeze(server, undisturbed):
    check_streams_survive(server, undisturbed, lambda old: old[FOLLOWER].suspend())
    wait_until(lambda: "Group 0 froze" in server.log)
    assert "could not take over" not in server.log


def test_the_loss_of_a_node(server, undisturbed):
    head = raylet_of(server.process_named("Router"))
    (node,) = {raylet_of(rank) for rank in ranks(server)} - {head}

    def strike(_):
        for process in [node, *node.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    check_streams_survive(server, undisturbed, strike)
    assert {raylet_of(rank) for rank in ranks(server)} == {head}


def test_a_job_goes_on_after_its_router_is_killed(server):
    # The last ten keep it running for as long as the streams above.
    lengths = [2] * 90 + [STORY["max_tokens"]] * 10
    lines = [batches.request(n, **STORY | {"max_tokens": size}) for n, size in enumerate(lengths)]
    router = server.process_named("Router")
    with batches.client_for(server.url) as client:
        job = batches.submit(client, lines)
        wait_until(lambda: client.batches.retrieve(job.id).request_counts.completed)
        router.kill()
        wait_until(lambda: is_gone(router))
        rows = server.home / "jobs/batches/running" / job.id
        *kept, _ = rows.read_bytes().split(b"\n")
        assert 0 < len(kept) < 100

        server.wait_until_ready()
        wait_until(lambda: server.metric("tailrace_batch_jobs", status="completed"))
        output = client.files.content(client.batches.retrieve(job.id).output_file_id).content
    assert 100 - len(kept) <= server.metric("tailrace_batch_finished_requests_total") <= 100
    assert batches.ids_of(output) == batches.names(100)
    assert set(kept) < set(output.splitlines())


def test_a_redeploy_of_the_engine_lets_streams_finish(server, long_tiny, undisturbed):
    old = [*ranks(server), *standby_ranks(server)]
    with traffic(server, 3, DECODES[0]) as streams:
        server.redeploy(model=long_tiny, max_model_len=8000, **ARGS)
        wait_until(lambda: "Group 0 is retiring" in server.log)
    wait_until(lambda: all(map(is_gone, old)))
    assert re.search(r"Group 0 is retiring, with [1-9] requests", server.log)
    # Those that came too late for the old group are refused, and none is cut.
    for stream in streams:
        assert stream.was_refused() or stream.result() == undisturbed[0]
    assert sum(not stream.was_refused() for stream in streams) >= 3

    server.wait_until_ready()
    assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 8000
    assert Stream(server, **DECODES[0]).result() == undisturbed[0]


def test_ctrl_c_lets_a_stream_finish_and_leaves_no_process(server, undisturbed):
    """It ends the server, so it comes last."""
    paused = ranks(server)[LEADER]
    stream = Stream(server, **DECODES[0]).begun()
    paused.suspend()
    stops = server.log.count("The router is stopping")
    os.killpg(server.process.pid, signal.SIGINT)
    wait_until(lambda: server.health() == 503)
    paused.resume()
    assert stream.result() == undisturbed[0]
    assert server.process.wait(120) == 0
    assert server.log.count("The router is stopping") == stops + 1
    assert wait_until(lambda: not server.processes(), 30)
