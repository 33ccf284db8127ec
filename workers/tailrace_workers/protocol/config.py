"""What an engine is built from. The front end has already checked and resolved all of it."""

from dataclasses import dataclass

from tailrace_workers.protocol.model_shape import ModelShape

DEFAULT_MAX_NUM_SEQS = 256
"""On all but large GPUs."""


class StartupError(RuntimeError):
    """The engine cannot start. The message is one line that names the cause."""


class TransientStartupError(StartupError):
    """The cause may pass by itself, as an outage of the Hub does."""


class InterruptedStartupError(StartupError):
    """A rank died, stalled or lost another. New ranks may do better, or fail in the same way."""


@dataclass(frozen=True)
class EagleHead:
    model: str
    revision: str | None
    shape: ModelShape
    """Of one layer. Its vocabulary is the part of the target's that it can draft."""
    target_layers: tuple[int, ...]
    """Those whose inputs it reads."""
    norms_inputs: bool = False
    norms_residual: bool = False
    norms_output: bool = False


@dataclass(frozen=True)
class Speculation:
    """Drafts come from a model, or a head, or else from earlier tokens."""

    max_drafts: int
    ngram_sizes: tuple[int, ...] = ()
    """The longest first."""
    draft_model: "EngineConfig | None" = None
    eagle: EagleHead | None = None


@dataclass(frozen=True)
class EngineConfig:
    """Fields are named as the engine arguments are. None picks a default for the device."""

    shape: ModelShape
    model: str
    revision: str | None
    device: str
    dtype: str
    kernel_backend: str
    load_format: str
    max_model_len: int
    max_num_seqs: int | None
    max_num_batched_tokens: int | None
    block_size: int
    gpu_memory_utilization: float
    kv_cache_memory_bytes: int | None
    num_gpu_blocks_override: int | None
    enable_prefix_caching: bool
    enforce_eager: bool
    batch_invariant: bool = False
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    prefault_kv_cache: bool = False
    """Page a CPU's KV cache in ahead of its use, as a server should."""
    eos_token_ids: tuple[int, ...] = ()
    """The tokens that end an output, the tokenizer's included."""
    quantization: str | None = None
    """fp8, int8 or int4 narrows 16-bit weights as they load. `shape` says how they are stored."""
    kv_cache_dtype: str = "auto"
    cpu_arithmetic: str = "auto"
    max_loras: int = 0
    """The adapters that one step can use. 0 turns LoRA off."""
    max_lora_rank: int = 16
    speculation: Speculation | None = None
    tokenizer_source: tuple[str, str | None] = ("", None)
    """A folder or repository, and its commit."""
    download_dir: str | None = None
    shares_gpu: bool = False
    """Other models may take memory on its GPU at any time."""

    @property
    def ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def leader_rank(self) -> int:
        """The rank that schedules and samples: the first of the last stage."""
        return self.ranks - self.tensor_parallel_size
