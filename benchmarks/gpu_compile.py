"""Compiles every kernel that a start would, for several architectures and with no GPU.

The start-up check runs on real shapes, through Triton's own choice of variants, with launches and
comparisons left out. A model with narrow weights also has an FP8 cache and LoRA. A line is printed
for each variant. The exit status is 1 if one needs more shared memory than its architecture has,
spills registers on sm_90, or misses the tensor cores.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import product
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

# Triton reads these when it is imported. Line numbers only take time.
os.environ.update(TRITON_INTERPRET="0", TRITON_DISABLE_LINE_INFO="1")

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from gpu_check.kernel_uses import kernel_uses
from gpu_check.shapes import FORMATS, NAMES, named_shape
from tailrace_kernels.gpu.backend import TritonBackend
from tailrace_kernels.gpu.card import Card
from tailrace_kernels.verification.encoder import EncoderUse
from tailrace_kernels.verification.model import KernelUses, check_all
from tailrace_kernels.verification.verifier import Verifier

SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227}
DTYPES = ("bfloat16", "float16", "float32")
_H100_SMS = 132
_ENCODER = "bert-large"


class Start(NamedTuple):
    model: str
    dtype: str
    batch_invariant: bool


class Launch(NamedTuple):
    start: Start
    function: triton.JITFunction
    arguments: dict[str, Any]


def launches(start: Start, capability: int) -> list[Launch]:
    found = []

    def note(function: triton.JITFunction, *, grid: object, warmup: bool, **arguments: Any) -> None:
        found.append(Launch(start, function, arguments))

    dtype, is_narrow = getattr(torch, start.dtype), ":" in start.model
    if start.model == _ENCODER:
        uses = KernelUses(1024, 1, samples=False, encoder=EncoderUse(16, 64, 4096))
    else:
        uses = kernel_uses(named_shape(start.model), with_lora=is_narrow)
    card = Card(_H100_SMS, capability, SHARED_KIB[capability] * 1024)  # Default tilings follow it.
    with mock.patch.object(Card, "of", lambda _: card):
        ours = TritonBackend(torch.device("cpu"), dtype, start.batch_invariant, is_narrow)
    with (
        mock.patch.object(triton.JITFunction, "run", note),
        mock.patch.object(torch, "_scaled_mm", _unfilled_product),
    ):
        check_all(Verifier(ours, use_reference=False), uses)
    return found


def _unfilled_product(left: Tensor, right: Tensor, out_dtype: torch.dtype, **_: Tensor) -> Tensor:
    return torch.empty(len(left), right.shape[1], dtype=out_dtype)


def compiled(launch: Launch, capability: int) -> CompiledKernel:
    # Triton keeps a target for each device, so each capability poses as one.
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    return launch.function.run(grid=None, warmup=True, **launch.arguments)


def registers_and_spills(kernel: CompiledKernel) -> tuple[int, int]:
    """For one thread. Spills are in bytes."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return int(usage["REG"]), int(usage["STACK"]) + int(usage["LOCAL"])


def faults(launch: Launch, kernel: CompiledKernel, capability: int, spills: int) -> Iterator[str]:
    if kernel.metadata.shared > SHARED_KIB[capability] * 1024:
        yield "too much shared memory"
    if spills and capability == 90:
        yield "spills"
    has_dots = "tt.dot" in kernel.asm["ttir"] and launch.start.dtype != "float32"
    if has_dots and not re.search(r"mma[._]", kernel.asm["ptx"]):
        yield "no tensor cores"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--capabilities", nargs="+", type=int, choices=SHARED_KIB, default=list(SHARED_KIB))
    narrow = [f"{model}:{each}" for model in ("8B", "30B-A3B") for each in FORMATS]
    models = [*NAMES, *narrow, _ENCODER]
    add("--models", nargs="+", choices=models, default=models)
    add("--kernels", nargs="+", help="Only these, as the lines name them.")
    add("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    add("--brief", action="store_true", help="Except for sm_90, one variant of each kernel.")
    options = parser.parse_args()

    torch.set_num_threads(1)

    seen, named, has_failed = set(), set(), False
    for start in map(Start._make, product(options.models, options.dtypes, (False, True))):
        targets = [(each, sm) for sm in options.capabilities for each in launches(start, sm)]
        for launch, capability in targets:
            name = launch.function.__name__
            if options.kernels and name not in options.kernels:
                continue
            if options.brief and capability != 90 and (name, capability) in named:
                continue
            named.add((name, capability))
            kernel = compiled(launch, capability)
            if kernel.hash in seen:
                continue
            seen.add(kernel.hash)
            registers, spills = registers_and_spills(kernel)
            found = ", ".join(faults(launch, kernel, capability, spills))
            has_failed |= bool(found)
            mode = "invariant" if start.batch_invariant else "default"
            print(
                f"sm_{capability:<3} {name:<25} {start.model:<17} {start.dtype:<8} {mode:<9} "
                f"{kernel.metadata.num_warps:>2} warps, {registers:>3} registers, "
                f"{spills:>3} bytes spilled, {kernel.metadata.shared / 1024:>3.0f} KiB shared",
                f"FAILED: {found}" if found else "ok",
                flush=True,
            )
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
