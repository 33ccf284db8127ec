"""Sends batch requests to a front end in this process, which replies as its routes would."""

import asyncio
import contextlib
import logging
import uuid
from typing import Any

from tailrace.api import endpoints, errors
from tailrace.api.generation import started
from tailrace.batch.files.rows import ApiResponse
from tailrace.errors import EngineDeadError, UnknownModelError
from tailrace.frontend.catalog import Catalog
from tailrace.frontend.core import FrontEnd
from tailrace_workers.protocol.config import DEFAULT_MAX_NUM_SEQS
from tailrace_workers.protocol.messages import BACKGROUND

logger = logging.getLogger(__name__)

# More at once would queue ahead of live prompts for the tokenising threads.
_PREPARED_AT_ONCE = 4
_ATTEMPTS = 2  # Each attempt already fails over up to `max_retries` times.
_SECONDS_BETWEEN_HEALTH_CHECKS = 0.25


def default_concurrency(front_end: FrontEnd, groups: int = 1) -> int:
    """Twice the sequences that can run, so that each one that ends has a successor waiting."""
    max_num_seqs = max(
        (replica.engine.max_num_seqs for replica in front_end.dispatcher.replicas.values()),
        default=front_end.checkpoint.engine.max_num_seqs or DEFAULT_MAX_NUM_SEQS,
    )
    return max(2 * max_num_seqs * groups, 64)


def error_response(error: Exception, request_id: str | None = None) -> ApiResponse:
    """The reply that a route gives for this error."""
    status, body = errors.describe(error)
    return ApiResponse(status, body, request_id)


class LocalClient:
    def __init__(self, front_end: FrontEnd, priority: int | None = None) -> None:
        self._front_end = front_end
        self._priority = priority
        self._preparing = asyncio.Semaphore(_PREPARED_AT_ONCE)

    async def send(self, url: str, body: dict[str, Any]) -> ApiResponse:
        """Returns a failure as a reply, except EngineDeadError: the request is not at fault."""
        request_id = uuid.uuid4().hex
        try:
            async with self._preparing:
                self._front_end.check_open()
                call = await endpoints.prepare(self._front_end, url, body, request_id)
            async with started(self._front_end, call, self._priority) as collectors:
                reply = await call.reply.whole(collectors)
        except EngineDeadError:
            raise
        except Exception as error:
            if not isinstance(error, errors.EXPECTED):
                logger.exception("Batch request %r failed.", request_id)
            return error_response(error, request_id)
        if any(log.finish_reason == "abort" for one in collectors for log in one.logs):
            raise EngineDeadError("the engine was shut down")
        return ApiResponse(200, reply, request_id)


class BackgroundClient:
    """The client of a server's batch jobs, which share each model's limit on concurrency.

    Its requests have a lower priority than live ones, and wait out outages.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._clients: dict[FrontEnd, _ModelClient] = {}

    @property
    def max_concurrency(self) -> int:
        return max(map(_background_concurrency, self._catalog.front_ends), default=1)

    async def send(self, url: str, body: dict[str, Any]) -> ApiResponse:
        try:
            entry = self._catalog.entry_for_body(body, endpoints.task_of(url))
        except UnknownModelError as error:
            return error_response(error)
        while entry.front_end is None:
            await asyncio.sleep(_SECONDS_BETWEEN_HEALTH_CHECKS)
        if entry.front_end not in self._clients:
            self._clients[entry.front_end] = _ModelClient(entry.front_end)
        return await self._clients[entry.front_end].send(url, body)


def _background_concurrency(front_end: FrontEnd) -> int:
    return default_concurrency(front_end, front_end.dispatcher.most_replicas)


class _ModelClient:
    def __init__(self, front_end: FrontEnd) -> None:
        self._front_end = front_end
        self._client = LocalClient(front_end, BACKGROUND)
        self._health_lock = asyncio.Lock()
        self._concurrency = asyncio.Semaphore(_background_concurrency(front_end))

    async def send(self, url: str, body: dict[str, Any]) -> ApiResponse:
        async with self._concurrency:
            for _ in range(_ATTEMPTS):
                await self._wait_for_health()
                try:
                    return await self._client.send(url, body)
                except EngineDeadError as error:
                    last_error = error
            # The request itself may be what kills workers. A shutdown never gets past this wait.
            await self._wait_for_health()
            return error_response(last_error)

    async def _wait_for_health(self) -> None:
        async with self._health_lock:
            while True:
                with contextlib.suppress(EngineDeadError):
                    self._front_end.check_health()
                    return
                await asyncio.sleep(_SECONDS_BETWEEN_HEALTH_CHECKS)
