"""2,000 streams through drains, redeploys, a burst, heavy requests, kills and a stop.

    PYTHONPATH=tests .venv/bin/python benchmarks/soak.py

It starts its own servers on loopback. It exits with 1 if a stream is lost or differs from its
undisturbed text, /health is slow, memory grows, or a heavy request stalls a stream.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import math
import multiprocessing
import os
import random
import resource
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import aiohttp
import httpx
import psutil

from support.checkpoints import MODEL, save_tiny
from support.servers import make_serve, wait_until
from support.streams import Stream

TOKENS = "vllm:generation_tokens_total"
CLIENTS, BURST = 24, 1000
FLAT_MEGABYTES, HEALTH_SECONDS, STALL_SECONDS = 20, 1, 0.1
ROUTERS, ROUTER_KILLS, CUT_SECONDS = 2, 3, 2
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.9, "top_p": 0.9, "stream_n": 4},
    {"n": 2, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"stop": [" the", "\n"], "min_tokens": 4, "logprobs": 2},
    {"structured_outputs": {"regex": "[a-z ]{20,60}"}, "priority": -1},
]


def make_bodies(rng, count):
    stems = [rng.choices(range(300, 30_000), k=rng.randint(1, 200)) for _ in range(6)]
    return [
        {"prompt": [*rng.choice(stems), 300 + seed], "seed": seed, "max_tokens": rng.randint(1, 48)}
        | rng.choice(SETTINGS)
        for seed in range(count)
    ]


def heavy_requests(length):
    """By name, each with the status that it should get."""

    def prompt(share, **fields):
        token_ids = random.Random(str(fields)).choices(range(3, 300), k=int(length * share))
        return {"prompt": token_ids, "max_tokens": 2} | fields

    return {
        "a long prompt": (200, prompt(1)),
        "n=128 on a long prompt": (200, prompt(1, n=128)),
        "prompt_logprobs=20": (200, prompt(0.25, prompt_logprobs=20)),
        "echo, logprobs=20 and n=128": (400, prompt(1, echo=True, logprobs=20, n=128)),
        "15 MiB of spaces": (400, {"prompt": " " * 15 * 2**20}),
    }


def post(server, content, timeout=600):
    url = f"{server.url}/v1/completions"
    return httpx.post(url, content=content, timeout=timeout, trust_env=False, verify=False)


def probe_health(url, stop, results):
    """In a process of its own, so that it waits for no client's thread."""
    seconds = []
    with httpx.Client(headers={"Connection": "close"}, timeout=30, trust_env=False) as http:
        while not stop.wait(0.1):
            start = time.monotonic()
            try:
                http.get(f"{url}/health")
                seconds.append(time.monotonic() - start)
            except httpx.TransportError:
                seconds.append(30)
    results.put(seconds)


@contextlib.contextmanager
def health_times(server):
    """The list is filled when the block ends."""
    stop, results, seconds = multiprocessing.Event(), multiprocessing.Queue(), []
    arguments = server.url, stop, results
    multiprocessing.Process(target=probe_health, args=arguments, daemon=True).start()
    yield seconds
    stop.set()
    seconds += results.get()


class Soak:
    def __init__(self, server, args):
        self.server, self.args, self.rng = server, args, random.Random(0)
        self.router_killed_at = -math.inf
        self.bodies, self.counts = make_bodies(self.rng, 100), Counter()
        with ThreadPoolExecutor(CLIENTS) as pool:
            streams = pool.map(lambda body: Stream(server, **body).join(), self.bodies)
            self.expected = [stream.result() for stream in streams]

    def check(self, stream, index):
        is_cut = stream.join().was_cut or stream.status == 503
        if is_cut and time.monotonic() < self.router_killed_at + CUT_SECONDS:
            self.counts["cut"] += 1
            return
        is_whole = stream.is_done and "usage" in stream.events[-1]
        self.counts["streams"] += 1
        if not is_whole or stream.result() != self.expected[index]:
            self.counts["wrong"] += 1
            print(f"Wrong: {stream.status} {stream.events[-1:]}", file=sys.stderr)

    def keep_asking(self, seed, stop):
        """A tenth of the calls hang up after a few chunks, and a twentieth time out unstreamed."""
        rng = random.Random(seed)
        while not stop.is_set():
            index, kind = rng.randrange(len(self.bodies)), rng.random()
            if kind < 0.1:
                Stream(self.server, rng.randrange(4), **self.bodies[index]).join()
                self.counts["hang-ups"] += 1
            elif kind < 0.15:
                body = {"prompt": "a cat", "max_tokens": 1000, "ignore_eos": True}
                with contextlib.suppress(httpx.TimeoutException):
                    post(self.server, json.dumps(body), timeout=1)
                    was_cut = time.monotonic() < self.router_killed_at + CUT_SECONDS
                    self.counts["cut" if was_cut else "wrong"] += 1
                self.counts["timeouts"] += 1
            else:
                self.check(Stream(self.server, **self.bodies[index]), index)

    def routers(self):
        listed = self.server.http.get("/status").json()["routers"]
        return [psutil.Process(router["pid"]) for router in listed]

    def kill_a_router(self, victim):
        """Its own streams are cut. A background response of each router must go on."""
        body = {"input": "Count.", "seed": 1, "max_output_tokens": 64, "ignore_eos": True}
        post_response = partial(self.server.http.post, "/v1/responses")
        text = post_response(json=body).json()["output"][0]["content"]
        ids = [post_response(json=body | {"background": True}).json()["id"] for _ in range(4)]
        restarts = self.server.metric("tailrace_group_restarts_total")
        tokens, ready = self.server.metric(TOKENS), self.server.log.count("is ready to serve")
        self.router_killed_at = time.monotonic()
        victim.kill()
        time.sleep(0.5)
        is_right = self.server.metric(TOKENS) >= tokens
        for response_id in ids:
            self.server.http.get(f"/v1/responses/{response_id}", params={"stream": True})
            response = self.server.http.get(f"/v1/responses/{response_id}").json()
            is_right &= response["output"][0]["content"] == text
        wait_until(lambda: self.server.log.count("is ready to serve") > ready, 600)
        is_right &= self.server.metric("tailrace_group_restarts_total") == restarts
        self.counts["wrong"] += not is_right
        print(f"A router was killed, after {self.counts['streams']} streams.", file=sys.stderr)

    def redeploy(self, groups):
        """The routers are replaced, and the groups stay, but for one that drains or is added."""
        routers = self.routers()
        self.server.redeploy(**self.args | {"num_replicas": groups})
        wait_until(lambda: not any(router.is_running() for router in routers), 600)
        wait_until(lambda: len(self.server.groups()) == groups, 600)
        wait_until(lambda: not self.server.groups("draining"), 600)

    async def burst(self):
        async def is_served(session):
            body = {"prompt": "a", "max_tokens": 1, "stream": True}
            async with session.post(f"{self.server.url}/v1/completions", json=body) as reply:
                return '"finish_reason":"length"' in await reply.text()

        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(600)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
            served = await asyncio.gather(*(is_served(session) for _ in range(BURST)))
        self.counts["wrong"] += served.count(False)

    def send_heavy_requests(self):
        for name, (status, body) in heavy_requests(1000).items():
            if (got := post(self.server, json.dumps(body)).status_code) != status:
                self.counts["wrong"] += 1
                print(f"Wrong: {name} got {got}", file=sys.stderr)

    def kill_a_rank(self, spared):
        def others():
            return [group for group in self.server.groups() if group["id"] != spared["id"]]

        wait_until(lambda: any(group["running"] for group in others()), 600)
        before = self.server.metric("tailrace_group_restarts_total")
        psutil.Process(self.rng.choice(others()[0]["ranks"])["pid"]).kill()
        wait_until(lambda: self.server.metric("tailrace_group_restarts_total") > before)

    def disturb(self, kills, streams):
        """Returns the megabytes of a router and of one group's ranks, after each kill."""
        self.redeploy(groups=1)
        (spared,) = self.server.groups()
        self.redeploy(groups=2)
        pids = [rank["pid"] for rank in spared["ranks"]]
        (spared,) = [group for group in self.server.groups() if group["ranks"][0]["pid"] in pids]
        asyncio.run(self.burst())
        self.send_heavy_requests()
        watched = {"A router": (kept := self.routers()[0])}
        watched |= {f"Rank {rank}": psutil.Process(pid) for rank, pid in enumerate(pids)}
        megabytes = {name: [] for name in watched}
        for kill in range(1, kills + 1):
            wait_until(lambda: self.counts["streams"] >= streams * kill / kills, 3600)  # noqa: B023
            self.kill_a_rank(spared)
            print(f"Kill {kill}, after {self.counts['streams']} streams.", file=sys.stderr)
            for name, process in watched.items():
                megabytes[name].append(process.memory_info().rss / 1e6)
            if kill <= ROUTER_KILLS:
                wait_until(lambda: len(self.server.groups()) == 2, 600)
                self.kill_a_router(next(each for each in self.routers() if each != kept))
        return megabytes

    def stop_under_open_streams(self):
        streams = [Stream(self.server, **body) for body in self.bodies[:CLIENTS]]
        wait_until(lambda: all(stream.status for stream in streams))
        os.killpg(self.server.process.pid, signal.SIGTERM)
        for index, stream in enumerate(streams):
            self.check(stream, index)
        return self.server.process.wait(120) == 0 and not self.server.processes()


def soak(options):
    # A small cache, so that requests are preempted too.
    args = {"model": options.model, "device": "cpu", "num_gpu_blocks_override": 90}
    args |= {"num_routers": ROUTERS}
    args |= {"num_replicas": 2, "pipeline_parallel_size": options.pipeline_parallel_size}
    with make_serve(**args) as server, ThreadPoolExecutor(CLIENTS) as pool:
        server.wait_until_ready()
        run, stop, start = Soak(server, args), threading.Event(), time.monotonic()
        with health_times(server) as health:
            clients = [pool.submit(run.keep_asking, seed, stop) for seed in range(CLIENTS)]
            try:
                megabytes = run.disturb(options.kills, options.streams)
            finally:
                stop.set()
            for client in clients:
                client.result()
            wait_until(lambda: len(server.groups()) == 2 and server.is_idle(), 600)
        print(f"Resumed: {server.metric('tailrace_resumed_streams_total'):.0f}")
        print(f"Preempted: {server.metric('vllm:num_preemptions_total'):.0f}")
        print(f"KV cache in use at the end: {server.metric('vllm:kv_cache_usage_perc'):.0%}")
        has_stopped = run.stop_under_open_streams()

    counts, p99 = run.counts, statistics.quantiles(health, n=100)[-1]
    print(f"{counts['streams']} streams in {time.monotonic() - start:.0f} s")
    print(f"Lost or different: {counts['wrong']}")
    print(f"Also {counts['hang-ups']} hang-ups and {counts['timeouts']} timeouts")
    print(f"Cut with their router: {counts['cut']}")
    print(f"/health, {len(health)} times: p99 {p99:.3f} s, longest {max(health):.3f} s")
    print(f"The stop left no process and had status 0: {has_stopped}")
    for name, sizes in megabytes.items():
        print(f"{name}, MB:", *(f"{size:.0f}" for size in sizes))
    is_flat = all(sizes[-1] - sizes[0] <= FLAT_MEGABYTES for sizes in megabytes.values())
    return not counts["wrong"] and p99 < HEALTH_SECONDS and is_flat and has_stopped


def longest_gap(server, request):
    """Between two chunks of a stream, while `request` is served."""
    body = {"prompt": "a cat", "max_tokens": 32_000, "ignore_eos": True, "stream": True}
    with ThreadPoolExecutor(1) as pool:
        reply, times = pool.submit(post, server, request), [time.monotonic()]
        while not reply.done():
            with server.http.stream("POST", "/v1/completions", json=body) as stream:
                stream.raise_for_status()  # Refusals would come without a gap.
                for _ in stream.iter_raw():
                    times.append(time.monotonic())
                    if reply.done():
                        break
    gaps = (later - earlier for earlier, later in itertools.pairwise(times))
    return reply.result().status_code, max(gaps)


def stalls():
    """On a model so small that a step's own time is a few milliseconds. It counts in each gap."""
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    passed = True
    with tempfile.TemporaryDirectory() as model:
        save_tiny(model, max_position_embeddings=32_768, **sizes)
        with make_serve(model=model, device="cpu", kv_cache_memory_bytes=2**27) as server:
            server.wait_until_ready()
            Stream(server, prompt="a", max_tokens=1000).join()
            for name, (status, body) in heavy_requests(32_000).items():
                got, gap = longest_gap(server, json.dumps(body).encode())
                print(f"A stream's longest gap beside {name} ({got}): {1000 * gap:.0f} ms")
                passed &= got == status and gap < STALL_SECONDS
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--streams", type=int, default=2000)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--pipeline-parallel-size", type=int, default=2)
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    sys.exit(not all([stalls(), soak(options)]))


if __name__ == "__main__":
    main()
