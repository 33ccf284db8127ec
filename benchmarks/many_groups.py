"""What one router costs with up to 64 groups and 10,000 open streams.

    PYTHONPATH=tests .venv/bin/python benchmarks/many_groups.py

The routes and the dispatcher are the real ones. Engines and clients are scripts in this process.
"""

import asyncio
import gc
import json
import random
import tempfile
import time
import timeit

import psutil

from support.checkpoints import save_without_weights
from support.scripted import load_parts
from tailrace import SamplingParams
from tailrace.api.app import create_app
from tailrace.config.server_args import ServerArgs
from tailrace.dispatch.policy import Policy
from tailrace.frontend.core import FrontEnd
from tailrace.telemetry.snapshots import snapshot
from tailrace_workers.protocol.messages import (
    PlainOutputs,
    SchedulerStats,
    SequenceOutput,
    StepOutputs,
)

STREAMS, PROMPT_TOKENS, OUTPUT_TOKENS, WAVES = 10_000, 1000, 50, 4
TOKEN = 260


class Engine:
    cache_tokens = max_length = 400_000
    max_num_seqs, first_sequence_id = 1024, 0

    def __init__(self):
        self.engine_id, self.remaining, self.admitted = id(self), {}, []

    def listen(self, listener):
        self.listener = listener

    def send(self, commands):
        for request in commands.add_requests:
            self.admitted += request.choices
            self.remaining |= dict.fromkeys(request.choices, request.sampling.max_tokens)
        for sequence_id in commands.aborts:
            self.remaining.pop(sequence_id, None)

    def step(self):
        last = [id_ for id_, left in self.remaining.items() if left == 1]
        ended = [SequenceOutput(id_, [TOKEN], finish_reason="length") for id_ in last]
        self.remaining = {id_: left - 1 for id_, left in self.remaining.items() if left > 1}
        plain = PlainOutputs(list(self.remaining), [TOKEN] * len(self.remaining))
        admitted, self.admitted = tuple(self.admitted), []
        stats = SchedulerStats(running=len(self.remaining))
        self.listener.on_outputs(StepOutputs(ended, stats, admitted=admitted, plain_outputs=plain))


def cluster(parts, groups):
    args = ServerArgs("model", num_replicas=groups, max_queued_requests=STREAMS)
    front_end, engines = FrontEnd(*parts, None, Policy.for_cluster(args)), []
    for _ in range(groups):
        engines.append(Engine())
        front_end.dispatcher.add_replica(engines[-1])
    front_end.dispatcher.listen()
    return front_end, engines


def prompts(count):
    """Each is half one of 50 documents, and half its own."""
    rng = random.Random(0)
    stems = [rng.choices(range(300, 30_000), k=PROMPT_TOKENS // 2) for _ in range(50)]
    for _ in range(count):
        yield rng.choice(stems) + rng.choices(range(300, 30_000), k=PROMPT_TOKENS // 2)


async def routing_cost(parts, groups):
    front_end, engines = cluster(parts, groups)
    times = []
    for index, prompt in enumerate(prompts(2000)):
        params = SamplingParams(max_tokens=OUTPUT_TOKENS)
        request = await front_end.prepare("r", {"prompt_token_ids": prompt}, params)
        start = time.thread_time()
        front_end.check_admission()
        front_end.start(request)
        times.append(time.thread_time() - start)
        engines[index % groups].step()
    collect = front_end.metrics.registry.collect
    scrape = 1e3 * min(timeit.repeat(lambda: snapshot(collect()), number=1, repeat=3))
    median = 1e6 * sorted(times)[len(times) // 2]
    print(f"{groups} groups: {median:.0f} us to route a request, {scrape:.1f} ms for a scrape")


async def stream(app, prompt, begun):
    body = {"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "stream": True}
    incoming = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
    del body, prompt
    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "query_string": b""}

    async def send(message):
        if "status" in message:
            begun.set_result(message["status"])

    await app(scope | {"headers": []}, incoming.get, send)


async def open_streams(parts):
    front_end, engines = cluster(parts, 64)
    app, process = create_app(front_end), psutil.Process()
    print(f"Before any stream: {process.memory_info().rss / 1e6:.0f} MB")
    for _ in range(WAVES):
        tasks = []
        for index, prompt in enumerate(prompts(STREAMS)):
            begun = asyncio.Future()
            tasks.append(asyncio.create_task(stream(app, prompt, begun)))
            assert await begun == 200
            if index % 2000 == 1999:  # Admits those that wait.
                for engine in engines:
                    engine.step()
        count, size = front_end.dispatcher.open_requests, process.memory_info().rss / 1e6
        start, tokens = time.thread_time(), 0
        while front_end.dispatcher.open_requests:
            for engine in engines:
                tokens += len(engine.remaining)
                engine.step()
                await asyncio.sleep(0)
        await asyncio.gather(*tasks)
        cost = 1e6 * (time.thread_time() - start) / tokens
        print(f"{count} open streams on 64 groups: {size:.0f} MB, {cost:.1f} us a token")
        gc.collect()


async def main():
    with tempfile.TemporaryDirectory() as model:
        save_without_weights(model, 8192)
        parts = load_parts(model)
        for groups in (2, 4, 8, 16, 32, 64):
            await routing_cost(parts, groups)
        await open_streams(parts)


if __name__ == "__main__":
    asyncio.run(main())
