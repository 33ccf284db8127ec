"""How much memory the KV cache gets."""

from tailrace_workers.protocol.config import EngineConfig, StartupError
from tailrace_workers.startup import host_memory
from tailrace_workers.startup.gpu_profile import GpuMemory

_GIB = 2**30
_CPU_CACHE_BYTES = 2 * _GIB
_ALLOCATOR_GAP_BYTES = _GIB // 4  # Steps of other sizes leave gaps that the heaviest does not.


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


def _gib(size: int) -> str:
    return f"{size / _GIB:.2f} GiB"
