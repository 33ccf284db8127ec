"""Runs each section in a process of its own, since one fault on a GPU ruins its whole process."""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple

from gpu_check import (
    correctness,
    families,
    formats,
    groups,
    invariance,
    kernels,
    restart,
    serving,
    speculation,
    speed,
)
from gpu_check.correctness import Rows
from gpu_check.interpreter import skip_overflow_checks, sum_dots_in_order
from gpu_check.limits import weight_bytes
from gpu_check.scale import Scale

Part = Callable[[], Rows]

_PART_SECONDS = 150
_MAX_WEIGHT_SHARE = 0.8  # Of the GPU's memory.
# Starting a process also polls all others. Of two threads that read one's status, one gets 255.
_STATUS_LOCK = threading.Lock()


class Section(NamedTuple):
    parts: list[Part]
    """Each has its own process."""
    is_parallel: bool = False
    """It times nothing, so its parts can run beside each other and those of alike sections."""
    skip_below_seconds: float | None = None
    """For one that only compares speeds: with less time left, it is skipped and not failed."""
    skip_reason: str | None = None


def by_name(scale: Scale, folder: Path) -> dict[str, Section]:
    """In order. `kernels` compiles on many cores, and leaves the timed ones Triton's cache."""
    sections = {
        "kernels": Section(kernels.parts(scale), is_parallel=True),
        "families": Section(families.parts(scale), is_parallel=True),
        "formats": Section(formats.parts(scale), is_parallel=True),
    }
    for check in (correctness.engine, speculation.speculation, groups.group):
        sections[check.__name__] = Section([partial(check, scale)], is_parallel=True)
    for check in (invariance.invariance, speed.sampling):  # The first takes much memory.
        sections[check.__name__] = Section([partial(check, scale)])
    starts = restart.first_start, restart.second_start
    sections["restart"] = Section([partial(start, scale, folder) for start in starts])
    for model, shape in scale.mixtures.items():
        fits = weight_bytes(shape) < _MAX_WEIGHT_SHARE * scale.memory_bytes()
        sections[f"serving-{model}"] = Section(
            [partial(serving.mixture, scale, model, folder)],
            skip_reason=None if fits else f"its weights take {weight_bytes(shape) / 2**30:.0f} GiB",
        )
    for format_name in ("fp8", "int4"):
        model = f"{list(scale.models)[-1]}:{format_name}"
        sections[f"serving-{model}"] = Section([partial(serving.narrow, scale, model, folder)])
    for measure, arguments, skip_below_seconds in [
        (serving.serving, (folder,), None),
        (speculation.verifying, (), 30),
        (speed.attention, (), 20),
        (serving.invariant, (folder,), 60),
        (speed.baseline, (), 60),
    ]:
        for model in reversed(scale.models):
            sections[f"{measure.__name__}-{model}"] = Section(
                [partial(measure, scale, model, *arguments)], skip_below_seconds=skip_below_seconds
            )
    return sections


def run_sections(
    sections: Mapping[str, Section], deadline: float, processes: int
) -> Iterator[list[str]]:
    for is_parallel, alike in groupby(sections.items(), key=lambda item: item[1].is_parallel):
        parts = [(name, section, part) for name, section in alike for part in section.parts]
        stop, keep_going = multiprocessing.Pipe(duplex=False)
        run = partial(_run_part, deadline=deadline, stop=stop)
        # Ctrl-C does not reach the parts' sessions. It closes `keep_going`, which ends them.
        with stop, ThreadPoolExecutor(processes if is_parallel else 1) as pool, keep_going:
            for rows in pool.map(run, *zip(*parts, strict=True)):
                yield from rows


def _run_part(
    name: str, section: Section, part: Part, deadline: float, stop: Connection
) -> list[list[str]]:
    began = time.monotonic()
    if section.skip_reason:
        return [[name, "skipped", section.skip_reason]]
    if section.skip_below_seconds and deadline - began < section.skip_below_seconds:
        return [[name, "skipped", f"too little time was left: make gpu-check GPU_CHECK={name}"]]
    print(f"Running {name}", file=sys.stderr, flush=True)
    rows = run_apart(name, part, min(deadline - began, _PART_SECONDS), stops=[stop])
    lines = [f"{name}, after {time.monotonic() - began:.0f} s:", *map("  ".join, rows)]
    print("\n  ".join(lines), file=sys.stderr, flush=True)
    return rows


def run_apart(
    name: str, part: Part, seconds: float, per_row: bool = False, stops: Sequence[Connection] = ()
) -> list[list[str]]:
    """With `per_row`, it is stopped only once `seconds` have passed without a new row.

    It is also stopped when the other end of one of `stops` is closed.
    """
    if seconds <= 0:
        return [[name, "FAILED", "no time was left"]]
    # The server imports torch once for all sections, and never touches CUDA.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with tempfile.NamedTemporaryFile("r") as report:
        work = partial(_work_through, part, Path(report.name))
        child = context.Process(target=work)
        with _STATUS_LOCK:
            child.start()
        try:
            reported = 0
            while not (has_ended := wait([child.sentinel, *stops], seconds)) and per_row:
                before, reported = reported, Path(report.name).stat().st_size
                if reported == before:
                    break
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            with _STATUS_LOCK:
                child.kill()
                child.join()
        rows = [json.loads(line) for line in report]
    if not has_ended:
        rows.append([name, "FAILED", f"stopped after {seconds:.0f} s"])
    elif child.exitcode:
        rows.append([name, "FAILED", f"its process ended with status {child.exitcode}"])
    return rows


def _work_through(part: Part, report: Path) -> None:
    os.setsid()
    os.dup2(2, 1)  # Standard output is for the table.
    # The interpreter computes with NumPy, which warns of the NaN that blocks are poisoned with.
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton")
    skip_overflow_checks()
    sum_dots_in_order()
    for name, check in part():
        try:
            result, figure = "ok", check() or ""
        except Exception as error:
            traceback.print_exc()
            result = "FAILED"
            figure = " ".join(f"{type(error).__name__}: {error}".split())[:120]
        with report.open("a") as file:
            for line in figure.split("\n"):
                print(json.dumps([name, result, line]), file=file)
                name = ""
