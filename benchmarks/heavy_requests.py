"""For how long one heavy request holds up the front end's event loop, with a scripted engine.

PYTHONPATH=tests .venv/bin/python benchmarks/heavy_requests.py [WORD ...]

Words choose the cases that have one in their name. A turn is counted as the lesser of its wall time
and the process's CPU time. So it includes threads that hold the GIL, but not other processes.
"""

import asyncio
import gc
import json
import sys
import tempfile
import time
from pathlib import Path

import msgspec

from support.checkpoints import save_without_weights
from support.scripted import load_parts, scripted_front_end
from tailrace import RequestOutputKind, SamplingParams
from tailrace.api.app import create_app
from tailrace.batch.disk import DiskThread
from tailrace.batch.files import rows
from tailrace.batch.files.input_file import InputFile, InputRequest
from tailrace.batch.run.local import LocalClient
from tailrace_workers.protocol import wire
from tailrace_workers.protocol.messages import (
    SchedulerStats,
    SequenceOutput,
    StepOutputs,
    TokenLogprobs,
)

CONTEXT, STEP_TOKENS, STEP_SEQUENCES, ROUNDS = 2**17, 8192, 1024, 3
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
MEBIBYTE = 2**20


def ids(count):
    return [300 + index * 7 % 48_000 for index in range(count)]


def tools(count, properties):
    schema = {"properties": {f"p{n}": {"type": "string"} for n in range(properties)}}
    return [{"function": {"name": f"f{n}", "parameters": schema}} for n in range(count)]


def scoring(prompt, logprobs, **fields):
    return {"prompt": prompt, "echo": True, "logprobs": logprobs, "max_tokens": 1} | fields


def unused(value):
    return {"prompt": "a", "unused": value}


def with_calls(count, arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return {"messages": [{"role": "assistant", "tool_calls": [call]}] * count, "max_tokens": 1}


def with_schema(schema):
    return {"prompt": "a", "structured_outputs": {"json": schema}}


HTTP_CASES = {
    "prompt_logprobs 20, 8,000 tokens": lambda: {"prompt": ids(8000), "prompt_logprobs": 20},
    "prompt_logprobs 20, 35,000 tokens": lambda: {"prompt": ids(35_000), "prompt_logprobs": 20},
    "prompt_logprobs 20, 35,000 tokens, streamed": lambda: (
        {"prompt": ids(35_000), "prompt_logprobs": 20, "stream": True}
    ),
    "echo, logprobs 4, 131,000 tokens": lambda: scoring(ids(131_000), 4),
    "echo, logprobs 1, 64 prompts of 4,096": lambda: scoring([ids(4096)] * 64, 1),
    "echo, logprobs 20, n 128, 270 tokens": lambda: scoring(ids(270), 20, n=128),
    "echo, logprobs 20, n 128, 10,000 tokens": lambda: scoring(ids(10_000), 20, n=128),
    "chat, top_logprobs 20, n 16, 1,000 tokens each": lambda: (
        {"messages": HELLO, "logprobs": True, "top_logprobs": 20, "n": 16, "max_tokens": 1000}
    ),
    "chat, top_logprobs 20, n 64, 3,000 tokens each": lambda: (
        {"messages": HELLO, "logprobs": True, "top_logprobs": 20, "n": 64, "max_tokens": 3000}
    ),
    "n 128, 4,000 tokens each": lambda: {"prompt": "a", "n": 128, "max_tokens": 4000},
    "n 128, a prompt of 131,000": lambda: {"prompt": ids(131_000), "n": 128},
    "1,024 prompts of 1,000": lambda: {"prompt": [ids(1000)] * 1024},
    "1,024 prompts, streamed": lambda: {
        "prompt": ["a"] * 1024,
        "stream": True,
        "stream_options": {"continuous_usage_stats": True},
    },
    "body: 15 MiB of spaces": lambda: {"prompt": " " * 15 * MEBIBYTE},
    "body: 2 million escapes": lambda: {"prompt": "abcde\n" * 2_000_000},
    "body: 2 million \\u escapes": lambda: {"prompt": "颜" * 2_000_000},
    "body: 130,000 lists": lambda: unused([[]] * 130_000),
    "body: 130,000 keys": lambda: unused({f"k{n}": None for n in range(130_000)}),
    "body: 800,000 floats": lambda: unused([n / 7 for n in range(800_000)]),
    "body: a million keys": lambda: unused({f"{n}": 0 for n in range(10**6)}),
    "body: a million brackets in a string": lambda: unused('{"a": "[b]"}' * 500_000),
    "body: a million lists": lambda: unused([[]] * 10**6),
    "body: 4,000 integers of 4,000 digits": lambda: unused([10**3999] * 4000),
    "body: 130,000 nested objects, 2 million escapes": lambda: unused(
        [[{"a": {}}] * 43_000, "abcd\n" * 2_000_000, [None] * 300_000]
    ),
    "stop strings of 1,024 characters, n 128": lambda: {
        "prompt": "a",
        "stop": [f"{n:1024}" for n in range(64)],
        "n": 128,
        "max_tokens": 200,
    },
    "a tool with 16,000 floats": lambda: {
        "messages": HELLO,
        "tools": [{"function": {"name": "f", "parameters": {"enum": [1e-300 / 7] * 16_000}}}],
    },
    "4,096 messages": lambda: {"messages": HELLO * 4096, "max_tokens": 1},
    "4,096 results of tools, 15 MiB": lambda: {
        "messages": [
            *with_calls(1, "{}")["messages"],
            *[{"role": "tool", "content": "a" * 3800}] * 4095,
        ]
    },
    "a call with 15 MiB of arguments": lambda: with_calls(
        1, json.dumps({"a": "\n" * 5 * MEBIBYTE})
    ),
    "a tool with 2 million escapes": lambda: {
        "messages": HELLO,
        "tools": [{"function": {"name": "f", "description": "a\n" * 2_000_000}}],
    },
    "1,024 tools": lambda: {"messages": HELLO, "tools": tools(1024, 8), "max_tokens": 1},
    "1,024 tools of 24 properties": lambda: {"messages": HELLO, "tools": tools(1024, 24)},
    "a schema of 5,000 properties": lambda: with_schema(
        tools(1, 5000)[0]["function"]["parameters"]
    ),
    "a schema with 30,000 floats": lambda: with_schema({"enum": [1e-300 / 7] * 30_000}),
    "a schema of 15 MiB": lambda: with_schema({"description": "a" * 15 * MEBIBYTE}),
    "16,384 choices": lambda: {
        "prompt": "a",
        "structured_outputs": {"choice": [f"choice {n}" for n in range(16_384)]},
    },
    "/tokenize, 260,000 tokens": lambda: {"prompt": " cat" * 260_000, "return_token_strs": True},
    "/detokenize, 260,000 tokens": lambda: {"tokens": ids(260_000)},
}
BATCH_CASES = ["prompt_logprobs 20, 8,000 tokens", "prompt_logprobs 20, 35,000 tokens"]


class Meter:
    """Runs in every turn of the loop. It leaves out the time that the scripted engine takes."""

    def __init__(self):
        self.longest = self.engine_seconds = 0

    async def run(self):
        while True:
            wall, cpu, self.engine_seconds = time.perf_counter(), time.process_time(), 0
            await asyncio.sleep(0)
            turn = min(time.perf_counter() - wall, time.process_time() - cpu)
            self.longest = max(self.longest, turn - self.engine_seconds)


def logprobs(position, count):
    top_ids = [300 + (position * 31 + rank) % 48_000 for rank in range(count)]
    return TokenLogprobs(-1 / 3, 30, top_ids, [-rank / 7 for rank in range(1, count + 1)])


def outputs_of(request):
    """One for each step."""
    sampling, length = request.sampling, len(request.prompt_token_ids)
    if (count := sampling.prompt_logprobs) is not None:
        for start in range(1, length, STEP_TOKENS):
            scored = [logprobs(at, count) for at in range(start, min(start + STEP_TOKENS, length))]
            yield SequenceOutput(request.sequence_id, [], prompt_logprobs=scored)
    for position in range(1, sampling.max_tokens + 1):
        scored = () if sampling.logprobs is None else [logprobs(position, sampling.logprobs)]
        reason = "length" if position == sampling.max_tokens else None
        yield SequenceOutput(request.sequence_id, [300 + position], scored, finish_reason=reason)


async def run_engine(engines, meter):
    """Its steps are decoded in the front end's time, as those from a socket are."""
    running = []
    while True:
        await asyncio.sleep(0 if running else 0.001)
        start = time.thread_time()
        gc.disable()
        admitted = [request.sequence_id for request in engines.add_requests]
        running += map(outputs_of, engines.add_requests)
        engines.add_requests.clear()
        outputs = []
        for script in running[:STEP_SEQUENCES]:
            outputs.append(next(script))
            if outputs[-1].finish_reason:
                running.remove(script)
            if outputs[-1].prompt_logprobs:
                break
        step = msgspec.msgpack.encode(StepOutputs(outputs, SchedulerStats(), admitted=admitted))
        del outputs
        gc.enable()
        meter.engine_seconds += time.thread_time() - start
        if hasattr(engines, "listener"):
            engines.listener.on_outputs(msgspec.msgpack.decode(step, type=StepOutputs))


def path_of(name, body):
    if name.startswith("/"):
        return name.partition(",")[0]
    return CHAT if "messages" in body else COMPLETIONS


async def post(app, path, content):
    """Straight to the ASGI application, so that no client shares the loop."""
    status = size = position = 0

    async def receive():
        nonlocal position
        if position >= len(content):
            await asyncio.Future()
        await asyncio.sleep(0)
        start, position = position, position + 2**18
        more = position < len(content)
        return {"type": "http.request", "body": content[start:position], "more_body": more}

    async def send(message):
        nonlocal status, size
        status, size = message.get("status", status), size + len(message.get("body", b""))

    scope = {"type": "http", "method": "POST", "path": path, "headers": [], "query_string": b""}
    await app(scope, receive, send)
    return f"{status}, {size / 1e6:.1f} MB"


async def batch_row(client, body):
    response = await client.send(COMPLETIONS, body)
    request = InputRequest(position=0, line=1, size=0, key=0, custom_id="a", error=None)
    row = rows.encode(rows.RowId("0" * 8, "0" * 8, 0), request, response)
    await asyncio.to_thread(lambda: rows.parse(rows.as_line(row)))  # As the output file does.
    return f"{response.status}, {len(row) / 1e6:.1f} MB"


async def batch_scan(path):
    source, disk = InputFile(path, http_limits=True), DiskThread()
    await disk.run_incrementally(source.scan())
    await disk.close(source.close)
    return f"{source.bad_lines} bad"


async def from_python(front_end, prompt, **settings):
    """What `AsyncLLM.generate` does."""
    params = SamplingParams(**settings, output_kind=RequestOutputKind.FINAL_ONLY)
    request = await front_end.prepare("r", {"prompt_token_ids": prompt}, params)
    KEPT.append(await anext(front_end.start(request)))
    return "done"


KEPT = []  # When a result is freed is up to its caller.


async def measure(name, engines, ask):
    if not any(word in name for word in sys.argv[1:] or [""]):
        return
    turns = []
    for _ in range(ROUNDS):
        meter, start = Meter(), time.perf_counter()
        tasks = [asyncio.create_task(work) for work in (meter.run(), run_engine(engines, meter))]
        await asyncio.sleep(0)
        result = await ask()
        seconds = time.perf_counter() - start
        await asyncio.sleep(0.01)
        for task in tasks:
            task.cancel()
        turns.append(meter.longest * 1000)
        KEPT.clear()
    turn = sorted(turns)[ROUNDS // 2]
    print(f"{turn:6.0f} ms  {name}: {result} in {seconds:.2f} s", flush=True)


async def run_cases(parts):
    front_end, engines = scripted_front_end(parts)
    engines.max_length = front_end.dispatcher.max_length = CONTEXT
    record = engines.send
    engines.send = lambda commands: wire.encode(commands) and record(commands)
    app, client = create_app(front_end), LocalClient(front_end)
    await post(app, "/tokenize", json.dumps({"messages": HELLO}).encode())
    gc.collect()
    gc.freeze()  # As Serve does once a replica has started.
    print(f"The longest turn of the event loop, as the median of {ROUNDS} runs:")
    for name, make_body in HTTP_CASES.items():
        body = make_body()
        path, content = path_of(name, body), json.dumps(body, separators=",:").encode()
        del body
        await measure(name, engines, lambda: post(app, path, content))  # noqa: B023
    for name in BATCH_CASES:
        body = HTTP_CASES[name]()
        await measure(f"batch: {name}", engines, lambda: batch_row(client, body))  # noqa: B023
    for name in (name for name in HTTP_CASES if name.startswith("body:")):
        with tempfile.NamedTemporaryFile("w") as file:
            line = {"custom_id": "a", "url": COMPLETIONS, "body": HTTP_CASES[name]()}
            print(json.dumps(line, separators=",:"), file=file, flush=True)
            del line
            await measure(f"batch line, {name}", engines, lambda: batch_scan(Path(file.name)))
    prompt = ids(8000)
    name = "Python: prompt_logprobs 20, 8,000 tokens"
    await measure(name, engines, lambda: from_python(front_end, prompt, prompt_logprobs=20))
    gc.unfreeze()
    name += ", without gc.freeze"
    await measure(name, engines, lambda: from_python(front_end, prompt, prompt_logprobs=20))


def main():
    with tempfile.TemporaryDirectory() as model:
        save_without_weights(model, CONTEXT)
        asyncio.run(run_cases(load_parts(model)))


if __name__ == "__main__":
    main()
