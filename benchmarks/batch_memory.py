"""The peak memory of `tailrace run-batch`: python benchmarks/batch_memory.py [LINES ...]

Each size runs in a new process, with the default model's tokenizer and a scripted engine that
finishes requests out of order. The run is then resumed with its last rows removed.
"""

import asyncio
import itertools
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

from tailrace import AsyncEngineArgs
from tailrace.cli.run_batch.offline import RunOptions, run_batch
from tailrace.config import checkpoint
from tailrace.dispatch.engine_client import EngineCallbacks
from tailrace.frontend import embedded
from tailrace.frontend.core import FrontEnd
from tailrace.inputs.tokenizer import Tokenizer
from tailrace_workers.protocol.messages import (
    EngineCommands,
    SchedulerStats,
    SequenceOutput,
    StepOutputs,
)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REDONE_ROWS = 1000


class ScriptedEngine:
    cache_tokens = max_length = 65536
    first_sequence_id = 0
    max_num_seqs = 256

    def listen(self, listener: EngineCallbacks) -> None:
        self._listener = listener

    def send(self, commands: EngineCommands) -> None:
        for choices in commands.add_requests:
            (add_request,) = choices.split()
            output = SequenceOutput(
                add_request.sequence_id, add_request.prompt_token_ids[:8], finish_reason="length"
            )
            step_outputs = StepOutputs([output], SchedulerStats())
            asyncio.get_running_loop().call_later(random.random() / 20, self._deliver, step_outputs)

    def close(self) -> None:
        pass

    def _deliver(self, step_outputs: StepOutputs) -> None:
        self._listener.on_outputs(step_outputs)


def start_scripted(args: AsyncEngineArgs) -> FrontEnd:
    resolved = checkpoint.resolve(args)
    tokenizer = Tokenizer.of(resolved)
    return FrontEnd(resolved, tokenizer, ScriptedEngine())


def run(folder: Path) -> tuple[float, float]:
    """The peak resident memory in MB, and the seconds."""
    options = RunOptions(folder / "in.jsonl", folder / "out.jsonl", AsyncEngineArgs(MODEL))
    began = time.perf_counter()
    with mock.patch.object(embedded, "start", start_scripted):
        failed = run_batch(options)
    if failed:
        raise RuntimeError(f"{failed} requests failed")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    return peak, time.perf_counter() - began


def run_in_new_process(folder: Path) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(run, folder).result()


def measure(lines: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with (folder / "in.jsonl").open("w") as file:
            for number in range(lines):
                body = {"prompt": f"Tell me about the number {number}. " * 4, "max_tokens": 8}
                line = {"custom_id": f"request-{number}", "url": "/v1/completions", "body": body}
                print(json.dumps(line), file=file)
        whole = run_in_new_process(folder)
        with (folder / "out.jsonl").open("rb+") as file:
            file.truncate(sum(map(len, itertools.islice(file, max(lines - REDONE_ROWS, 0)))))
        resumed = run_in_new_process(folder)
    for kind, (peak, seconds) in {"whole": whole, "resumed": resumed}.items():
        print(f"{lines:9,} lines, {kind:7} {peak:6.0f} MB {seconds:7.1f} s", flush=True)


if __name__ == "__main__":
    for size in map(int, sys.argv[1:] or (5_000, 500_000)):
        measure(size)
