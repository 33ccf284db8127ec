"""Launches a model's kernels before it serves."""

from collections.abc import Sequence
from importlib import import_module

import torch

from tailrace_kernels.backend import Backend
from tailrace_kernels.linear import SILU
from tailrace_kernels.lora import LoraLayer, LoraShape
from tailrace_kernels.verification.model import KernelMismatchError, KernelUses, check_all
from tailrace_kernels.verification.verifier import Verifier
from tailrace_workers.distributed.sharding import shard_of
from tailrace_workers.protocol.config import EngineConfig, StartupError
from tailrace_workers.protocol.start_progress import StartProgress
from tailrace_workers.startup import hardware, kernel_uses
from tailrace_workers.startup.start_record import StartRecord
from tailrace_workers.startup.weight_source import model_dtype, open_weights


def prepare_kernels(
    backend: Backend,
    config: EngineConfig,
    all_uses: Sequence[KernelUses],
    record: StartRecord,
    progress: StartProgress,
) -> None:
    """They are compared with the reference, unless an identical start has done so."""
    is_checked = bool(record.get("kernels_checked"))
    phase = "loading the kernels" if is_checked else "checking the kernels"
    progress.begin(phase, may_spin=backend.device.type == "cuda")
    for uses in all_uses:
        _launch(backend, config, uses, compare=not is_checked)
    record.add(kernels_checked=1)


def _launch(backend: Backend, config: EngineConfig, uses: KernelUses, compare: bool) -> None:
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


def load_kernels_ahead(config: EngineConfig, rank: int) -> None:
    """For a later `start_runner` in this process. A GPU's kernels would need memory on it."""
    device = torch.device("cpu" if config.kernel_backend == "cpu" else config.device)
    backend_name = hardware.backend_name(config.kernel_backend, device)
    if backend_name == "triton":
        import_module("tailrace_kernels.gpu.backend")
    elif backend_name == "cpu":
        shard = shard_of(config, rank)
        dtype = model_dtype(config, open_weights(config, shard, device, on_read=lambda: None))
        # The group is serving on these cores.
        backend = hardware.cpu_backend(dtype, threads=1, config=config)
        uses = kernel_uses.with_small_layers(config.shape, shard.layers)
        if config.max_loras:
            uses.lora = LoraShape((LoraLayer(inputs=1, widths=(1,)),), slots=1, max_rank=1)
            uses.gates.append((1, SILU))
        _launch(backend, config, uses, compare=False)
