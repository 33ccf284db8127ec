"""Middleware, written as plain ASGI so that it adds almost nothing to a streamed chunk."""

import hashlib
import hmac
import re
import uuid

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tailrace.api.errors import error_response, is_for_anthropic

_PUBLIC_PATHS = ("/health", "/metrics")
_ID_HEADER = b"x-request-id"
_PLAIN_ID = re.compile(rb"[\w.:@/+=-]{1,128}")


class RequestIds:
    """Gives each request an id, in `scope["request_id"]` and in the reply's `X-Request-Id`.

    The id goes into logs, so a client's own is taken only if it is short and plain.
    """

    def __init__(self, app: ASGIApp, echo: bool) -> None:
        self._app = app
        self._echo = echo

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = header(scope, _ID_HEADER)
        request_id = given if _PLAIN_ID.fullmatch(given) else uuid.uuid4().hex.encode()
        scope["request_id"] = request_id.decode()
        added = [(_ID_HEADER, request_id)] if self._echo else []
        if is_for_anthropic(scope):
            added.append((b"request-id", request_id))

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *added]
            await send(message)

        return await self._app(scope, receive, send_with_id if added else send)


class KeyGuard:
    """Closes every path that is not listed as public, whether or not it has a route."""

    def __init__(self, app: ASGIApp, api_key: str) -> None:
        """`api_key` may have several, one on each line."""
        self._app = app
        # Digests have one length, so the comparison's time does not tell the key's.
        keys = filter(None, map(bytes.strip, api_key.encode(errors="surrogateescape").splitlines()))
        self._digests = [hashlib.sha256(key).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or self._is_authorized(scope):
            return await self._app(scope, receive, send)
        ways = "`Authorization: Bearer KEY` or `x-api-key: KEY`"
        message = f"the API key is missing or wrong; send it as {ways}"
        error = HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        return await error_response(error, scope)(scope, receive, send)

    def _is_authorized(self, scope: Scope) -> bool:
        if is_public(scope):
            return True
        scheme, _, key = header(scope, b"authorization").partition(b" ")
        is_bearer_right = self._is_right(key) and scheme.lower() == b"bearer"
        return is_bearer_right or self._is_right(header(scope, b"x-api-key"))

    def _is_right(self, key: bytes) -> bool:
        digest = hashlib.sha256(key.strip()).digest()
        return any(hmac.compare_digest(digest, each) for each in self._digests)


def is_public(scope: Scope) -> bool:
    """Whether it asks for /health or /metrics, under any route prefix."""
    return scope["path"].removeprefix(scope.get("root_path", "")) in _PUBLIC_PATHS


def header(scope: Scope, name: bytes) -> bytes:
    return next((value for key, value in scope["headers"] if key.lower() == name), b"")
