"""Times engines on a CPU, with no HTTP. They take turns, so that the machine's drift hits all."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpu_check.driving import Request, add_requests
from tailrace import AsyncEngineArgs
from tailrace.config import checkpoint
from tailrace_workers.engine.core import Engine
from tailrace_workers.protocol.messages import Adapter

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


class Timing(NamedTuple):
    prefill_seconds: float
    """Until every request has a token."""
    decode_rate: float
    """Tokens a second after that."""
    tokens: list[list[int]]


def start_engine(model: object = MODEL, **arguments: object) -> Engine:
    settings = {"device": "cpu", "enable_prefix_caching": False, "max_model_len": 2048} | arguments
    config = checkpoint.resolve(AsyncEngineArgs(str(model), **settings)).engine
    return Engine(replace(config, prefault_kv_cache=True))  # As a server does.


def time_requests(
    engine: Engine, requests: list[Request], adapters: Sequence[Adapter | None] = (None,)
) -> Timing:
    tokens: dict[int, list[int]] = defaultdict(list)

    def run_while(condition: Callable[[], bool]) -> tuple[float, int]:
        start = time.perf_counter()
        while engine.has_work and condition():
            for output in engine.step().outputs:
                tokens[output.sequence_id] += output.token_ids
        return time.perf_counter() - start, sum(map(len, tokens.values()))

    add_requests(engine, requests, adapters)
    prefill_seconds, early = run_while(lambda: len(tokens) < len(requests))
    decode_seconds, total = run_while(lambda: True)
    outputs = [tokens[index] for index in range(len(requests))]
    return Timing(prefill_seconds, (total - early) / decode_seconds, outputs)


def take_turns(runs: Mapping[str, Callable[[], Timing]], turns: int) -> dict[str, Timing]:
    """The medians, after a turn that warms each up."""
    timings = defaultdict(list)
    for _ in range(1 + turns):
        for name, run in runs.items():
            timings[name].append(run())
    return {
        name: Timing(
            prefill_seconds=statistics.median(each.prefill_seconds for each in found[1:]),
            decode_rate=statistics.median(each.decode_rate for each in found[1:]),
            tokens=found[-1].tokens,
        )
        for name, found in timings.items()
    }
