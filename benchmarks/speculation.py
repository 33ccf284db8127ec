"""Speculative decoding beside plain decoding, in the engine alone, on a CPU.

It exits with 1 if speculation changes a token.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

from transformers import AutoTokenizer

from engine_turns import MODEL, start_engine, take_turns, time_requests
from tailrace_workers.protocol.messages import Sampling

ROOT = Path(__file__).parents[1]
DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CODE = """def read_scores(path):
    scores = {}
    with open(path) as file:
        for line in file:
            name, value = line.strip().split(",")
            if name in scores:
                scores[name].append(float(value))
            else:
                scores[name] = [float(value)]
    return scores


def print_report(scores):
    for name in sorted(scores):
        mean = sum(scores[name]) / len(scores[name])
        print(f"{name}: {mean:.2f}, at best {max(scores[name]):.2f}")
"""
TOPICS = "the sea", "a city", "winter", "an old clock", "a fox", "bread", "the moon", "a letter"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--cpu-arithmetic", default="auto")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)

    def request(text: str, tokens: int, **settings: object) -> tuple[list[int], Sampling]:
        chat = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        return prompt, Sampling(tokens, stop_token_ids=(tokenizer.eos_token_id,), **settings)

    def story(seed: int, tokens: int) -> tuple[list[int], Sampling]:
        text = f"Write a long story about {TOPICS[seed % len(TOPICS)]}."
        return request(text, tokens, temperature=0.8, seed=seed)

    licence = " ".join((ROOT / "LICENSE").read_text().split())[250:1100]
    workloads = {
        "Editing code": [
            request(f"Rename `path` to `filename` in this code:\n```python\n{CODE}```", 128)
        ],
        "Quoting a document": [request(f"{licence}\n\nRepeat the text above, word for word.", 128)],
        "Free text": [story(0, 128)],
        "Free text, 64 streams": [story(seed, 48) for seed in range(64)],
    }
    start = partial(start_engine, args.model, cpu_arithmetic=args.cpu_arithmetic)
    engines = {
        "plain": start(),
        "ngram": start(speculative_config={"method": "ngram"}),
        "draft model": start(speculative_config={"model": DRAFT_MODEL}),
    }
    for title, requests in workloads.items():
        runs = {name: partial(time_requests, engine, requests) for name, engine in engines.items()}
        timings = take_turns(runs, args.turns)
        plain = timings.pop("plain")
        if any(each.tokens != plain.tokens for each in timings.values()):
            sys.exit(f"{title}: speculation changed a token.")
        gains = (f"{name} {t.decode_rate / plain.decode_rate:.2f}x" for name, t in timings.items())
        print(f"{title}: {plain.decode_rate:.1f} tokens/s; {', '.join(gains)}")


if __name__ == "__main__":
    main()
