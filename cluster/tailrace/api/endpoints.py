"""Turns a request's body into engine requests, for routes and batches alike."""

from tailrace import validation
from tailrace.api.generation import Generation, RequestBuilder
from tailrace.api.openai import chat, completions
from tailrace.api.openai.schemas import ChatBody, CompletionBody, validate_body
from tailrace.api.pooling import calls
from tailrace.api.responses import creation
from tailrace.errors import InvalidRequestError
from tailrace.frontend.catalog import Task

CHAT_URL = "/v1/chat/completions"
COMPLETIONS_URL = "/v1/completions"
RESPONSES_URL = "/v1/responses"
EMBEDDINGS_URL = "/v1/embeddings"
SCORE_URLS = ("/v1/score", "/score")
RERANK_URLS = ("/v1/rerank", "/v2/rerank", "/rerank")
URLS = (CHAT_URL, COMPLETIONS_URL, RESPONSES_URL, EMBEDDINGS_URL, *SCORE_URLS, *RERANK_URLS)
"""Those that a batch may name."""


def task_of(url: str) -> Task:
    if url in (*SCORE_URLS, *RERANK_URLS):
        return "score"
    return "embed" if url == EMBEDDINGS_URL else "generate"


async def prepare(builder: RequestBuilder, url: str, fields: object, request_id: str) -> Generation:
    if url not in URLS:
        raise validation.invalid_value("url", " or ".join(URLS), url)
    if url == RESPONSES_URL:
        return await creation.prepare(builder, fields, store=None)
    if url == EMBEDDINGS_URL:
        return await calls.embeddings(builder, fields, request_id)
    if url in SCORE_URLS:
        return await calls.score(builder, fields, request_id)
    if url in RERANK_URLS:
        return await calls.rerank(builder, fields, request_id)
    body = (
        validate_body(fields, ChatBody)
        if url == CHAT_URL
        else validate_body(fields, CompletionBody)
    )
    model = builder.models.find(body.model)
    try:
        if isinstance(body, ChatBody):
            return await chat.prepare(builder, body, model, request_id)
        return await completions.prepare(builder, body, model, request_id)
    except InvalidRequestError as error:
        if error.param != "structured_outputs":
            raise
        message = str(error).replace("structured_outputs", body.format_field, 1)
        raise InvalidRequestError(message, body.format_field) from None
