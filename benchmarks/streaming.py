"""What the streaming layer costs, with a scripted engine in place of the model.

PYTHONPATH=tests .venv/bin/python benchmarks/streaming.py
"""

import asyncio
import json
import os
import resource
import socket
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp

from support.checkpoints import save_without_weights
from support.servers import serve_run
from tailrace import AsyncEngineArgs, AsyncLLM, RequestOutputKind, SamplingParams

STREAMS, TOKENS = 256, 400
IDLE_SECONDS = 15
FLOOD_RATE, FLOOD_TOKENS = 200_000, 4000
BODY = {"prompt": "Once upon a time", "stream": True}


async def read(http, **body):
    """The bytes of a stream, with HTTP's chunk framing, and its number of events."""
    size = events = 0
    async with http.post("/v1/completions", json=BODY | body, raise_for_status=True) as reply:
        async for data in reply.content.iter_any():
            size, events = size + len(data), events + data.count(b"\n\n")
    return size + len(b"ff\r\n\r\n") * events, events


def cpu_seconds(server):
    """Of every process of the server but the scripted engine."""
    processes = [p for p in server.processes() if "ray::Leader" not in " ".join(p.cmdline())]
    return sum(sum(process.cpu_times()[:2]) for process in processes)


async def idle_cores(server):
    """Ray's housekeeping, which goes on whatever the load."""
    await asyncio.sleep(5)
    before = cpu_seconds(server)
    await asyncio.sleep(IDLE_SECONDS)
    return (cpu_seconds(server) - before) / IDLE_SECONDS


async def token_cost(server, http, idle, streams, tokens, rounds=1, **body):
    before, start, results = cpu_seconds(server), time.perf_counter(), []
    for _ in range(rounds):
        reads = (read(http, max_tokens=tokens, **body) for _ in range(streams))
        results += await asyncio.gather(*reads)
    total, (size, events) = rounds * streams * tokens, map(sum, zip(*results, strict=True))
    housekeeping = idle * (time.perf_counter() - start) / total * 1e6
    cost = (cpu_seconds(server) - before) / total * 1e6
    return (
        f"{cost:.1f} us ({cost - housekeeping:.1f} above idle) "
        f"and {size / total:.0f} bytes a token, {total / events:.1f} a chunk"
    )


async def first_token_ms(ask):
    times = []
    for _ in range(300):
        start = time.perf_counter()
        await ask()
        times.append(time.perf_counter() - start)
        await asyncio.sleep(0.01)
    return 1000 * statistics.median(times)


def stall(server):
    """A stream whose client never reads, behind a small receive buffer."""
    content = json.dumps(BODY | {"max_tokens": 30_000}).encode()
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    connection.connect(("127.0.0.1", server.port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(content)}\r\n\r\n"
    connection.sendall(head.encode() + content)
    return connection


async def memory(server, http):
    def sample():
        proxies = [process for process in server.processes() if process.name() == "haproxy"]
        size = sum(p.memory_info().rss for p in (server.process_named("Router"), *proxies))
        return f"{size / 1e6:.0f} MB at {server.metric('vllm:num_requests_running'):.0f} streams"

    samples, stalled = [sample()], [stall(server) for _ in range(200)]
    reads = asyncio.gather(*(read(http, max_tokens=300) for _ in range(1800)))
    # Once the others end, the stalled streams get all of the engine's tokens.
    for _ in range(8):
        await asyncio.sleep(15)
        samples.append(await asyncio.to_thread(sample))
    await reads
    for connection in stalled:
        connection.close()
    return ", ".join(samples)


async def over_http(server):
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(600)
    async with aiohttp.ClientSession(server.url, connector=connector, timeout=timeout) as http:
        await asyncio.gather(*(read(http, max_tokens=10) for _ in range(STREAMS)))
        idle = await idle_cores(server)
        print(f"Idle: {idle:.0%} of a core")
        for stream_n in (1, 8) * 3:
            cost = await token_cost(server, http, idle, STREAMS, TOKENS, stream_n=stream_n)
            print(f"HTTP, {STREAMS} streams, stream_n={stream_n}: {cost}")
        for tokens, rounds in ((100, 100), (10_000, 1)):
            cost = await token_cost(server, http, idle, 16, tokens, rounds)
            print(f"HTTP, {tokens} tokens a stream: {cost}")
        print(f"HTTP, first token: {await first_token_ms(lambda: read(http, max_tokens=1)):.2f} ms")
        print(f"2,000 streams, 200 stalled: {await memory(server, http)}")


async def flood(server):
    """The engine makes more tokens than the router could send one by one."""
    async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as http:
        for _ in range(3):
            start = time.perf_counter()
            reads = (read(http, max_tokens=FLOOD_TOKENS) for _ in range(STREAMS))
            events = sum(count for _, count in await asyncio.gather(*reads))
            total = STREAMS * FLOOD_TOKENS
            rate = total / (time.perf_counter() - start)
            print(f"HTTP, a flood: {rate:.0f} tokens/s, {total / events:.1f} a chunk")


async def from_python(model):
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model))

    async def consume(**settings):
        async for _ in engine.generate(BODY["prompt"], SamplingParams(**settings)):
            pass

    for kind in RequestOutputKind:
        start = time.process_time()
        await asyncio.gather(
            *(consume(max_tokens=TOKENS, output_kind=kind) for _ in range(STREAMS))
        )
        microseconds = (time.process_time() - start) / (STREAMS * TOKENS) * 1e6
        print(f"AsyncLLM, {STREAMS} streams, {kind.name}: {microseconds:.1f} us a token")
    print(f"AsyncLLM, first token: {await first_token_ms(lambda: consume(max_tokens=1)):.2f} ms")
    engine.shutdown()


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    script = str(Path(__file__).resolve().with_name("scripted_engine"))
    os.environ["PYTHONPATH"] = os.pathsep.join([script, os.environ.get("PYTHONPATH", "")])
    with tempfile.TemporaryDirectory() as model:
        save_without_weights(model, 32768)
        asyncio.run(from_python(model))
        with serve_run(model=model, device="cpu", max_num_seqs=2000) as server:
            server.wait_until_ready()
            asyncio.run(over_http(server))
        os.environ["SCRIPTED_TOKENS_PER_SECOND"] = str(FLOOD_RATE)
        with serve_run(model=model, device="cpu") as server:
            server.wait_until_ready()
            asyncio.run(flood(server))


if __name__ == "__main__":
    main()
