"""`/v1/embeddings`, `/v1/score` and `/v1/rerank`"""

import base64
import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from tailrace import validation
from tailrace.api.generation import Generation, Json, RequestBuilder, WholeReply
from tailrace.api.openai.schemas import validate_body
from tailrace.api.pacing import Pacer
from tailrace.api.pooling import schemas
from tailrace.api.pooling.schemas import EmbeddingsBody, RerankBody, ScoreBody
from tailrace.inputs.pooling import PoolingSettings
from tailrace.streaming.collector import Collector
from tailrace.streaming.pooled import Vector, as_embedding, as_scores, read_vector


async def embeddings(builder: RequestBuilder, fields: object, request_id: str) -> Generation:
    body = validate_body(EmbeddingsBody.with_own_names(fields), EmbeddingsBody)
    model, reply_id = builder.models.find(body.model), f"embd-{request_id}"
    settings = body.settings("input", model.adapter, body.dimensions)
    settings = settings._replace(add_special_tokens=body.add_special_tokens)
    requests = await builder.pooling.embedding_requests(reply_id, _inputs(body), settings)
    spec = builder.checkpoint.engine.shape.pooling
    assert spec

    async def render(vectors: list[Vector]) -> Json:
        data, pacer = [], Pacer()
        for index, vector in enumerate(vectors):
            embedding = as_embedding(vector, spec, settings.params)
            written = _written(embedding, body.encoding_format)
            data.append({"index": index, "object": "embedding", "embedding": written})
            await pacer.pause_if_due()
        return {"object": "list", "created": int(time.time()), "data": data}

    return Generation(requests, _reply(reply_id, model.name, render))


async def score(builder: RequestBuilder, fields: object, request_id: str) -> Generation:
    body = validate_body(ScoreBody.with_own_names(fields), ScoreBody)
    queries, documents = ([it] if isinstance(it, str) else it for it in (body.text_1, body.text_2))

    def render(scores: list[float]) -> Json:
        data = [{"index": i, "object": "score", "score": score} for i, score in enumerate(scores)]
        return {"object": "list", "created": int(time.time()), "data": data}

    return await _scoring(builder, body, f"score-{request_id}", queries, documents, render)


async def rerank(builder: RequestBuilder, fields: object, request_id: str) -> Generation:
    body = validate_body(RerankBody.with_own_names(fields), RerankBody)
    listed = [body.documents] if isinstance(body.documents, str) else body.documents
    documents = [each if isinstance(each, str) else each.text for each in listed]

    def render(scores: list[float]) -> Json:
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n or None]
        results: list[Json] = [{"index": i, "relevance_score": scores[i]} for i in best]
        for result in results if body.return_documents else ():
            result["document"] = {"text": documents[result["index"]]}
        return {"results": results}

    return await _scoring(builder, body, f"rerank-{request_id}", [body.query], documents, render)


async def _scoring(
    builder: RequestBuilder,
    body: ScoreBody | RerankBody,
    reply_id: str,
    queries: list[str],
    documents: list[str],
    render_scores: Callable[[list[float]], Json],
) -> Generation:
    model = builder.models.find(body.model)
    field = "text_2" if isinstance(body, ScoreBody) else "documents"
    settings: PoolingSettings = body.settings(field, model.adapter)
    requests = await builder.pooling.scoring_requests(reply_id, queries, documents, settings)
    spec = builder.checkpoint.engine.shape.pooling
    assert spec

    async def render(vectors: list[Vector]) -> Json:
        return render_scores(as_scores(vectors, len(queries), spec, settings.params))

    return Generation(requests, _reply(reply_id, model.name, render))


def _reply(
    reply_id: str, model: str, render: Callable[[list[Vector]], Awaitable[Json]]
) -> WholeReply:
    async def whole(collectors: list[Collector]) -> Json:
        fields = await render([await read_vector(collector) for collector in collectors])
        tokens = sum(len(collector.request.prompt_token_ids) for collector in collectors)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"id": reply_id, "model": model, **fields, "usage": usage}

    return WholeReply(whole)


def _inputs(body: EmbeddingsBody) -> list[Any]:
    given = body.input
    is_listed = isinstance(given, list) and given and isinstance(given[0], str | list)
    inputs = list(given) if is_listed else [given]
    if len(inputs) > schemas.MAX_INPUTS or not all(isinstance(it, str | list) for it in inputs):
        raise validation.invalid_value("input", schemas.INPUT_KINDS, given)
    return inputs


def _written(embedding: Vector, encoding_format: str) -> str | msgspec.Raw:
    if encoding_format == "base64":
        return base64.b64encode(embedding.astype("<f4").tobytes()).decode()
    return msgspec.Raw(msgspec.json.encode(embedding.tolist()))
