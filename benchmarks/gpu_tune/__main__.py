"""The command: lists the cases, sweeps them, and writes the table."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tailrace_workers.protocol.model_shape import ModelShape

_KERNELS = (
    "matmul",
    "quantized_matmul",
    "experts",
    "attention_decode",
    "attention_prefill",
    "sample",
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("gpu_tune")
    add = parser.add_argument
    add("models", nargs="*", help="A config.json, or a shape's name. By default: 1B 8B 30B-A3B.")
    add("--kernels", nargs="+", choices=_KERNELS, default=_KERNELS)
    add("--formats", nargs="+", default=[], help="Also each model in these, such as fp8 or int4.")
    add("--dtype", choices=("bfloat16", "float16", "float32"), help="By default, bfloat16.")
    add("--tensor-parallel-size", type=int, default=1, help="Tune one rank's part of each model.")
    add("--output", type=Path, help="By default, the table that the backend reads on this GPU.")
    add("--small", action="store_true", help="Tiny sizes, interpreted on the CPU.")
    return parser


def _read_shape(name: str) -> "ModelShape":
    from gpu_check.shapes import NAMES, named_shape, read_shape
    from tailrace_workers.protocol.config import StartupError

    if name in NAMES:
        return named_shape(name)
    try:
        config = dict(json.loads(Path(name).read_text()))
    except (OSError, ValueError, TypeError) as error:
        sys.exit(f"{name} is neither a config.json nor one of {', '.join(NAMES)}: {error!r}")
    try:
        return read_shape(name, config)
    except StartupError as error:
        sys.exit(str(error))


def _why_unwritable(path: Path) -> str | None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        return error.strerror
    return "it is a folder" if path.is_dir() else None


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    if options.small and not options.output:
        parser.error("--small needs --output, since its table is for no GPU")
    os.environ["TRITON_INTERPRET"] = str(int(options.small))
    import torch  # Triton must see the environment first.

    from gpu_check.scale import FULL, SMALL
    from gpu_check.shapes import FORMATS, in_format
    from gpu_tune.cases import cases_of
    from gpu_tune.sweep import sweep
    from tailrace_kernels.gpu.card import Card
    from tailrace_kernels.gpu.tilings import Tilings, table_path

    scale, ranks = SMALL if options.small else FULL, options.tensor_parallel_size
    models = [*map(_read_shape, options.models)] or (scale.models | scale.mixtures).values()
    if not all(1 <= ranks <= model.fewest_heads for model in models):
        parser.error("--tensor-parallel-size must be from 1 to the number of query heads")
    if unknown := set(options.formats) - set(FORMATS):
        parser.error(f"unknown formats {sorted(unknown)}; there are {list(FORMATS)}")
    models = [*models, *(in_format(model, each) for model in models for each in options.formats)]
    machine, card = scale.describe_machine(), Card.of(scale.device)
    path = options.output or table_path(scale.device)
    if cause := _why_unwritable(path):  # Before the sweep, which takes minutes.
        parser.error(f"{path} cannot be written: {cause}. Choose another with --output")
    dtype = getattr(torch, options.dtype) if options.dtype else scale.dtypes[0]
    cases = {case.entry: case for model in models for case in cases_of(scale, dtype, model, ranks)}
    candidates = {
        case: case.candidates(card)[: 2 if options.small else None]
        for (kernel_name, _), case in cases.items()
        if kernel_name in options.kernels
    }
    verdicts = sweep(scale, candidates, scale.processes())

    table = Tilings.read(path) if path.exists() else Tilings()
    print(f"{machine}\n")
    for case, (best, share, rejected) in verdicts.items():
        kernel_name, key = case.entry
        result = f"{tuple(best)}, {share:.0%} of the default's time" if best else "FAILED"
        print(f"{kernel_name} {key}: {result}")
        for tiling, cause in rejected.items():
            print(f"  rejected {tuple(tiling)}: {cause}")
        if best:
            table.entries[case.entry] = best._asdict()
    table.write(path, measured_on=machine)
    print(f"\nWrote {path}")
    sys.exit(not all(verdict.best for verdict in verdicts.values()))


if __name__ == "__main__":
    main()
