"""Sends the rows of a server's batch jobs to its models."""

import asyncio
import contextlib
from typing import Any

from tailrace.api import endpoints
from tailrace.batch.files.rows import ApiResponse
from tailrace.batch.run.local import LocalClient, default_concurrency, error_response
from tailrace.errors import EngineDeadError, UnknownModelError
from tailrace.frontend.catalog import Catalog
from tailrace.frontend.core import FrontEnd
from tailrace_workers.protocol.messages import BACKGROUND

_ATTEMPTS = 2  # Each attempt already fails over up to `max_retries` times.
_SECONDS_BETWEEN_HEALTH_CHECKS = 0.25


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
