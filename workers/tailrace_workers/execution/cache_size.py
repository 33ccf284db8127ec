"""How much memory the KV cache gets."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from tailrace_workers.execution import host_memory
from tailrace_workers.execution.model_runner import ModelRunner
from tailrace_workers.execution.sampler import GrammarMasks
from tailrace_workers.protocol.config import EngineConfig, StartupError
from tailrace_workers.protocol.messages import Sampling
from tailrace_workers.scheduling.plan import (
    Chunk,
    NewRequest,
    SchedulerConfig,
    StepPlan,
    StepResult,
)

_GIB = 2**30
_CPU_CACHE_BYTES = 2 * _GIB
_MAX_CONTEXT_BYTES = 2**30  # Of a process, outside torch's allocator.
_ALLOCATOR_GAP_BYTES = _GIB // 4  # Steps of other sizes leave gaps that the heaviest does not.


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


def cache_bytes(
    config: EngineConfig,
    least: int,
    gpu: GpuMemory | None,
    local_group_ranks: int = 1,
    lora_bytes: int = 0,
) -> int:
    """For one rank, once the weights are loaded. Those on a CPU share the default size.

    `least` is what one block takes with the later pools, or else `num_gpu_blocks_override` blocks.
    On a CPU, the adapters' `lora_bytes` are not yet paged in, so they do not show as used.
    """
    if config.num_gpu_blocks_override:
        wanted = least
    elif config.kv_cache_memory_bytes:
        wanted = config.kv_cache_memory_bytes
    elif gpu:
        return _bytes_within(config.gpu_memory_utilization, least, gpu)
    else:
        wanted = _CPU_CACHE_BYTES // config.ranks
    if wanted < least:
        raise StartupError(
            f"the KV cache has no room for one block, which needs {least} bytes in all; "
            "raise kv_cache_memory_bytes"
        )
    if gpu:
        _check_room(wanted, "this machine's", gpu.free - gpu.step - gpu.graphs)
    else:
        needed, reserved = wanted * local_group_ranks, lora_bytes * local_group_ranks
        _check_room(needed, "this machine's", host_memory.machine_bytes(), reserved)
        if (free := host_memory.container_free_bytes()) is not None:
            _check_room(needed, "this container's", free, reserved)
    return wanted


def _check_room(wanted: int, whose: str, room: int, lora_bytes: int = 0) -> None:
    if wanted <= room < wanted + lora_bytes:
        raise StartupError(
            f"a KV cache of {_gib(wanted)} and adapters of {_gib(lora_bytes)} exceed {whose} room "
            f"for them, {_gib(room)}; lower max_loras, max_lora_rank or kv_cache_memory_bytes"
        )
    if wanted > room:
        raise StartupError(
            f"a KV cache of {_gib(wanted)} exceeds {whose} room for it, {_gib(room)}; "
            "lower kv_cache_memory_bytes or num_gpu_blocks_override"
        )


def _bytes_within(utilization: float, least: int, gpu: GpuMemory) -> int:
    allowed = int(gpu.total * utilization)
    usable = min(allowed, gpu.ours + gpu.free)
    step = gpu.step + gpu.graphs + _ALLOCATOR_GAP_BYTES
    room = usable - gpu.ours - step
    if room < least:
        is_shared = usable < allowed
        remedy = "stop other programs on the GPU" if is_shared else "raise gpu_memory_utilization"
        raise StartupError(
            f"no GPU memory is left for the KV cache: the model takes {_gib(gpu.ours)} and a step "
            f"{_gib(step)}, of the {_gib(usable)} that it may use; "
            f"{remedy}, or lower max_num_seqs or max_num_batched_tokens"
        )
    return room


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


def _gib(size: int) -> str:
    return f"{size / _GIB:.2f} GiB"
