"""Clocks for work on the device."""

import re
import time
from collections.abc import Callable
from typing import Self
from unittest import mock

import torch

from gpu_check.scale import Scale
from tailrace_workers.execution.graphs import Graphs
from tailrace_workers.protocol.start_progress import StartProgress

_SLOW_SECONDS = 0.001
_SLOW_REPEATS, _REPEATS = 2, 32  # In a graph. Each replay also costs the host some microseconds.


def seconds(scale: Scale, work: Callable[[], object]) -> float:
    scale.synchronize()
    start = time.perf_counter()
    work()
    scale.synchronize()
    return time.perf_counter() - start


def device_seconds(scale: Scale, work: Callable[[], object]) -> float:
    """Replayed from a graph on a GPU, so that launching costs nothing."""
    if scale.device.type != "cuda":
        return seconds(scale, work)
    is_slow = min(seconds(scale, work) for _ in range(3)) > _SLOW_SECONDS
    repeats = _SLOW_REPEATS if is_slow else _REPEATS
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            work()
    return min(seconds(scale, graph.replay) for _ in range(3)) / repeats


def one_phase_a_line(progress: StartProgress) -> str:
    """A start's time, and then that of each phase."""
    return re.sub(r"[:,] (?=\d)", "\n  ", progress.describe_times())


class GraphClock:
    """Records an event before and after each graph that an engine replays.

    Unlike a profiler, that hardly slows the host.
    """

    def __init__(self, scale: Scale) -> None:
        self._scale = scale
        self._spans: list[tuple[torch.cuda.Event | _HostEvent, ...]] = []
        run = Graphs.run

        def timed_run(*arguments: object) -> None:
            start = self._record()
            run(*arguments)
            self._spans.append((start, self._record()))

        self._patch = mock.patch.object(Graphs, "run", timed_run)

    def __enter__(self) -> Self:
        self._patch.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._patch.stop()

    def idle_share(self) -> float:
        """From the first graph to the last. Copies and kernels outside graphs count as idle."""
        if not self._spans:
            return 1
        self._scale.synchronize()
        busy = sum(start.elapsed_time(stop) for start, stop in self._spans)
        return 1 - busy / self._spans[0][0].elapsed_time(self._spans[-1][1])

    def _record(self) -> "torch.cuda.Event | _HostEvent":
        if self._scale.device.type != "cuda":
            return _HostEvent()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


class _HostEvent:
    def __init__(self) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, later: Self) -> float:
        return 1000 * (later._time - self._time)
