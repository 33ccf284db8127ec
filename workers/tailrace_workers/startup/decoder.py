"""Starts a decoder: its weights, kernels, KV cache and graphs."""

import dataclasses
import logging
from functools import partial

import torch

from tailrace_kernels.backend import Backend, Recorder
from tailrace_workers.distributed.parallel_state import ParallelState
from tailrace_workers.execution.model_runner import ModelRunner
from tailrace_workers.models.decoder import Decoder
from tailrace_workers.models.layers import ModelContext
from tailrace_workers.models.lora import ModelAdapters
from tailrace_workers.models.pooling_head import PoolingHead
from tailrace_workers.models.rope import rope_tables
from tailrace_workers.models.weights import Weights
from tailrace_workers.progress_bar import LoggedProgressBar
from tailrace_workers.protocol.config import EngineConfig, StartupError
from tailrace_workers.protocol.start_progress import StartProgress
from tailrace_workers.scheduling.plan import SchedulerConfig
from tailrace_workers.startup import (
    cache_layout,
    cache_size,
    eagle_loading,
    gpu_profile,
    hardware,
    kernel_uses,
)
from tailrace_workers.startup.compile_log import logged_compiles
from tailrace_workers.startup.failures import final_failures
from tailrace_workers.startup.kernels import prepare_kernels
from tailrace_workers.startup.pool_sizes import PoolSizes, log_capacity
from tailrace_workers.startup.start_record import StartRecord
from tailrace_workers.startup.summary import log_summary
from tailrace_workers.startup.weight_source import model_dtype, open_weights

logger = logging.getLogger(__name__)

_DTYPES_BY_RANGE = (torch.float32, torch.bfloat16, torch.float16)
_WAITING = "waiting for the other ranks"


@final_failures()
def start_runner(
    config: EngineConfig, parallel: ParallelState, progress: StartProgress | None = None
) -> ModelRunner:
    """Every rank of a group calls this at once."""
    progress = progress or StartProgress()
    device = parallel.device
    on_gpu = device.type == "cuda"
    free_at_start = torch.cuda.mem_get_info()[0] if on_gpu else 0
    progress.begin("opening the weights")
    # Other threads read too, whose CPU time does not count as progress.
    weights = open_weights(config, parallel.shard, device, on_read=progress.advance)
    progress.begin(_WAITING, may_spin=True)
    dtype = _choose_dtype(config, weights, parallel)
    cache_shape = cache_layout.cache_shape(config, parallel.shard, config.max_model_len)
    head = config.speculation.eagle if config.speculation and parallel.is_leader else None
    if head:
        cache_shape = eagle_loading.with_head_layer(cache_shape, config, head)
    backend_name = hardware.backend_name(config.kernel_backend, device)
    progress.begin("preparing the kernels", may_spin=on_gpu)
    uses = kernel_uses.before_layers(config.shape)
    compiles = partial(logged_compiles, backend_name, progress.advance, not parallel.is_leader)
    with compiles():
        backend = hardware.make_backend(backend_name, device, dtype, parallel.local_ranks, config)
    if config.shape.overflows_float16 and backend.activation_dtype == torch.float16:
        raise StartupError(
            f"the activations of {config.model} would overflow float16; set dtype to bfloat16"
        )
    progress.begin("loading the weights")
    threads = hardware.loading_threads(backend, parallel.local_ranks)
    adapters = None
    if config.max_loras:
        adapters = ModelAdapters(config.shape, config.max_loras, config.max_lora_rank)
    context = ModelContext(backend, weights, parallel, config.shape, cache_shape, uses, adapters)
    model = Decoder(context, threads)
    if adapters:
        uses.lora = adapters.shape
        _allocate_adapters(adapters, backend, parallel)
    pooling_head = None
    if config.shape.pooling and parallel.is_leader:
        pooling_head = PoolingHead(config, backend, weights, uses)
    eagle, all_uses = None, [uses]
    if head:
        tokens = hardware.largest_token_budget(config, device)
        eagle, head_uses = eagle_loading.load_head(
            config, head, context, model, tokens, progress.advance
        )
        all_uses.append(head_uses)
    with compiles():
        record = StartRecord(backend, config, dtype, parallel.rank, parallel.local_ranks)
        prepare_kernels(backend, config, all_uses, record, progress)
    progress.begin(_WAITING, may_spin=True)
    parallel.barrier("loaded")  # So that no rank is inside a collective when another fails.

    uses_graphs = backend.is_asynchronous and not config.enforce_eager

    def make_runner(scheduling: SchedulerConfig, max_length: int) -> ModelRunner:
        shape = dataclasses.replace(cache_shape, max_length=max_length)
        ropes = cache_layout.ropes(config, parallel.shard, max_length)
        if head:
            ropes.append(rope_tables(eagle_loading.attention_of(head).rope, max_length))
        cache = backend.kv_cache(shape, [pool.size + 1 for pool in scheduling.pools], ropes)
        if config.prefault_kv_cache:
            cache.prefault()
        return ModelRunner(
            model,
            backend,
            parallel,
            cache,
            scheduling,
            max_length,
            uses_graphs,
            eagle,
            pooling_head,
        )

    capture_graphs = partial(_capture_graphs, progress=progress, quiet=not parallel.is_leader)
    scheduling = hardware.scheduler_config(config, parallel)
    gpu, has_captured = None, False
    if on_gpu:
        progress.begin("running a first step, which sets NCCL up", may_spin=True)
        profile = partial(
            gpu_profile.profile_gpu,
            make_runner=partial(make_runner, scheduling, config.max_model_len),
            run_step=partial(
                gpu_profile.run_heaviest_step,
                max_length=config.max_model_len,
                vocab_size=config.shape.vocab_size,
            ),
            free_at_start=free_at_start,
            shares_gpu=config.shares_gpu,
        )
        measure = partial(capture_graphs, warm_up=True, activity="measuring CUDA graphs")
        gpu, has_captured = gpu_profile.profile_with_record(profile, measure, record, parallel)
    pools = range(len(scheduling.pools))
    block_bytes = [cache_shape.block_bytes(pool, backend.cache_dtypes) for pool in pools]
    sizes = PoolSizes(config, scheduling, block_bytes)
    lora_bytes = adapters.slots.nbytes if adapters else 0
    budget = cache_size.cache_bytes(
        config, sizes.least_bytes, gpu, parallel.local_group_ranks, lora_bytes
    )
    progress.begin(_WAITING, may_spin=True)
    scheduling = sizes.divide(budget, parallel.min_over_ranks)

    progress.begin("allocating the KV cache", may_spin=on_gpu)
    runner = make_runner(scheduling, scheduling.longest_sequence(config.max_model_len))
    if gpu:
        capture_graphs(runner, warm_up=not has_captured, activity="capturing CUDA graphs")
        gpu_profile.record_graph_bytes(gpu, record)
    is_recordable = config.ranks == 1 and not backend.is_asynchronous
    if isinstance(backend, Recorder) and is_recordable and not config.enforce_eager:
        progress.begin("recording the forward pass")
        runner.record_forward(backend)
    hardware.return_freed_memory()
    progress.begin(_WAITING, may_spin=True)
    arithmetics = parallel.gather("ready", backend.arithmetic)
    if len(set(arithmetics)) > 1:
        runner.arithmetic = "+".join(arithmetics)
    if parallel.is_leader:
        log_summary(config, backend, dtype)
        log_capacity(scheduling, config.max_model_len)
    return runner


def _allocate_adapters(adapters: ModelAdapters, backend: Backend, parallel: ParallelState) -> None:
    """Before the KV cache is sized, so that it leaves their slots room."""
    try:
        adapters.allocate(backend)
    except (torch.OutOfMemoryError, OSError) as error:
        raise StartupError(
            "there is no memory for the adapters' slots; lower max_loras or max_lora_rank"
        ) from error
    if parallel.is_leader:
        shape, mib = adapters.shape, adapters.slots.nbytes / 2**20
        logger.info("LoRA: %d slots of rank %d take %.0f MiB.", shape.slots, shape.max_rank, mib)


def _choose_dtype(config: EngineConfig, weights: Weights, parallel: ParallelState) -> torch.dtype:
    # Each stage has seen only its own shards, and all must send and receive one type.
    own = _DTYPES_BY_RANGE.index(model_dtype(config, weights))
    return _DTYPES_BY_RANGE[parallel.min_over_ranks("dtype", own)]


def _capture_graphs(
    runner: ModelRunner, warm_up: bool, activity: str, progress: StartProgress, quiet: bool
) -> None:
    if not (captures := runner.graph_captures(warm_up)):
        return
    progress.begin(activity, may_spin=True)
    with LoggedProgressBar(
        desc="Capturing graphs", total=len(captures), unit="graph", quiet=quiet
    ) as bar:
        for capture in captures:
            capture()
            bar.update()
            progress.advance()
