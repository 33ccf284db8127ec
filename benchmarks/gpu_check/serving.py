"""The engine's speed on random weights, with the defaults of this card."""

import json
import random
import statistics
import time
from collections import Counter
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from torch.profiler import ProfilerActivity, profile

from gpu_check.correctness import Rows
from gpu_check.driving import Request, add_requests, make_engine, random_prompt
from gpu_check.limits import Rates, decode_bytes, least_seconds, measure_rates
from gpu_check.scale import Scale
from gpu_check.shapes import in_format
from gpu_check.timing import GraphClock, one_phase_a_line
from tailrace_workers.engine.core import Engine
from tailrace_workers.engine.process import keep_collector_out_of_steps
from tailrace_workers.protocol.messages import Sampling
from tailrace_workers.protocol.start_progress import StartProgress

_SAMPLED = {"temperature": 0.8, "top_p": 0.9}
_PROFILED_KERNELS = 12

# On an H100.
_BANDWIDTH_TARGETS = {"8B": "84%", "1B": "68%"}
_THROUGHPUT_TARGETS = {"8B": "17500", "1B": "75000", "8B:fp8": "26000"}
_BATCH_1_TARGETS = {"8B:int4": "330"}
_IDLE_TARGET = "under 3%"
_COST_TARGET = "under 5%"


class Workload(NamedTuple):
    requests: int
    prompt_lengths: tuple[int, int]
    output_lengths: tuple[int, int]
    is_sampled: bool = False

    def scaled(self, scale: Scale) -> "Workload":
        return self._replace(
            requests=scale.of(self.requests, at_least=min(self.requests, 2)),
            prompt_lengths=tuple(scale.of(each, at_least=4) for each in self.prompt_lengths),
            output_lengths=tuple(scale.of(each, at_least=4) for each in self.output_lengths),
        )

    def __str__(self) -> str:
        prompt, output = (
            str(low) if low == high else f"{low} to {high}"
            for low, high in (self.prompt_lengths, self.output_lengths)
        )
        count = "batch 1" if self.requests == 1 else f"{self.requests} requests"
        return f"{count}, {prompt} in, {output} out{', top-p' if self.is_sampled else ''}"


_ALONE = Workload(1, (128, 128), (128, 128))
_EVEN = Workload(1000, (128, 128), (128, 128))
_MIXED = Workload(256, (100, 1024), (100, 1024))
_LONG = Workload(16, (8000, 8000), (128, 128))
_BATCH = Workload(256, (128, 128), (128, 128))


def serving(scale: Scale, name: str, folder: Path) -> Rows:
    bench = _Bench(scale, name, folder, batch_invariant=False)
    yield f"{name}: start", bench.start
    sampled = [each._replace(is_sampled=True) for each in (_ALONE, _EVEN)]
    for workload in (_ALONE, _EVEN, _MIXED, _LONG, *sampled):
        yield f"{name}: {workload.scaled(scale)}", partial(bench.measure, workload)
    for workload in (_ALONE, _EVEN):  # Last, since the profiler may leave launches slower.
        yield f"{name}: by kernel, {workload.scaled(scale)}", partial(bench.profile, workload)


def mixture(scale: Scale, name: str, folder: Path) -> Rows:
    """Its weights leave too little cache for more requests, and it has many launches to profile."""
    bench = _Bench(scale, name, folder, batch_invariant=False)
    yield f"{name}: start", bench.start
    for workload in (_ALONE, _BATCH):
        yield f"{name}: {workload.scaled(scale)}", partial(bench.measure, workload)
    for workload in (each._replace(output_lengths=(16, 16)) for each in (_ALONE, _BATCH)):
        yield f"{name}: by kernel, {workload.scaled(scale)}", partial(bench.profile, workload)


def narrow(scale: Scale, name: str, folder: Path) -> Rows:
    """`name` is a model, a colon and a format."""
    bench = _Bench(scale, name, folder, batch_invariant=False)
    for workload in (_ALONE, _EVEN):
        yield f"{name}: {workload.scaled(scale)}", partial(bench.measure, workload)
    yield f"{name}: by kernel, {_ALONE.scaled(scale)}", partial(bench.profile, _ALONE)


def invariant(scale: Scale, name: str, folder: Path) -> Rows:
    """The cost is against the figures that `serving` has left in `folder`."""
    bench = _Bench(scale, name, folder, batch_invariant=True)
    for workload in (_ALONE, _EVEN, _LONG):
        label = f"{name}, batch_invariant: {workload.scaled(scale)}"
        yield label, partial(bench.measure, workload)


class _Bench:
    def __init__(self, scale: Scale, name: str, folder: Path, batch_invariant: bool) -> None:
        self._scale, self._name, self._folder = scale, name, folder
        model, _, format_name = name.partition(":")
        self._shape = (scale.models | scale.mixtures)[model]
        if format_name:
            self._shape = in_format(self._shape, format_name)
        self._batch_invariant = batch_invariant
        self._runs = 0
        self._start_times = ""

    @cached_property
    def _rates(self) -> Rates:
        return measure_rates(self._scale)

    @cached_property
    def _engine(self) -> Engine:
        progress = StartProgress()
        progress.begin("opening its device")
        engine = make_engine(
            self._scale,
            self._shape,
            self._scale.dtypes[0],
            progress,
            kernel_backend=self._scale.bulk_backend,
            batch_invariant=self._batch_invariant,
            max_model_len=8192,
            max_num_seqs=None,
            max_num_batched_tokens=None,
        )
        self._start_times = one_phase_a_line(progress)
        keep_collector_out_of_steps()  # As a rank's process does.
        return engine

    def start(self) -> str:
        bandwidth, flops = self._rates
        return (
            f"{self._engine.cache_tokens} tokens of cache; the limits are for "
            f"{bandwidth / 1e9:.0f} GB/s and {flops / 1e12:.0f} TFLOP/s\n{self._start_times}"
        )

    def measure(self, workload: Workload) -> str:
        """At batch 1 the median step counts, and otherwise the whole time, prefill included."""
        rates = self._rates  # Before the KV cache takes the memory.
        engine, requests = self._engine, self._requests(workload)
        with GraphClock(self._scale) as clock:
            steps = _run(engine, requests)
        if workload.requests == 1:
            (prompt, sampling), rate = requests[0], 1 / statistics.median(steps)
            read = decode_bytes(self._shape, context=len(prompt) + sampling.max_tokens // 2)
            share = f"{read * rate / rates.bytes_per_second:.0%} of the bandwidth"
        else:
            rate = sum(sampling.max_tokens for _, sampling in requests) / sum(steps)
            share = f"{least_seconds(self._shape, requests, rates) / sum(steps):.0%} of the limit"
        figures = [f"{rate:.0f} tokens/s", share, f"idle {clock.idle_share():.1%}"]

        default_rate = self._folder / f"{self._name} {workload}"
        if not self._batch_invariant:
            default_rate.write_text(json.dumps(rate))
            if workload == _EVEN:
                figures[0] += _target(_THROUGHPUT_TARGETS.get(self._name))
                figures[2] += _target(_IDLE_TARGET)
            elif workload == _ALONE:
                figures[0] += _target(_BATCH_1_TARGETS.get(self._name))
                figures[1] += _target(_BANDWIDTH_TARGETS.get(self._name))
        elif default_rate.exists():
            cost = 1 - rate / json.loads(default_rate.read_text())
            figures.append(f"costs {cost:.1%}{_target(_COST_TARGET)}")
        return ", ".join(figures)

    def profile(self, workload: Workload) -> str:
        """A line for each of the kernels that took the most time."""
        device, engine, requests = self._scale.device.type, self._engine, self._requests(workload)
        with profile(activities=[getattr(ProfilerActivity, device.upper())]) as trace:
            _run(engine, requests)
        micros, calls = Counter[str](), Counter[str]()
        for event in trace.profiler.kineto_results.events():  # `trace.events` takes many seconds.
            if event.device_type().name.lower() == device:
                micros[event.name()] += event.duration_ns() / 1e3
                calls[event.name()] += 1
        assert micros, "the profiler saw no kernel; is CUPTI missing or forbidden?"
        return "\n".join(
            f"{own / micros.total():5.1%} {kernel[:50]}, "
            f"{calls[kernel]} x {own / calls[kernel]:.1f} us"
            for kernel, own in micros.most_common(_PROFILED_KERNELS)
        )

    def _requests(self, workload: Workload) -> list[Request]:
        """The same lengths in every run, and other tokens, so that none is found in the cache."""
        self._runs += 1
        workload = workload.scaled(self._scale)
        lengths, tokens = random.Random(0), random.Random(self._runs)
        settings = _SAMPLED if workload.is_sampled else {}
        return [
            (
                random_prompt(tokens, self._shape, lengths.randint(*workload.prompt_lengths)),
                Sampling(lengths.randint(*workload.output_lengths), seed=seed, **settings),
            )
            for seed in range(workload.requests)
        ]


def _run(engine: Engine, requests: list[Request]) -> list[float]:
    """The seconds of each step. The first includes taking the requests in."""
    times, tokens = [time.perf_counter()], 0
    add_requests(engine, requests)
    while engine.has_work:
        step = engine.step()
        tokens += len(step.plain_outputs.token_ids)
        tokens += sum(len(output.token_ids) for output in step.full_outputs)
        times.append(time.perf_counter())
    assert tokens == sum(sampling.max_tokens for _, sampling in requests), "tokens are missing"
    return [stop - start for start, stop in pairwise(times)]


def _target(target: str | None) -> str:
    return f" (target {target})" if target else ""
