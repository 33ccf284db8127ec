"""Speculation changes no bit under `batch_invariant`, and what verifying drafts costs."""

import random
import statistics
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from unittest import mock

from gpu_check.correctness import Rows, engine_shape
from gpu_check.driving import Request, add_requests, make_config, make_engine, random_prompt, run
from gpu_check.scale import Scale
from tailrace_workers.engine import core
from tailrace_workers.protocol.config import EagleHead, Speculation
from tailrace_workers.protocol.messages import Sampling
from tailrace_workers.scheduling.sequence import Sequence
from tailrace_workers.speculation.drafter import Drafter
from tailrace_workers.speculation.policy import DraftPolicy

_DRAFTS = 4


def speculation(scale: Scale) -> Rows:
    shape = engine_shape(scale)
    sizes = {"num_gpu_blocks_override": 300, "max_num_seqs": 8, "max_num_batched_tokens": 64}
    make = partial(make_engine, scale, shape, scale.dtypes[0], batch_invariant=True, **sizes)
    layer = replace(shape, decoder_layers=shape.decoder_layers[:1])
    methods = {"ngram": Speculation(_DRAFTS, ngram_sizes=(2, 1))}
    if scale.device.type == "cuda":
        draft = make_config(scale, shape, scale.dtypes[0], **sizes)
        methods["draft_model"] = Speculation(_DRAFTS, draft_model=draft)
        methods["eagle3"] = Speculation(_DRAFTS, eagle=EagleHead("random", None, layer, (0, 1)))
    rng, few_tokens = random.Random(0), ((5, 50.0), (6, 50.0))
    settings = {"logit_bias": few_tokens, "temperature": 1.0}, {"frequency_penalty": 0.5}
    requests = [
        (
            [*random_prompt(rng, shape, scale.of(90)), 5, 6, 5],
            Sampling(scale.of(60, 5), logprobs=1, **each),
        )
        for each in settings[: 2 if scale.device.type == "cuda" else 1]
    ]

    def compare(method: Speculation) -> str:
        with mock.patch.object(DraftPolicy, "count", lambda *_: _DRAFTS):
            outcomes = run(make(speculation=method), requests)
        assert _flattened(outcomes) == _flattened(run(make(), requests)), "bits differ"
        drafts = sum(output.num_drafts for outputs in outcomes for output in outputs)
        assert drafts, "nothing was drafted"
        return f"{drafts} drafts"

    for name, method in methods.items():
        yield f"Speculation by {name}: the same bits", partial(compare, method)


def verifying(scale: Scale, name: str) -> Rows:
    yield f"{name}: a step that verifies {_DRAFTS} drafts", partial(_time_steps, scale, name)


def _flattened(outcomes: list[list]) -> list[list]:
    return [
        [pair for one in outputs for pair in zip(one.token_ids, one.logprobs, strict=True)]
        for outputs in outcomes
    ]


class _FixedDrafter(Drafter):
    def __init__(self) -> None:
        self.drafts: list[int] = []

    def propose(self, counts: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        return dict.fromkeys(counts, self.drafts)


def _time_steps(scale: Scale, name: str) -> str:
    """At batch 1. Plain steps overlap with the host's work, and those with drafts cannot."""
    shape, drafter = scale.models[name], _FixedDrafter()
    request: Request = (
        random_prompt(random.Random(0), shape, scale.of(128)),
        Sampling(scale.of(64, 12)),
    )
    with mock.patch.object(core, "make_drafter", lambda *_: drafter):
        changes = {"kernel_backend": scale.bulk_backend, "speculation": Speculation(_DRAFTS)}
        engine = make_engine(scale, shape, scale.dtypes[0], max_num_seqs=8, **changes)
    medians = []
    for drafter.drafts in ([], [3] * _DRAFTS):
        add_requests(engine, [request])
        seconds = []
        with mock.patch.object(DraftPolicy, "count", lambda *_: _DRAFTS):
            while engine.has_work:
                began = time.perf_counter()
                engine.step()
                seconds.append(time.perf_counter() - began)
        medians.append(1e3 * statistics.median(seconds))
    return f"{medians[1]:.2f} ms, beside {medians[0]:.2f} ms for a plain one"
