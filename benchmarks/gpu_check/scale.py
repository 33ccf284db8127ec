"""The models and workloads, at full size for a GPU and tiny for Triton's interpreter."""

import math
import os
import sys
from typing import NamedTuple

import torch
import triton

from gpu_check.shapes import LLAMA_1B, LLAMA_8B, QWEN3_30B, TINY, TINY_MIXTURE
from tailrace_workers.protocol.model_shape import ModelShape


class Scale(NamedTuple):
    device: torch.device
    dtypes: tuple[torch.dtype, ...]
    """The first is the one for speed."""
    models: dict[str, ModelShape]
    """Of Llama."""
    mixtures: dict[str, ModelShape]
    shrink: int
    """Counts and lengths of workloads are divided by this."""
    bulk_backend: str = "triton"
    """For groups and throughput, which would take Triton's interpreter minutes."""
    families: tuple[str, ...] = ()
    """By `model_type`, if not all."""

    def of(self, full: int, at_least: int = 2) -> int:
        return max(full // self.shrink, at_least)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def memory_bytes(self) -> float:
        if self.device.type != "cuda":
            return math.inf
        return torch.cuda.get_device_properties(self.device).total_memory

    def processes(self) -> int:
        """How many can check kernels at once. Compiling takes a core, and a check some GiB."""
        if self.device.type != "cuda":
            return 1
        return max(min(len(os.sched_getaffinity(0)), int(self.memory_bytes()) // (6 * 2**30)), 1)

    def describe_machine(self) -> str:
        """Exits if the GPU is missing."""
        device = "Interpreted on a CPU: no figure here says anything of a GPU"
        if self.device.type == "cuda":
            if not torch.cuda.is_available():
                sys.exit("torch finds no CUDA GPU. To try this on a CPU, pass --small.")
            device = torch.cuda.get_device_name()
        return f"{device} (torch {torch.__version__}, Triton {triton.__version__})"


FULL = Scale(
    torch.device("cuda"),
    (torch.bfloat16, torch.float16, torch.float32),
    {"1B": LLAMA_1B, "8B": LLAMA_8B},
    {"30B-A3B": QWEN3_30B},
    shrink=1,
)
SMALL = Scale(
    torch.device("cpu"),
    (torch.float16,),
    {"tiny": TINY},
    {"mixture": TINY_MIXTURE},
    shrink=128,
    bulk_backend="reference",
    families=("qwen3_5_moe_text",),
)
