"""The record of HTTP responses: a counter, and the access log."""

import itertools
import logging
import time
from collections.abc import Awaitable, Sequence

from prometheus_client import CollectorRegistry, Counter
from starlette.applications import Starlette
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tailrace.api.middleware import is_public

logger = logging.getLogger("tailrace.access")

_NO_ROUTE = "other"
_CLIENT_LEFT = 499  # The status that nginx logs, and that operators know.
_MAX_LOGGED_PATH = 256
# Prometheus sees no increase in a series that first appears at 1, so what alerts watch starts at 0.
_WATCHED_ROUTES = ("/v1/chat/completions", "/v1/completions")
_WATCHED_STATUSES = (200, 400, 500, 503)


def record_responses(
    app: Starlette, registry: CollectorRegistry, model_names: Sequence[str], *, access_log: bool
) -> None:
    """Call it after adding other middleware, so that their error responses are recorded too."""
    responses = Counter(
        "tailrace_http_responses",
        "HTTP responses, by route and status.",
        ["model_name", "route", "status"],
        registry=registry,
    )
    for labels in itertools.product(model_names, _WATCHED_ROUTES, _WATCHED_STATUSES):
        responses.labels(*labels)
    model_name = model_names[0]  # For a call that names no model.
    app.add_middleware(_Recorder, responses=responses, model_name=model_name, access_log=access_log)


class _Recorder:
    """It counts a response when it begins, and logs it when it ends."""

    def __init__(self, app: ASGIApp, responses: Counter, model_name: str, access_log: bool) -> None:
        self._app = app
        self._responses = responses
        self._model_name = model_name
        self._access_log = access_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start = time.monotonic()
        status = None

        # Not a coroutine, so that a chunk costs one call and one test.
        def watched_send(message: Message) -> Awaitable[None]:
            nonlocal status
            if status is None:
                status = message["status"]
                self._count(scope, status)
            return send(message)

        status_if_unanswered = _CLIENT_LEFT
        try:
            await self._app(scope, receive, watched_send)
        except Exception:
            status_if_unanswered = 500  # Starlette sends it, outside all middleware.
            raise
        finally:
            if status is None:
                status = status_if_unanswered
                self._count(scope, status)
            if self._access_log and not is_public(scope):
                _log(scope, status, time.monotonic() - start)

    def _count(self, scope: Scope, status: int) -> None:
        # The route's template, never the path: that is the client's text.
        route = getattr(scope.get("route"), "path", _NO_ROUTE)
        self._responses.labels(scope.get("model_name", self._model_name), route, status).inc()


def _log(scope: Scope, status: int, seconds: float) -> None:
    """Without the query, where some clients put their key."""
    fields = {
        "client": _client(scope),
        "method": scope["method"],
        "path": scope["path"][:_MAX_LOGGED_PATH],
        "status": status,
        "seconds": round(seconds, 3),
        "request_id": scope.get("request_id"),
    }
    logger.info("%(client)s %(method)s %(path)s %(status)d %(seconds).3f s", fields, extra=fields)


def _client(scope: Scope) -> str:
    """HAProxy adds the last X-Forwarded-For. Earlier ones are only what the client says."""
    forwarded = [value for key, value in scope["headers"] if key == b"x-forwarded-for"]
    return str(forwarded[-1].decode("latin-1") if forwarded else scope["client"][0])
