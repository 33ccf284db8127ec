"""From a configuration to a model runner that is checked, sized and warm."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module

import torch

from tailrace_kernels.backend import Backend, Recorder, UnrecordedOperationError
from tailrace_kernels.linear import SILU
from tailrace_kernels.lora import LoraLayer, LoraShape
from tailrace_kernels.verification.model import KernelMismatchError, KernelUses, check_all
from tailrace_kernels.verification.verifier import Verifier
from tailrace_workers.distributed.parallel_state import ParallelState
from tailrace_workers.distributed.sharding import shard_of
from tailrace_workers.execution import (
    cache_layout,
    cache_size,
    eagle_loading,
    hardware,
    kernel_uses,
)
from tailrace_workers.execution.compile_log import logged_compiles
from tailrace_workers.execution.model_runner import ModelRunner
from tailrace_workers.execution.pool_sizes import PoolSizes, log_capacity
from tailrace_workers.execution.start_record import StartRecord
from tailrace_workers.execution.weight_source import open_weights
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

logger = logging.getLogger(__name__)

_DTYPES_BY_RANGE = (torch.float32, torch.bfloat16, torch.float16)
_WAITING = "waiting for the other ranks"
_MAX_RECORDED_GRAPH_SHARE = 0.15


def start_runner(
    config: EngineConfig, parallel: ParallelState, progress: StartProgress | None = None
) -> ModelRunner:
    """Every rank of a group calls this at once."""
    with final_failures():
        return _start_runner(config, parallel, progress or StartProgress())


@contextlib.contextmanager
def final_failures() -> Iterator[None]:
    """Turns those that another try would meet again into a StartupError with advice."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise StartupError(
            "the GPU ran out of memory; use a smaller model or a 16-bit dtype, stop other programs "
            "on the GPU, or lower gpu_memory_utilization, max_num_seqs or max_num_batched_tokens"
        ) from error
    except UnrecordedOperationError as error:
        raise StartupError(
            f"in the model's forward pass, {error}; use the backend's operations there, or set "
            "enforce_eager (--enforce-eager)"
        ) from error


def load_kernels_ahead(config: EngineConfig, rank: int) -> None:
    """For a later `start_runner` in this process. A GPU's kernels would need memory on it."""
    device = torch.device("cpu" if config.kernel_backend == "cpu" else config.device)
    backend_name = hardware.backend_name(config.kernel_backend, device)
    if backend_name == "triton":
        import_module("tailrace_kernels.gpu.backend")
    elif backend_name == "cpu":
        shard = shard_of(config, rank)
        dtype = open_weights(config, shard, device, on_read=lambda: None).dtype
        if config.dtype != "auto":
            dtype = getattr(torch, config.dtype)
        # The group is serving on these cores.
        backend = hardware.cpu_backend(dtype, threads=1, config=config)
        uses = kernel_uses.with_small_layers(config.shape, shard.layers)
        if config.max_loras:
            uses.lora = LoraShape((LoraLayer(inputs=1, widths=(1,)),), slots=1, max_rank=1)
            uses.gates.append((1, SILU))
        launch_kernels(backend, config, uses, compare=False)


def _start_runner(
    config: EngineConfig, parallel: ParallelState, progress: StartProgress
) -> ModelRunner:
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
        is_checked = bool(record.get("kernels_checked"))
        phase = "loading the kernels" if is_checked else "checking the kernels"
        progress.begin(phase, may_spin=on_gpu)
        for each in all_uses:
            launch_kernels(backend, config, each, compare=not is_checked)
        record.add(kernels_checked=1)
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
            cache_size.profile_gpu,
            make_runner=partial(make_runner, scheduling, config.max_model_len),
            run_step=partial(
                cache_size.run_heaviest_step,
                max_length=config.max_model_len,
                vocab_size=config.shape.vocab_size,
            ),
            free_at_start=free_at_start,
            shares_gpu=config.shares_gpu,
        )
        measure = partial(capture_graphs, warm_up=True, activity="measuring CUDA graphs")
        gpu, has_captured = _profile_gpu(profile, measure, record, parallel)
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
        _record_graph_bytes(gpu, record)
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
        _log_summary(config, backend, dtype)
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
    if config.dtype != "auto":
        named: torch.dtype = getattr(torch, config.dtype)
        return named
    # Each stage has seen only its own shards, and all must send and receive one type.
    own = _DTYPES_BY_RANGE.index(weights.dtype)
    return _DTYPES_BY_RANGE[parallel.min_over_ranks("dtype", own)]


def launch_kernels(backend: Backend, config: EngineConfig, uses: KernelUses, compare: bool) -> None:
    """Every variant, so that none is compiled or loaded while serving."""
    if backend.name == "reference":
        return
    try:
        check_all(Verifier(backend, use_reference=compare), uses)
    except KernelMismatchError as error:
        first = "turn batch_invariant off, and then if need be " if config.batch_invariant else ""
        raise StartupError(
            f"a {backend.name} kernel failed its check against the reference: {error}; to run "
            f"without it, {first}set kernel_backend to reference (--kernel-backend reference)"
        ) from error


def _profile_gpu(
    profile: Callable[..., cache_size.GpuMemory],
    capture_graphs: Callable[[ModelRunner], None],
    record: StartRecord,
    parallel: ParallelState,
) -> tuple[cache_size.GpuMemory, bool]:
    """Also returns whether it had to capture the graphs to learn their memory."""
    # It is put back once the graphs have fitted, so a wrong figure can fail only one start.
    graph_bytes = record.take("graph_bytes")
    # All ranks capture or none does, since graphs hold collectives.
    all_know = parallel.min_over_ranks("graph bytes", int(graph_bytes is not None))
    if graph_bytes is None or not all_know:
        return profile(capture_graphs=capture_graphs), True
    gpu = profile(capture_graphs=lambda _: None)
    return gpu._replace(graphs=graph_bytes, graph_set_up=0), False


def _record_graph_bytes(gpu: cache_size.GpuMemory, record: StartRecord) -> None:
    """An implausible figure means that another program took memory meanwhile."""
    graph_bytes = gpu.graphs + gpu.graph_set_up
    if graph_bytes <= gpu.total * _MAX_RECORDED_GRAPH_SHARE:
        record.add(graph_bytes=graph_bytes)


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


def _log_summary(config: EngineConfig, backend: Backend, dtype: torch.dtype) -> None:
    stored_as = config.shape.quantization
    narrow = [scheme.encoding for scheme in stored_as.schemes] if stored_as else []
    kinds = [config.quantization, *narrow, str(dtype).removeprefix("torch.")]
    logger.info(
        "Loaded %s: %s weights on the %s backend (%s).",
        config.model,
        " and ".join(dict.fromkeys(filter(None, kinds))),
        backend.name,
        backend.device,
    )
    if backend.product_dtype != backend.activation_dtype:
        logger.info("Products are in bfloat16 (%s). See cpu_arithmetic.", backend.arithmetic)
    if config.kv_cache_dtype == "fp8":
        logger.info("The KV cache is in FP8, unscaled: a checkpoint's scales for it are not used.")
    if skipped := config.shape.skipped_inputs:
        logger.info("Only the text model is loaded: %s are refused.", " and ".join(skipped))
    if backend.batch_invariant:
        logger.info("Batch invariance is on: a request gives the same tokens in any batch.")
    elif backend.name == "triton":
        logger.info("Rounding may change with the batch. To prevent that, set batch_invariant.")
    if config.ranks > 1:
        logger.info(
            "%d ranks: tensor parallel size %d, pipeline parallel size %d.",
            config.ranks,
            config.tensor_parallel_size,
            config.pipeline_parallel_size,
        )
