"""Under `batch_invariant`, tokens and logprobs are bit-identical however a request is run."""

import dataclasses
import math
import random
from collections.abc import Sequence
from functools import cached_property
from itertools import cycle

import torch

from gpu_check.correctness import Rows
from gpu_check.driving import Request, make_engine, random_prompt
from gpu_check.scale import Scale
from gpu_check.shapes import LLAMA_8B, TINY
from tailrace_workers.engine.core import Engine
from tailrace_workers.protocol.messages import (
    AddChoices,
    Choice,
    EngineCommands,
    Sampling,
    TokenLogprobs,
)
from tailrace_workers.protocol.model_shape import ModelShape

_SETTINGS = (
    {},
    {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "prompt_logprobs": 1},
    {"temperature": 1.2, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"temperature": 1.0, "min_p": 0.01, "logprobs": 20},
    {"logit_bias": ((17, 1.0),), "logprobs": None},
)


def invariance(scale: Scale) -> Rows:
    """On a GPU, two layers of the 8B shape: tilings depend on a layer's sizes, not on the depth."""
    shape = TINY
    if scale.device.type == "cuda":
        shape = dataclasses.replace(LLAMA_8B, decoder_layers=LLAMA_8B.decoder_layers[:2])
    runs = InvarianceCheck(scale, shape, scale.dtypes[0])
    yield "Same bits in any batch", runs.batched
    yield "Same bits from the prefix cache", runs.cached
    yield "Same bits when resumed", runs.resumed
    yield "Same bits when chunked and preempted, without graphs", runs.chunked_and_preempted


@dataclasses.dataclass
class Result:
    token_ids: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[TokenLogprobs] = dataclasses.field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs] = dataclasses.field(default_factory=list)
    cached_tokens: int = dataclasses.field(default=0, compare=False)


class InvarianceCheck:
    """Each check compares with every request run alone, and returns a remark or raises."""

    def __init__(self, scale: Scale, shape: ModelShape, dtype: torch.dtype) -> None:
        self._scale, self._shape, self._dtype = scale, shape, dtype
        self._is_full = scale.device.type == "cuda"
        rng = random.Random(0)
        # The first is the longest. Some outputs cross a multiple of 512, where attention restarts.
        lengths = [4090, 509, 1, 1020, *rng.choices(range(1, 700), k=20)]
        if not self._is_full:
            lengths = [11, 7, 1]
        self._outputs = 16 if self._is_full else 3
        self._block_size = 16 if self._is_full else 4
        self._requests: list[Request] = [
            (
                random_prompt(rng, shape, length),
                Sampling(self._outputs, seed=length, **{"logprobs": 2} | settings),
            )
            for length, settings in zip(lengths, cycle(_SETTINGS))
        ]
        self._runs = 0
        self._preemptions = 0
        self.settings = {
            "batch_invariant": True,
            "block_size": self._block_size,
            "max_model_len": lengths[0] + self._outputs,
            "num_gpu_blocks_override": 16_000 if self._is_full else 30,
        }
        """For `make_config`."""

    def batched(self, engine: Engine | None = None) -> str:
        """On a GPU, copies and subsets take the decodes through every size of tile."""
        count = len(self._requests)
        sizes = [3, count, 2 * count, 4 * count, 10 * count] if self._is_full else [count]
        for size in sizes:
            order = [index % count for index in reversed(range(size))]
            results = self._run(engine or self.engine, [self._requests[index] for index in order])
            _compare(results, [self._alone[index] for index in order])
        return f"batches of up to {sizes[-1]}"

    def cached(self) -> str:
        expected = self._alone
        results = self._run(self.engine, self._requests, cache_salt="alone")
        _compare(results, expected)
        cached_tokens = sum(result.cached_tokens for result in results)
        assert cached_tokens, "nothing came from the cache"
        return f"{cached_tokens} cached tokens"

    def resumed(self) -> str:
        """Tokens that were decoded one by one are now part of a prefill."""
        done = (self._outputs + 1) // 2
        earlier = [result.token_ids[:done] for result in self._alone]
        requests = [(prompt, how._replace(prompt_logprobs=None)) for prompt, how in self._requests]
        expected = [Result(whole.token_ids[done:], whole.logprobs[done:]) for whole in self._alone]
        _compare(self._run(self.engine, requests, earlier), expected)
        return f"after {done} tokens"

    def chunked_and_preempted(self) -> str:
        """The first two prompts fill the cache, so there is no room for both their outputs."""
        budget = 333 if self._is_full else 6
        blocks = sum(math.ceil(len(prompt) / self._block_size) for prompt, _ in self._requests[:2])
        tight = self._make_engine(
            max_num_batched_tokens=budget, num_gpu_blocks_override=blocks, enforce_eager=True
        )
        _compare(self._run(tight, self._requests), self._alone)
        assert self._preemptions, "nothing was preempted"
        return f"steps of {budget} tokens"

    @cached_property
    def engine(self) -> Engine:
        """The one that runs each request alone. Another may be set before the first check."""
        return self._make_engine()

    @cached_property
    def _alone(self) -> list[Result]:
        return [self._run(self.engine, [each], cache_salt="alone")[0] for each in self._requests]

    def _make_engine(self, **changes: object) -> Engine:
        return make_engine(self._scale, self._shape, self._dtype, **self.settings | changes)

    def _run(
        self,
        engine: Engine,
        requests: Sequence[Request],
        earlier: Sequence[list[int]] = (),
        cache_salt: str | None = None,
    ) -> list[Result]:
        """Without a salt, each request gets its own, so that nothing comes from the cache."""
        self._runs += 1
        added = [
            AddChoices(
                {index: Choice(0, earlier[index] if earlier else [])},
                prompt,
                sampling,
                cache_salt=cache_salt or f"{self._runs} {index}",
            )
            for index, (prompt, sampling) in enumerate(requests)
        ]
        engine.accept(EngineCommands(added, aborts=[]))
        results = [Result() for _ in requests]
        self._preemptions = 0
        while engine.has_work:
            step = engine.step()
            self._preemptions += step.preemptions
            for output in step.outputs:
                assert output.failure is None, output.failure
                result = results[output.sequence_id]
                result.token_ids += output.token_ids
                result.logprobs += output.logprobs
                result.prompt_logprobs += output.prompt_logprobs
                result.cached_tokens = max(result.cached_tokens, output.cached_tokens)
        return results


def _compare(results: Sequence[Result], expected: Sequence[Result]) -> None:
    assert all(result.token_ids for result in expected), "a request gave no tokens"
    pairs = list(zip(results, expected, strict=True))
    differing = sum(ours != theirs for ours, theirs in pairs)
    in_tokens = sum(ours.token_ids != theirs.token_ids for ours, theirs in pairs)
    assert not differing, f"{differing} of {len(pairs)} requests differ, {in_tokens} in tokens"
