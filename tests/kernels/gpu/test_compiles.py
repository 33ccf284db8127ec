"""Every kernel becomes a real cubin. `benchmarks/gpu_compile.py` alone does the whole matrix."""

import ast
import subprocess
import sys
from itertools import product

from support.checkpoints import ROOT


def kernel_names():
    return {
        node.name
        for path in (ROOT / "kernels/tailrace_kernels/gpu").rglob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef)
        and any(ast.unparse(each).startswith("kernel(") for each in node.decorator_list)
    }


def test_every_kernel_compiles_and_fits_and_none_spills_on_sm_90():
    options = [
        "--brief",
        "--models",
        "8B",
        "qwen3.5-moe",
        "30B-A3B:int4",
        "8B:fp8",
        "bert-large",
        "--dtypes",
        "bfloat16",
    ]
    command = [sys.executable, ROOT / "benchmarks/gpu_compile.py", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    compiled = {tuple(line.split()[:2]) for line in done.stdout.splitlines()}
    expected = set(product(["sm_80", "sm_89", "sm_90", "sm_100"], kernel_names()))
    assert compiled == expected - {("sm_80", "_quantize_rows")}  # It has no FP8 arithmetic.
