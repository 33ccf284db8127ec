"""`make serve`, through HAProxy: its start, hang-ups, overload, a redeploy and its stop."""

import asyncio
import json
import os
import resource
import signal
import socket
import stat
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import aiohttp
import httpx
import openai
import psutil
import pytest

from support import batches
from support.servers import make_serve, wait_until
from support.streams import ENDLESS, Stream, traffic

ARGS = {
    "device": "cpu",
    "kv_cache_memory_bytes": 2**25,
    "max_num_seqs": 8,
    "max_queued_requests": 20,
    "drain_timeout_s": 8,
    "standby_ranks": False,
}
STORY = {"prompt": "a cat", "seed": 1, "max_tokens": 300, "ignore_eos": True, "stream_n": 10}


@pytest.fixture(scope="module")
def server(long_tiny):
    with make_serve(model=long_tiny, **ARGS) as server:
        wait_until(lambda: server.health() or server.process.poll() is not None)
        server.first_reply = server.http.get("/health")
        server.wait_until_ready()
        yield server


@pytest.fixture(scope="module")
def undisturbed(server):
    return Stream(server, **STORY).result()


def leader(server):
    return psutil.Process(server.groups()[0]["ranks"][0]["pid"])


def aborts(server):
    return server.metric("vllm:request_success_total", finished_reason="abort")


def test_the_start(server, long_tiny):
    reply = server.first_reply
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
    assert "starting" in reply.json()["error"]["message"]
    wait_until(lambda: "Tailrace is ready" in server.log)
    first = server.log.splitlines()[0]
    assert f"Tailrace {version('tailrace')} is starting {long_tiny}: device=cpu" in first
    assert "max_num_seqs=8" in first
    assert "\x1b" not in server.log
    assert "WARNING" not in server.log


def test_the_processes_have_our_priority_and_a_private_folder(server):
    # After a reload, the older one is on its way out.
    proxy = max(server.programs("haproxy"), key=psutil.Process.create_time)
    for process in (proxy, server.process_named("Router"), leader(server)):
        assert process.nice() == os.nice(0)
    folder = Path(proxy.cmdline()[3]).parent
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert stat.S_IMODE((folder / "admin.sock").stat().st_mode) == 0o600
    assert "127.0.0.1:514" not in Path(proxy.cmdline()[3]).read_text()


def test_a_timeout_of_the_openai_client_aborts_each_try(server, undisturbed):
    """`undisturbed` warms the server up, so that each try reaches the engine in time."""
    before, extra = aborts(server), {"ignore_eos": True}
    with batches.client_for(server.url) as client, pytest.raises(openai.APITimeoutError):
        client.with_options(timeout=2, max_retries=1).completions.create(
            model="", prompt="a", max_tokens=8000, n=100, extra_body=extra
        )
    wait_until(lambda: aborts(server) == before + 200, 20)
    wait_until(server.is_idle)


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_after_a_body_that_came_late(server, stream):
    body = json.dumps(ENDLESS | {"stream": stream}).encode()
    before = aborts(server)
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall(head.encode())
        assert server.health() == 200  # Time for HAProxy to pass the headers on.
        connection.sendall(body)
        wait_until(lambda: not server.is_idle())
    wait_until(lambda: aborts(server) == before + 100, 20)
    wait_until(server.is_idle)


@pytest.mark.parametrize(
    "header",
    [
        (b"X-Request-Id", b"caf\xe9"),
        (b"X-Session-Id", b"\xff"),
        (b"serve_multiplexed_model_id", b"\xff"),
        (b"X-Request-Timeout-Seconds", b"0.001"),
        (b"X-Request-Disconnect-Disabled", b"\xff"),
    ],
    ids=lambda header: header[0].decode(),
)
def test_headers_that_serve_would_trip_over(server, header):
    reply = server.http.post("/v1/completions", json=STORY, headers=[header])
    assert reply.json()["usage"]["completion_tokens"] == STORY["max_tokens"]


def test_the_access_log(server):
    server.http.get("/v1/models/nobody?key=secret", headers={"X-Request-Id": "mine"})
    wait_until(lambda: "INFO [mine] 127.0.0.1 GET /v1/models/nobody 404" in server.log)
    assert "secret" not in server.log
    assert "/health" not in server.log


async def test_a_burst_beside_silent_connections_is_answered_and_they_are_closed(server):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    silent = [socket.create_connection(("127.0.0.1", server.port), 60) for _ in range(4100)]
    paused = leader(server)

    async def call():
        body = STORY | {"max_tokens": 1, "stream": True}
        return await session.post(f"{server.url}/v1/completions", json=body)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        paused.suspend()
        try:
            replies = await asyncio.gather(*(call() for _ in range(700)))
            assert server.health() == 200
        finally:
            paused.resume()
        admitted = ARGS["max_num_seqs"] + ARGS["max_queued_requests"]
        assert Counter(reply.status for reply in replies) == {200: admitted, 503: 700 - admitted}
        for reply in replies:
            text = await reply.text()
            assert ('"length"' if reply.status == 200 else "server_overloaded") in text
    for connection in silent:
        with connection:
            assert connection.recv(1) == b""


def test_a_redeploy_keeps_the_groups_and_every_call(server, long_tiny, undisturbed):
    old_router, old_leader = server.process_named("Router"), leader(server)
    changes = {"served_model_name": "new", "log_format": "json", "num_replicas": 2}
    healths = set()

    def has_moved():
        healths.add(server.health())  # On a connection that the old HAProxy keeps.
        return not old_router.is_running()

    with traffic(server, 2, STORY, pause=0.2) as streams:
        server.redeploy(model=long_tiny, **ARGS, **changes)
        wait_until(has_moved)
    assert healths == {200}
    assert [stream.result() for stream in streams] == [undisturbed] * len(streams)
    assert server.http.get("/v1/models").json()["data"][0]["id"] == "new"
    wait_until(lambda: len(server.groups()) == 2)
    assert old_leader.pid in [group["ranks"][0]["pid"] for group in server.groups()]
    # The new group's lines, which are JSON now.
    wait_until(lambda: '"logger": "tailrace_workers.' in server.log)
    assert "ERROR" not in server.log


def test_a_stop_drains(server, undisturbed):
    """It ends the server, so it comes last."""
    leaders = [psutil.Process(group["ranks"][0]["pid"]) for group in server.groups()]
    for process in leaders:
        process.suspend()
    short, endless = Stream(server, **STORY, priority=-1), Stream(server, **ENDLESS)
    wait_until(lambda: short.status and endless.status)
    os.killpg(server.process.pid, signal.SIGTERM)
    wait_until(lambda: server.health() == 503)
    assert httpx.post(f"{server.url}/v1/completions", trust_env=False).status_code == 503
    for process in leaders:
        process.resume()

    assert short.result() == undisturbed
    assert endless.join().is_done
    assert "the server stopped" in endless.events[-1]["error"]["message"]
    assert server.process.wait(120) == 0
    assert not server.processes()
    assert "The router is stopping" in server.log
    assert not any(word in server.log for word in ("ERROR", "Traceback", "failed"))
