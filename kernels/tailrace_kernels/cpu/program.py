"""Runs operations, one at a time or as a recorded program, in a single call without the GIL.

Each operation is split into tasks. A thread takes its own share of them, then steals what is left
of the others'. It waits only between operations, when it holds no task, so a thread that is
descheduled meanwhile holds up nobody.

Kernels are called by address, so the threads' loop is compiled once, and Numba does not optimise
every kernel again for each layer around it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace_kernels.cpu import linear
from tailrace_kernels.cpu.intrinsics.compiler import (
    call_address,
    ceil_div,
    kernel,
    prange,
    routine,
    split_range,
)
from tailrace_kernels.cpu.intrinsics.memory import (
    CACHE_LINE_BYTES,
    Array,
    Pointer,
    allocate,
    at,
    is_null,
    pointer_to,
    prefetch,
)
from tailrace_kernels.cpu.intrinsics.threads import atomic_load, fetch_add, pause, sched_yield
from tailrace_kernels.cpu.intrinsics.vector import LANES
from tailrace_kernels.cpu.operation import (
    Batch,
    Split,
    Task,
    TaskKernel,
    compile_kernel,
    encode,
    tensors_of,
    unpack,
)
from tailrace_kernels.cpu.recording import Recording

_COUNTER_PADDING = 16  # Between the counters of two threads, so that they share no cache line.
_MIN_TOKENS_PER_TASK = 4  # Sharing out less of a cheap operation costs more than it saves.
_MAX_TASKS_PER_THREAD = 24
_SPINS_BEFORE_YIELD = 2000
_PREFETCH_BYTES_PER_SPIN = 256


class _Header(NamedTuple):
    """What the threads' loop knows of an operation. The words of its arguments follow."""

    address: int
    split: int
    pieces_per_token: int


_HEADER_WORDS = len(_Header._fields)
_OPERATION_WORDS = 32


class Threads:
    """The backend's `Executor`."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._tasks_done = allocate(1, torch.int64).numpy()  # On a cache line of its own.
        self._scratch = torch.empty(count, 0)
        self._batch: Batch | None = None  # Keeps the addresses in its words valid.
        self._batch_words = np.zeros(0, np.int64)
        self._recording: Recording | None = None

    @property
    def tasks_done(self) -> int:
        return int(self._tasks_done[0])

    def output(self, rows: int, width: int) -> Tensor:
        return self._recording.output(rows, width) if self._recording else torch.empty(rows, width)

    def scratch(self, width: int) -> Tensor:
        with self.unchecked():
            if width > self._scratch.shape[1]:
                whole_lines = width + -width % LANES
                self._scratch = allocate(self.count * whole_lines, torch.float32)
                self._scratch = self._scratch.view(self.count, whole_lines)
        return self._scratch

    def submit(
        self,
        kernel: TaskKernel,
        args: tuple[Any, ...],
        dtype: torch.dtype = torch.float32,
        pieces_per_token: int = 1,
    ) -> None:
        address = compile_kernel(kernel, dtype).address
        header = _Header(address, kernel.split.value, pieces_per_token)
        operation = [*header, *encode(args)]
        if self._recording:
            assert len(operation) <= _OPERATION_WORDS
            operation += [0] * (_OPERATION_WORDS - len(operation))
            self._recording.add(operation, tensors_of(args))
        else:
            self.run(np.array([operation]), tokens=args[0].shape[0])

    def use_batch(self, batch: Batch) -> None:
        self._batch = batch
        self._batch_words = np.array(encode(batch))

    def unchecked(self) -> contextlib.AbstractContextManager[None]:
        return self._recording.unchecked() if self._recording else contextlib.nullcontext()

    def run(self, operations: Array, tokens: int) -> None:
        """Run encoded `operations` [count, words] in order, on their first `tokens` rows."""
        _run(operations, tokens, self._batch_words, self._tasks_done, self.count)

    @contextlib.contextmanager
    def record(self) -> Iterator[Recording]:
        """Inside it, operations are noted and not run, so their outputs hold no values."""
        self._recording = Recording()
        try:
            with self._recording:
                yield self._recording
        finally:
            self._recording = None


@kernel
def _run(operations: Array, tokens: int, batch: Array, tasks_done: Array, threads: int) -> None:
    tasks_taken = np.zeros((threads, len(operations) + _COUNTER_PADDING), np.int64)
    done_before = tasks_done[0]
    for thread in prange(threads):
        _run_thread(
            operations=operations,
            tokens=tokens,
            batch=at(batch, 0),
            tasks_taken=tasks_taken,
            tasks_done=at(tasks_done, 0),
            done_before=done_before,
            thread=np.int64(thread),
        )


@routine
def _run_thread(
    operations: Array,
    tokens: int,
    batch: Pointer,
    tasks_taken: Array,
    tasks_done: Pointer,
    done_before: int,
    thread: Any,
) -> None:
    """One thread's work on all operations. Each begins once all earlier tasks are done.

    `tasks_taken` [threads, operations + padding] counts the tasks taken from each thread's share.
    """
    threads, stride = tasks_taken.shape
    for index in range(len(operations)):
        start = at(operations, index * operations.shape[1])
        header = unpack(_Header, start)
        words = at(start, _HEADER_WORDS)
        tasks = _count_tasks(header, words, tokens, threads)
        if header.split == Split.MATMUL:
            first_task = split_range(tasks, thread, threads).start
            args = unpack(linear.MatmulArgs, words)
            weights = linear.first_weights(args, tokens, first_task, tasks)
        else:
            weights = pointer_to(0, np.uint8)
        _wait(tasks_done, done_before, weights)
        for turn in range(threads):
            owner = (thread + turn) % threads
            share = split_range(tasks, owner, threads)
            taken = at(tasks_taken, owner * stride + index)
            while atomic_load(taken) < len(share):
                part = share.start + fetch_add(taken, 1)
                if part < share.stop:
                    # A dtype has no value at run time, so the last is a placeholder.
                    task = Task(tokens, part, tasks, thread, batch)
                    call_address(header.address, (words, task, None))
                    fetch_add(tasks_done, 1)
        done_before += tasks


@routine
def _count_tasks(header: _Header, words: Pointer, tokens: int, threads: int) -> int:
    if header.split == Split.MATMUL:
        return linear.count_tasks(unpack(linear.MatmulArgs, words), tokens, threads)
    if header.split == Split.BY_PIECES:
        return min(tokens * header.pieces_per_token, _MAX_TASKS_PER_THREAD * threads)
    if header.split == Split.BY_TOKENS:
        return min(ceil_div(tokens, _MIN_TOKENS_PER_TASK), threads)
    return min(tokens, 1)


@routine
def _wait(tasks_done: Pointer, needed: int, weights: Pointer) -> None:
    """Spin until `needed` tasks are done, and meanwhile prefetch `weights`, if any."""
    spins = 0
    while atomic_load(tasks_done) < needed:
        if spins >= _SPINS_BEFORE_YIELD:
            sched_yield()
        elif not is_null(weights):
            for offset in range(0, _PREFETCH_BYTES_PER_SPIN, CACHE_LINE_BYTES):
                prefetch(at(weights, spins * _PREFETCH_BYTES_PER_SPIN + offset))
        else:
            pause()
        spins += 1
