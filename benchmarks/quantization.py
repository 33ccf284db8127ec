"""Each weight format's speed, memory and perplexity beside 16 bits, on a CPU.

Names in capitals are checkpoints that the compressed-tensors library writes, by rounding to the
nearest. The others are values of `quantization`. The text is Python's own language reference.
"""

import argparse
import gc
import math
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import psutil
from transformers import AutoModelForCausalLM, AutoTokenizer

from compressed_checkpoints import save_compressed, scheme
from engine_turns import MODEL, start_engine, take_turns, time_requests
from gpu_check.driving import run
from tailrace_workers.engine.core import Engine
from tailrace_workers.protocol.checkpoint_files import fetch
from tailrace_workers.protocol.messages import Sampling
from tailrace_workers.startup.hardware import return_freed_memory

NARROWINGS = ("int8", "fp8", "int4")
CHECKPOINTS = {
    "W8A16": {"strategy": "channel", "group_size": None},
    "W4A16": {"group_size": 64},
    "NVFP4A16": {},
    "MXFP4A16": {},
}
WINDOW, WINDOWS = 512, 8


def resident_bytes() -> int:
    gc.collect()
    return_freed_memory()
    return psutil.Process().memory_info().rss


def load(model: str, name: str, parent: Path, arithmetic: str) -> tuple[Engine, int, int | None]:
    """The engine, what a second one adds to this process's memory, and its files' size."""
    folder = fetch(model, None, "model.safetensors").parent
    if name in CHECKPOINTS:
        folder = parent / name
        chosen = scheme(name, **CHECKPOINTS[name])
        save_compressed(AutoModelForCausalLM.from_pretrained(model), folder, chosen)
    quantization = name if name in NARROWINGS else None
    start = partial(start_engine, folder, quantization=quantization, cpu_arithmetic=arithmetic)
    engine = start(max_model_len=1024, num_gpu_blocks_override=64)
    before = resident_bytes()
    second = start(max_model_len=16, num_gpu_blocks_override=1, max_num_batched_tokens=16)
    added = resident_bytes() - before
    del second
    stored = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    return engine, added, None if name in NARROWINGS else stored


def perplexity(engine: Engine, windows: list[list[int]]) -> float:
    outcomes = run(engine, [(window, Sampling(0, prompt_logprobs=0)) for window in windows])
    scores = [e.logprob for outputs in outcomes for one in outputs for e in one.prompt_logprobs]
    return math.exp(-sum(scores) / len(scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=[*NARROWINGS, *CHECKPOINTS])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--cpu-arithmetic", default="auto")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    texts = sorted(set(topics.values()), key=len)[-WINDOWS:]
    windows = [tokenizer.encode(text[: 8 * WINDOW])[:WINDOW] for text in texts]
    with tempfile.TemporaryDirectory() as folder:
        loaded = {
            name: load(args.model, name, Path(folder), args.cpu_arithmetic)
            for name in ["16 bits", *args.formats]
        }

    def measure(prompt: list[int], outputs: int) -> dict:
        requests = [(prompt, Sampling(outputs))]
        runs = {name: partial(time_requests, each[0], requests) for name, each in loaded.items()}
        return take_turns(runs, args.turns)

    decodes, prefills = measure(windows[0][:32], 64), measure(windows[0], 1)
    print(
        "| Format | One stream, tokens/s | Prefill, tokens/s | Resident, MB | File | Perplexity |"
    )
    for name, (engine, resident, stored) in loaded.items():
        rate, prefill = decodes[name].decode_rate, prefills[name].prefill_seconds
        print(
            f"| {name} | {rate:.1f} ({rate / decodes['16 bits'].decode_rate:.2f}x) "
            f"| {WINDOW / prefill:.0f} ({prefills['16 bits'].prefill_seconds / prefill:.2f}x) "
            f"| {resident / 1e6:.0f} | {f'{stored / 1e6:.0f}' if stored else ''} "
            f"| {perplexity(engine, windows):.2f} |"
        )


if __name__ == "__main__":
    main()
