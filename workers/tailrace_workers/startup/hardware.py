"""The choices that depend on the machine: the backend and the size of a step."""

import ctypes
import logging

import torch

from tailrace_kernels.backend import Backend
from tailrace_kernels.reference.backend import ReferenceBackend
from tailrace_workers.distributed.parallel_state import ParallelState
from tailrace_workers.protocol.config import DEFAULT_MAX_NUM_SEQS, EngineConfig, StartupError
from tailrace_workers.scheduling.cost import cost_model
from tailrace_workers.scheduling.plan import SchedulerConfig
from tailrace_workers.startup import cache_layout
from tailrace_workers.startup.eagle_loading import attention_of

logger = logging.getLogger(__name__)

_TORCH_THREADS = torch.get_num_threads()  # Now, since a draft model's start lowers it.
_MAX_LOADING_THREADS = 8  # Each holds a second copy of one matrix.
_TOKEN_BUDGETS = {"cpu": 512, "cuda": 2048}
_LARGE_GPU_BYTES = 70 * 2**30
# Large steps and their graphs take several GiB. With less room, the KV cache needs those more.
_LARGE_STEP_ROOM_BYTES = 16 * 2**30
_LARGE_GPU_MAX_NUM_SEQS = 1024
_LARGE_GPU_TOKEN_BUDGET = 8192
# A live request waits for the step that runs when it arrives, so background steps are short.
_BACKGROUND_BUDGETS = {"cpu": 64, "cuda": 512}
_DRAFT_ROWS = {"cpu": 64, "cuda": 256}


def backend_name(requested: str, device: torch.device) -> str:
    if requested != "auto":
        return requested
    return "triton" if device.type == "cuda" else "cpu"


def make_backend(
    name: str, device: torch.device, dtype: torch.dtype, local_ranks: int, config: EngineConfig
) -> Backend:
    """Each backend is imported only when chosen, so that none needs another's compiler."""
    torch.set_num_threads(min(torch.get_num_threads(), max(_TORCH_THREADS // local_ranks, 1)))
    fp8_cache = config.kv_cache_dtype == "fp8"
    if name == "reference":
        return ReferenceBackend(device, dtype, config.shape.has_experts, fp8_cache)
    if name == "triton":
        return _triton_backend(device, dtype, config.batch_invariant, fp8_cache)
    if fp8_cache:
        raise StartupError("kv_cache_dtype fp8 needs a GPU; on a CPU, set it to auto")
    return cpu_backend(dtype, _cpu_threads(local_ranks), config)


def _triton_backend(
    device: torch.device, dtype: torch.dtype, batch_invariant: bool, fp8_cache: bool
) -> Backend:
    try:
        from tailrace_kernels.gpu.backend import TritonBackend, is_interpreted
    except ModuleNotFoundError as error:
        raise StartupError(
            f"the triton backend needs the package {error.name}, which comes with CUDA builds of "
            "torch; install it, or set kernel_backend to reference"
        ) from error
    if device.type == "cpu" and not is_interpreted():
        raise StartupError(
            "kernel_backend triton needs a CUDA GPU, or TRITON_INTERPRET=1 for tests; "
            "set kernel_backend to auto"
        )
    return TritonBackend(device, dtype, batch_invariant, fp8_cache)


def cpu_backend(dtype: torch.dtype, threads: int, config: EngineConfig) -> Backend:
    from tailrace_kernels.cpu.attention import pair_blocks
    from tailrace_kernels.cpu.backend import CpuBackend
    from tailrace_kernels.cpu.intrinsics import target

    if dtype != torch.float32 and not target.converts_float16():
        raise StartupError("this CPU lacks F16C instructions; set dtype to float32")
    arithmetic = _cpu_arithmetic(config.cpu_arithmetic, dtype, target.arithmetics())
    caches_pairs = arithmetic != "float32" and all(
        pair_blocks.suits(config.block_size, layer.attention.head_size)
        for layer in config.shape.decoder_layers
        if layer.attention
    )
    head = config.speculation.eagle if config.speculation else None
    if (
        caches_pairs
        and head
        and not pair_blocks.suits(config.block_size, attention_of(head).head_size)
    ):
        # Changing the target's attention for it would change the target's tokens.
        raise StartupError(f"{head.model} has heads of an odd size; set cpu_arithmetic to float32")
    backend = CpuBackend(dtype, threads, config.shape.has_experts, arithmetic, caches_pairs)
    if not target.has_fast_threads():
        logger.warning("Numba found no OpenMP, so decoding runs at half speed. Install libgomp1.")
    return backend


def _cpu_arithmetic(requested: str, dtype: torch.dtype, available: list[str]) -> str:
    if requested == "auto":
        return available[0] if dtype == torch.bfloat16 else "float32"
    if requested not in available:
        raise StartupError(
            f"cpu_arithmetic is {requested}, but this CPU has {', '.join(available)}"
        )
    if requested != "float32" and dtype != torch.bfloat16:
        raise StartupError(f"cpu_arithmetic {requested} needs dtype bfloat16")
    return requested


def _cpu_threads(local_ranks: int) -> int:
    from tailrace_kernels.cpu.intrinsics import target

    return max(target.thread_count() // local_ranks, 1)


def loading_threads(backend: Backend, local_ranks: int) -> int:
    """How many layers to load at once. For a GPU, threads share each tensor instead."""
    return min(_cpu_threads(local_ranks), _MAX_LOADING_THREADS) if backend.name == "cpu" else 1


def scheduler_config(config: EngineConfig, parallel: ParallelState) -> SchedulerConfig:
    """Every rank of a group calls this at once, with its weights loaded. Pools have one block."""
    device = parallel.device
    max_num_seqs, token_budget = DEFAULT_MAX_NUM_SEQS, _TOKEN_BUDGETS[device.type]
    if device.type == "cuda":
        suits = int(_suits_large_steps(config, device))
        if parallel.min_over_ranks("large steps", suits):
            max_num_seqs, token_budget = _LARGE_GPU_MAX_NUM_SEQS, _LARGE_GPU_TOKEN_BUDGET
    max_num_seqs = config.max_num_seqs or max_num_seqs
    token_budget = config.max_num_batched_tokens or token_budget
    if device.type == "cuda" and parallel.is_leader:
        logger.info("A step holds up to %d sequences and %d tokens.", max_num_seqs, token_budget)
    return SchedulerConfig(
        max_num_seqs=max_num_seqs,
        token_budget=token_budget,
        pools=cache_layout.pools(config),
        block_size=config.block_size,
        prefix_caching=config.enable_prefix_caching,
        background_budget=_BACKGROUND_BUDGETS[device.type],
        stages=config.pipeline_parallel_size,
        cost=cost_model(config.shape, device.type),
        max_loras=config.max_loras,
        draft_rows=_DRAFT_ROWS[device.type] if config.speculation else 0,
    )


def largest_token_budget(config: EngineConfig, device: torch.device) -> int:
    """That `scheduler_config` may choose."""
    default = _LARGE_GPU_TOKEN_BUDGET if device.type == "cuda" else _TOKEN_BUDGETS[device.type]
    return config.max_num_batched_tokens or default


def _suits_large_steps(config: EngineConfig, device: torch.device) -> bool:
    """Other programs' memory does not count, so that a restart chooses the same."""
    if backend_name(config.kernel_backend, device) != "triton":
        return False  # The reference's attention takes memory for every query and key.
    total = torch.cuda.get_device_properties(device).total_memory
    if config.kv_cache_memory_bytes:
        usable = total - config.kv_cache_memory_bytes
    else:
        usable = int(total * config.gpu_memory_utilization)
    room = usable - torch.cuda.memory_allocated(device)
    return bool(total >= _LARGE_GPU_BYTES and room >= _LARGE_STEP_ROOM_BYTES)


def return_freed_memory() -> None:
    """glibc would keep the buffers that weights passed through: a third of their size again."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
