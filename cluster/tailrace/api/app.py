"""The routes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from starlette.middleware.cors import CORSMiddleware

from tailrace.api import bodies, endpoints, errors
from tailrace.api.anthropic import messages
from tailrace.api.anthropic.schemas import CountTokensBody, MessagesBody
from tailrace.api.bodies import json_response, openapi_body
from tailrace.api.generation import Generation
from tailrace.api.middleware import KeyGuard, RequestIds
from tailrace.api.model_routes import add_adapter_routes, add_model_routes
from tailrace.api.openai import tokens
from tailrace.api.openai.schemas import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
    validate_body,
)
from tailrace.api.pooling import calls
from tailrace.api.pooling.schemas import EmbeddingsBody, RerankBody, ScoreBody
from tailrace.api.replies import GenerationResponse
from tailrace.api.responses import creation
from tailrace.api.responses.background.service import BackgroundResponses
from tailrace.api.responses.background.stream import FollowingResponse
from tailrace.api.responses.routes import add_stored_response_routes
from tailrace.api.responses.schemas import ResponsesBody
from tailrace.api.responses.store import ResponseStore
from tailrace.api.streaming import cancel_on_disconnect
from tailrace.frontend.catalog import Catalog, Task
from tailrace.frontend.core import FrontEnd
from tailrace.inputs.request import Request as EngineRequest

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_EXAMPLE_MESSAGES = [{"role": "user", "content": "Hi"}]


_MakeGeneration = Callable[[FrontEnd, object, str], Coroutine[Any, Any, Generation]]
"""From a body and the call's id."""


def _for_url(url: str) -> _MakeGeneration:
    return lambda front_end, fields, request_id: endpoints.prepare(
        front_end, url, fields, request_id
    )


def create_app(
    served: FrontEnd | Catalog,
    *,
    api_key: str | None = None,
    allowed_origins: Sequence[str] = (),
    enable_log_requests: bool = False,
    allow_runtime_lora_updating: bool = False,
    host_echoes_request_id: bool = False,
    response_store: ResponseStore | None = None,
    read_metrics: Callable[[], Awaitable[Collector]] | None = None,
) -> FastAPI:
    """The API key, CORS and the shape of errors also hold for routes that are added later.

    Ray Serve puts `X-Request-Id` in every reply itself, so it needs `host_echoes_request_id`.
    """
    app = FastAPI(title="Tailrace", version=version("tailrace"), responses=errors.OPENAPI_RESPONSES)
    catalog = Catalog.of(served)
    app.state.input_threads = catalog.threads
    background = BackgroundResponses(catalog, response_store) if response_store else None
    app.state.background_responses = background

    # The last one added runs first. A browser's preflight carries no key.
    if api_key:
        app.add_middleware(KeyGuard, api_key=api_key)
    if allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id", "Request-Id", "Retry-After"],
        )
    app.add_middleware(RequestIds, echo=not host_echoes_request_id)
    errors.add_handlers(app)

    async def read(request: Request, task: Task = "generate") -> tuple[FrontEnd, object]:
        """The body, and the model that it is for."""
        fields = await bodies.read(request)
        entry = catalog.entry_for_body(fields, task)
        request.scope["model_name"] = entry.names[0]
        return entry.open(), fields

    async def prepare(
        request: Request, front_end: FrontEnd, work: Callable[[], Coroutine[Any, Any, Result]]
    ) -> Result:
        """Tokenising and grammar trials are refused under overload, and end with a hang-up."""
        async with front_end.processor.threads.admit():
            return await cancel_on_disconnect(work(), request.receive)

    async def generate(
        request: Request, make: _MakeGeneration, task: Task = "generate"
    ) -> Response:
        return await respond(request, *await read(request, task), make)

    async def respond(
        request: Request, front_end: FrontEnd, fields: object, make: _MakeGeneration
    ) -> Response:
        front_end.check_admission()
        request_id = request.scope["request_id"]
        generation = await prepare(request, front_end, lambda: make(front_end, fields, request_id))
        log(generation.requests)
        return GenerationResponse(front_end, generation)

    def log(requests: list[EngineRequest]) -> None:
        for one in requests if enable_log_requests else ():
            prompt = one.prompt_token_ids if one.prompt is None else one.prompt
            logger.info("Received request %r: %r with %r.", one.request_id, prompt, one.params)

    @app.post(endpoints.COMPLETIONS_URL, openapi_extra=openapi_body(CompletionBody, prompt="Once"))
    async def create_completion(request: Request) -> Response:
        """OpenAI's `Completion`, or with `stream` its chunks as server-sent events."""
        return await generate(request, _for_url(endpoints.COMPLETIONS_URL))

    @app.post(
        endpoints.CHAT_URL,
        openapi_extra=openapi_body(ChatBody, messages=_EXAMPLE_MESSAGES, max_tokens=16),
    )
    async def create_chat_completion(request: Request) -> Response:
        """OpenAI's `ChatCompletion`, or with `stream` its chunks as server-sent events."""
        return await generate(request, _for_url(endpoints.CHAT_URL))

    @app.post(
        endpoints.RESPONSES_URL,
        openapi_extra=openapi_body(ResponsesBody, input="Hi", max_output_tokens=16),
    )
    async def create_response(request: Request) -> Response:
        """OpenAI's `Response`, or with `stream` its events."""
        front_end, fields = await read(request)
        if background and isinstance(fields, dict) and fields.get("background") is True:
            front_end.check_admission()
            new = await prepare(request, front_end, lambda: background.prepare(front_end, fields))
            log([new.request])
            await asyncio.shield(background.start(new))  # Once it is stored, it must run.
            if new.is_streamed:
                return FollowingResponse(background.follow(new.record.id, 0))
            return Response(new.record.response, media_type="application/json")
        return await respond(
            request,
            front_end,
            fields,
            lambda on, body, _: creation.prepare(on, body, response_store),
        )

    add_stored_response_routes(app, response_store, background)

    @app.post(
        errors.ANTHROPIC_URL,
        openapi_extra=openapi_body(MessagesBody, messages=_EXAMPLE_MESSAGES, max_tokens=16),
        responses=errors.ANTHROPIC_RESPONSES,
    )
    async def create_message(request: Request) -> Response:
        """Anthropic's `Message`, or with `stream` its events."""
        return await generate(request, messages.prepare)

    @app.post(
        f"{errors.ANTHROPIC_URL}/count_tokens",
        openapi_extra=openapi_body(CountTokensBody, messages=_EXAMPLE_MESSAGES),
        responses=errors.ANTHROPIC_RESPONSES,
    )
    async def count_tokens(request: Request) -> Response:
        front_end, fields = await read(request)
        return json_response(
            await prepare(request, front_end, lambda: messages.count_tokens(front_end, fields))
        )

    @app.post(endpoints.EMBEDDINGS_URL, openapi_extra=openapi_body(EmbeddingsBody, input="Hi"))
    async def create_embeddings(request: Request) -> Response:
        """OpenAI's list of `Embedding`s."""
        return await generate(request, calls.embeddings, "embed")

    async def score(request: Request) -> Response:
        """A `score` for each pair of a query and a document."""
        return await generate(request, calls.score, "score")

    async def rerank(request: Request) -> Response:
        """The documents' `index` and `relevance_score`, the best first."""
        return await generate(request, calls.rerank, "score")

    for url in endpoints.SCORE_URLS:
        app.post(url, openapi_extra=openapi_body(ScoreBody, text_1="Hi", text_2=["Ho"]))(score)
    for url in endpoints.RERANK_URLS:
        app.post(url, openapi_extra=openapi_body(RerankBody, query="Hi", documents=["Ho"]))(rerank)

    @app.post("/tokenize", openapi_extra=openapi_body(TokenizeBody, prompt="Once"))
    async def tokenize(request: Request) -> Response:
        """`tokens`, their `count`, `token_strs` and `max_model_len`."""
        front_end, fields = await read(request)
        body = validate_body(fields, TokenizeBody)
        front_end.models.find(body.model)
        return json_response(
            await prepare(request, front_end, lambda: tokens.tokenize(front_end, body))
        )

    @app.post("/detokenize", openapi_extra=openapi_body(DetokenizeBody, tokens=[100, 200]))
    async def detokenize(request: Request) -> Response:
        """The text, as `prompt`."""
        front_end, fields = await read(request)
        body = validate_body(fields, DetokenizeBody)
        front_end.models.find(body.model)
        return json_response(
            await prepare(request, front_end, lambda: tokens.detokenize(front_end, body))
        )

    @app.get("/version")
    async def show_version() -> dict[str, str]:
        return {"version": app.version}

    add_model_routes(app, catalog)
    if allow_runtime_lora_updating:
        add_adapter_routes(app, catalog)

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    async def health() -> Response:
        catalog.check_health()
        return Response()

    encoder = ThreadPoolExecutor(1, "metrics")  # So that many scrapes cannot crowd streams out.

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        if read_metrics is None:
            return Response(encode(catalog.registry), media_type=content_type)
        reading = await read_metrics()
        content = await asyncio.wrap_future(encoder.submit(encode, reading))
        return Response(content, media_type=content_type)

    return app
