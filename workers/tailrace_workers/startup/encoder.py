"""Starts an encoder, which has one rank and no KV cache."""

from tailrace_kernels.backend import Recorder
from tailrace_kernels.verification.model import KernelUses
from tailrace_workers.distributed.parallel_state import ParallelState
from tailrace_workers.execution.encoder_runner import EncoderRunner
from tailrace_workers.models.encoder import Encoder
from tailrace_workers.models.pooling_head import PoolingHead
from tailrace_workers.protocol.config import EngineConfig
from tailrace_workers.protocol.start_progress import StartProgress
from tailrace_workers.startup import hardware
from tailrace_workers.startup.compile_log import logged_compiles
from tailrace_workers.startup.failures import final_failures
from tailrace_workers.startup.kernels import prepare_kernels
from tailrace_workers.startup.start_record import StartRecord
from tailrace_workers.startup.summary import log_summary
from tailrace_workers.startup.weight_source import model_dtype, open_weights


@final_failures()
def start_encoder(
    config: EngineConfig, parallel: ParallelState, progress: StartProgress
) -> EncoderRunner:
    shape, device = config.shape, parallel.device
    progress.begin("opening the weights")
    weights = open_weights(config, parallel.shard, device, on_read=progress.advance)
    dtype = model_dtype(config, weights)
    name = hardware.backend_name(config.kernel_backend, device)
    uses = KernelUses(
        shape.hidden_size, shape.vocab_size, scales=False, soft_caps=False, samples=False
    )
    progress.begin("loading the weights", may_spin=device.type == "cuda")
    with logged_compiles(name, progress.advance, False):
        backend = hardware.make_backend(name, device, dtype, parallel.local_ranks, config)
        model = Encoder(shape, backend, weights, uses)
        head = PoolingHead(config, backend, weights, uses)
        prepare_kernels(backend, config, [uses], StartRecord(backend, config, dtype), progress)
    runner = EncoderRunner(shape, model, head, backend)
    if isinstance(backend, Recorder) and not config.enforce_eager:
        tokens = max(hardware.largest_token_budget(config, device), config.max_model_len)
        runner.record_forward(backend, tokens, config.max_model_len)
    hardware.return_freed_memory()
    log_summary(config, backend, dtype)
    return runner
