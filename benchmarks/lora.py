"""What eight adapters in one batch cost, beside eight requests to the base model, on a CPU.

PYTHONPATH=tests .venv/bin/python benchmarks/lora.py
"""

import argparse
import random
import tempfile
from functools import partial
from pathlib import Path

from engine_turns import MODEL, start_engine, take_turns, time_requests
from support.checkpoints import load_oracle
from support.peft_adapters import save_adapter
from tailrace import AsyncEngineArgs
from tailrace.config import checkpoint
from tailrace_workers.protocol.adapters.checkpoint import describe_adapter
from tailrace_workers.protocol.messages import Sampling

ADAPTERS, PROMPT_TOKENS, OUTPUT_TOKENS = 8, 64, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    shape, rng = checkpoint.resolve(AsyncEngineArgs(args.model)).engine.shape, random.Random(0)
    requests = [
        (rng.choices(range(shape.vocab_size), k=PROMPT_TOKENS), Sampling(OUTPUT_TOKENS))
        for _ in range(ADAPTERS)
    ]
    plain = start_engine(args.model)
    tuned = start_engine(args.model, enable_lora=True, max_loras=ADAPTERS, max_lora_rank=args.rank)
    with tempfile.TemporaryDirectory() as parent:
        base, adapters = load_oracle(args.model), []
        for seed in range(ADAPTERS):
            folder = Path(parent, str(seed))
            save_adapter(folder, base, seed, strength=0.01, r=args.rank)
            adapters.append(describe_adapter(str(folder), shape, args.rank))
        runs = {
            "LoRA off": partial(time_requests, plain, requests),
            "LoRA on, the base model": partial(time_requests, tuned, requests),
            "One adapter": partial(time_requests, tuned, requests, adapters[:1]),
            "Eight adapters": partial(time_requests, tuned, requests, adapters),
        }
        timings = take_turns(runs, args.turns)
    off = timings["LoRA off"]
    for name, (seconds, rate, _) in timings.items():
        print(
            f"{name}: decodes {rate:.0f} tokens/s ({rate / off.decode_rate - 1:+.0%}), prefills "
            f"{ADAPTERS * PROMPT_TOKENS / seconds:.0f} ({off.prefill_seconds / seconds - 1:+.0%})"
        )


if __name__ == "__main__":
    main()
