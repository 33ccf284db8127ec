"""Measures the GPU memory that the model, its heaviest step and its graphs take."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from tailrace_workers.distributed.parallel_state import ParallelState
from tailrace_workers.execution.model_runner import ModelRunner
from tailrace_workers.execution.sampler import GrammarMasks
from tailrace_workers.protocol.messages import Sampling
from tailrace_workers.scheduling.plan import (
    Chunk,
    NewRequest,
    SchedulerConfig,
    StepPlan,
    StepResult,
)
from tailrace_workers.startup.start_record import StartRecord

_MAX_CONTEXT_BYTES = 2**30  # Of a process, outside torch's allocator.
_MAX_RECORDED_GRAPH_SHARE = 0.15


class GpuMemory(NamedTuple):
    total: int
    free: int
    ours: int
    """What this process holds between steps: mostly the weights."""
    step: int
    """What the heaviest step needs on top. It runs outside the graphs."""
    graphs: int
    """What all CUDA graphs take together: their pool, and the driver's own memory for them."""
    graph_set_up: int = 0
    """The part of `ours` that capturing them left behind, such as kernels' code."""


def profile_gpu(
    make_runner: Callable[[], ModelRunner],
    run_step: Callable[[ModelRunner], object],
    capture_graphs: Callable[[ModelRunner], None],
    free_at_start: int,
    shares_gpu: bool = False,
) -> GpuMemory:
    """On a runner with a tiny KV cache. Graphs hold the cache's address, so these are dropped."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    runner = make_runner()
    run_step(runner)
    step = torch.cuda.max_memory_reserved() - before
    before_graphs = _free_bytes()
    capture_graphs(runner)
    with_graphs = _free_bytes()
    runner.graphs.clear()
    graphs = max(_free_bytes() - with_graphs, 0)  # What stays in use counts as ours.
    graph_set_up = max(before_graphs - with_graphs - graphs, 0)
    del runner
    free, total = _free_bytes(), torch.cuda.mem_get_info()[1]
    ours = max(free_at_start - free, torch.cuda.memory_reserved())
    if shares_gpu:  # What a neighbour has loaded meanwhile is not ours.
        ours = min(ours, torch.cuda.memory_reserved() + _MAX_CONTEXT_BYTES)
    return GpuMemory(total, free, ours, step, graphs, graph_set_up)


def profile_with_record(
    profile: Callable[..., GpuMemory],
    capture_graphs: Callable[[ModelRunner], None],
    record: StartRecord,
    parallel: ParallelState,
) -> tuple[GpuMemory, bool]:
    """Also returns whether it had to capture the graphs to learn their memory."""
    # It is put back once the graphs have fitted, so a wrong figure can fail only one start.
    graph_bytes = record.take("graph_bytes")
    # All ranks capture or none does, since graphs hold collectives.
    all_know = parallel.min_over_ranks("graph bytes", int(graph_bytes is not None))
    if graph_bytes is None or not all_know:
        return profile(capture_graphs=capture_graphs), True
    gpu = profile(capture_graphs=lambda _: None)
    return gpu._replace(graphs=graph_bytes, graph_set_up=0), False


def record_graph_bytes(gpu: GpuMemory, record: StartRecord) -> None:
    """An implausible figure means that another program took memory meanwhile."""
    graph_bytes = gpu.graphs + gpu.graph_set_up
    if graph_bytes <= gpu.total * _MAX_RECORDED_GRAPH_SHARE:
        record.add(graph_bytes=graph_bytes)


def _free_bytes() -> int:
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def run_heaviest_step(runner: ModelRunner, max_length: int, vocab_size: int) -> StepResult:
    plan = heaviest_plan(runner.config, max_length)
    req_indices = [chunk.req_index for chunk in plan.chunks]
    allow_all = np.full((len(req_indices), math.ceil(vocab_size / 32)), -1, np.int32)
    return runner.sample(runner.forward(plan), GrammarMasks(req_indices, allow_all)).result()


def heaviest_plan(config: SchedulerConfig, max_length: int) -> StepPlan:
    """A full step, with every costly setting and one context at its longest, all in block 0."""
    sampling = Sampling(
        max_tokens=1,
        temperature=1,
        top_p=0.9,
        repetition_penalty=1.1,
        logprobs=20,
        prompt_logprobs=20,
    )
    plan = StepPlan()
    budget = config.token_budget
    for req_index in reversed(range(min(config.max_num_seqs, budget))):
        count = min(budget - req_index, max_length)  # It leaves a token for each later sequence.
        stop = count if plan.chunks else max_length
        start = stop - count
        plan.new_requests.append(NewRequest(req_index, [0] * stop, stop, sampling))
        plan.chunks.append(
            Chunk(
                req_index, start, stop, last_token=0, logprobs_start=start, logprobs_stop=stop - 1
            )
        )
        budget -= count
    return plan
