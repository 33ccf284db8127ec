"""`LLM.embed` and `LLM.score`, from a caller's arguments to its outputs."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from tailrace import validation
from tailrace.frontend.core import FrontEnd
from tailrace.frontend.lora_requests import AdapterPins
from tailrace.inputs.pooling import PoolingInput, PoolingSettings
from tailrace.inputs.request import Request
from tailrace.outputs import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from tailrace.params import PoolingParams
from tailrace.streaming.collector import Collector
from tailrace.streaming.pooled import Vector, as_embedding, as_scores, read_vector

_IN_FLIGHT = 1024


class PythonPooling:
    def __init__(
        self, front_end: FrontEnd, adapters: AdapterPins, request_ids: Iterator[str]
    ) -> None:
        self._front_end = front_end
        self._adapters = adapters
        self._request_ids = request_ids

    async def settings(
        self, field: str, params: object, truncate_prompt_tokens: int | None, lora_request: object
    ) -> PoolingSettings:
        if not isinstance(params, PoolingParams | None):
            raise validation.invalid_value("pooling_params", "a PoolingParams", params)
        params = params or PoolingParams()
        cut = truncate_prompt_tokens or params.truncate_prompt_tokens
        params = dataclasses.replace(params, truncate_prompt_tokens=cut)
        return PoolingSettings(params, field, adapter=await self._adapters.resolve(lora_request))

    async def embed(
        self, prompts: object, settings: PoolingSettings, make_bar: Callable[[int], Any]
    ) -> list[EmbeddingRequestOutput]:
        inputs = list(map(_as_input, _listed(prompts)))
        requests = await self._front_end.pooling.embedding_requests("", inputs, settings)
        spec = self._front_end.checkpoint.engine.shape.pooling
        assert spec
        return [
            EmbeddingRequestOutput(
                request.request_id,
                EmbeddingOutput(as_embedding(vector, spec, settings.params).tolist()),
                request.prompt_token_ids,
                cached_tokens,
            )
            for request, vector, cached_tokens in await self._run(requests, make_bar)
        ]

    async def score(
        self,
        first: object,
        second: object,
        settings: PoolingSettings,
        make_bar: Callable[[int], Any],
    ) -> list[ScoringRequestOutput]:
        queries, documents = (
            validation.validate(name, _listed(given), list[str])
            for name, given in (("data_1", first), ("data_2", second))
        )
        requests = await self._front_end.pooling.scoring_requests("", queries, documents, settings)
        spec = self._front_end.checkpoint.engine.shape.pooling
        assert spec
        results = await self._run(requests, make_bar)
        scores = as_scores(
            [vector for _, vector, _ in results], len(queries), spec, settings.params
        )
        return [
            ScoringRequestOutput(it.request_id, ScoringOutput(score), it.prompt_token_ids, cached)
            for score, (it, _, cached) in zip(scores, results[-len(scores) :], strict=True)
        ]

    async def _run(
        self, requests: list[Request], make_bar: Callable[[int], Any]
    ) -> list[tuple[Request, Vector, int]]:
        """Each with its vector and its cached tokens."""
        results: list[tuple[Request, Vector, int]] = []
        running: deque[Collector] = deque()
        try:
            with make_bar(len(requests)) as bar:
                while len(results) < len(requests):
                    for request in requests[
                        len(results) + len(running) : len(results) + _IN_FLIGHT
                    ]:
                        named = dataclasses.replace(request, request_id=next(self._request_ids))
                        running.append(self._front_end.start(named))
                    vector = await read_vector(running[0])
                    collector = running.popleft()
                    results.append((collector.request, vector, collector.cached_tokens))
                    bar.update()
        finally:
            for collector in running:
                self._front_end.abort(collector)
        return results


def _listed(given: object) -> list[Any]:
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        return [given]
    return list(given)


def _as_input(prompt: object) -> PoolingInput:
    if isinstance(prompt, Mapping) and isinstance(ids := prompt.get("prompt_token_ids"), Iterable):
        return list(ids)
    text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
    if not isinstance(text, str):
        kinds = 'text, {"prompt": ...} or {"prompt_token_ids": ...}'
        raise validation.invalid_value("prompts", kinds, prompt)
    return text
