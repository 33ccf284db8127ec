"""Embeddings and scores beside sentence-transformers: the largest difference, and the speed.

The texts are the sentences and paragraphs of the licence. Both sides take turns, and the median
counts. The peer gets the best of three batch sizes.
"""

import argparse
import re
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

from tailrace import LLM

EMBEDDERS = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2")
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "May I sell a changed copy of the work?"


def workloads():
    text = (Path(__file__).parents[1] / "LICENSE").read_text()
    paragraphs = [" ".join(each.split()) for each in text.split("\n\n") if len(each) > 200]
    clauses = [each for each in re.split(r"[.,;] ", " ".join(text.split())) if len(each) > 15]
    return {"one query": [QUERY], "short texts": clauses, "paragraphs": paragraphs * 2}


def seconds(call, repeats):
    time.sleep(0.3)  # The other side's threads spin for a while.
    call() if repeats > 1 else None
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def sides(model, llm):
    settings = {"use_tqdm": False, "truncate_prompt_tokens": -1}
    if model == RERANKER:
        scorer = CrossEncoder(model, device="cpu")
        return (
            lambda texts: [each.outputs.score for each in llm.score(QUERY, texts, **settings)],
            lambda texts, size: scorer.predict([(QUERY, text) for text in texts], batch_size=size),
        )
    embedder = SentenceTransformer(model, device="cpu")
    return (
        lambda texts: [each.outputs.embedding for each in llm.embed(texts, **settings)],
        lambda texts, size: embedder.encode(texts, batch_size=size),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--models", nargs="+", default=[*EMBEDDERS, RERANKER])
    options = parser.parse_args()
    for model in options.models:
        with LLM(model, device="cpu") as llm:
            ours, theirs = sides(model, llm)
            for name, texts in workloads().items():
                difference = np.abs(np.array(ours(texts)) - theirs(texts, 32)).max()
                sizes, repeats = ((4, 8, 32), 1) if texts[1:] else ((1,), 20)
                calls = [partial(ours, texts), *(partial(theirs, texts, size) for size in sizes)]
                turns = [[seconds(call, repeats) for call in calls] for _ in range(options.turns)]
                own, *peer = map(statistics.median, zip(*turns, strict=True))
                print(
                    f"{model}, {name}: {len(texts) / own:.0f} texts/s beside "
                    f"{len(texts) / min(peer):.0f} ({min(peer) / own:.2f}x), "
                    f"differing by {difference:.1e}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
