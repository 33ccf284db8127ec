"""Errors in OpenAI's shape, or in Anthropic's on its routes."""

import json
import logging
from typing import Any, Literal

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Scope

from tailrace.errors import (
    ContextLengthError,
    EngineDeadError,
    InvalidRequestError,
    OverloadedError,
    UnknownModelError,
)

logger = logging.getLogger(__name__)

ANTHROPIC_URL = "/v1/messages"

EXPECTED = (
    InvalidRequestError,
    EngineDeadError,
    OverloadedError,
    HTTPException,
    RequestValidationError,
    ClientDisconnect,
)
"""The errors whose messages are meant for callers. Any other is a fault of ours, to be logged."""


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: ErrorDetail


OPENAPI_RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {"description": "An error.", "model": ErrorBody} for status in ("4XX", "5XX")
}


class AnthropicErrorDetail(BaseModel):
    type: str
    message: str


class AnthropicErrorBody(BaseModel):
    type: Literal["error"]
    error: AnthropicErrorDetail
    request_id: str


ANTHROPIC_RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {"description": "An error.", "model": AnthropicErrorBody} for status in ("4XX", "5XX")
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


def describe(error: BaseException) -> tuple[int, dict[str, Any]]:
    """The HTTP status, and the body of the reply or of a stream's error frame."""
    message = str(error)
    param = getattr(error, "param", None)
    code = None
    if isinstance(error, UnknownModelError):
        status = 404
        code = "model_not_found"
    elif isinstance(error, InvalidRequestError):
        status = 400
        code = "context_length_exceeded" if isinstance(error, ContextLengthError) else None
    elif isinstance(error, RequestValidationError):
        status = 400
        problem = error.errors()[0]
        param = str(problem["loc"][-1])
        message = f"{param}: {problem['msg'].lower()}"
    elif isinstance(error, ClientDisconnect):
        status = 499  # As nginx logs it. Only metrics and the access log see it.
        message = "the client hung up"
    elif isinstance(error, HTTPException):
        status = error.status_code
        message = error.detail
        code = "invalid_api_key" if status == 401 else None
    elif isinstance(error, EngineDeadError | OverloadedError):
        status = 503
        code = "engine_unavailable" if isinstance(error, EngineDeadError) else "server_overloaded"
    else:
        status = 500
        message = "the server failed on this request; its log has the cause"
    # A message may quote an unpaired surrogate, which has no UTF-8.
    message = message.encode(errors="backslashreplace").decode()
    kind = "invalid_request_error" if status < 500 else "server_error"
    detail = ErrorDetail(message=message, type=kind, param=param, code=code)
    return status, ErrorBody(error=detail).model_dump()


def describe_for_anthropic(error: BaseException, request_id: str) -> tuple[int, dict[str, Any]]:
    status, body = describe(error)
    message = body["error"]["message"]
    if isinstance(error, ContextLengthError):  # Agents compact a conversation on these words.
        message = f"prompt is too long: {message}"
    detail = {"type": _ANTHROPIC_TYPES.get(status, "invalid_request_error"), "message": message}
    return status, {"type": "error", "error": detail, "request_id": request_id}


def is_for_anthropic(scope: Scope) -> bool:
    path: str = scope["path"].removeprefix(scope.get("root_path", ""))
    return f"{path}/".startswith(f"{ANTHROPIC_URL}/")


def error_response(error: Exception, scope: Scope) -> Response:
    if is_for_anthropic(scope):
        status, body = describe_for_anthropic(error, scope["request_id"])
    else:
        status, body = describe(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    if isinstance(error, OverloadedError):
        headers = {"Retry-After": str(error.retry_after_seconds)}
    return Response(json.dumps(body), status, headers, "application/json")


def add_handlers(app: FastAPI) -> None:
    async def on_error(request: Request, error: Exception) -> Response:
        return error_response(error, request.scope)

    for kind in (*EXPECTED, Exception):
        app.add_exception_handler(kind, on_error)


def log_if_unexpected(error: BaseException) -> None:
    if not isinstance(error, EXPECTED):
        logger.error("A reply failed.", exc_info=error)
