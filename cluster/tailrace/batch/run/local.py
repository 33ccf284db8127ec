"""Sends batch requests to a front end in this process, which replies as its routes would."""

import asyncio
import logging
import uuid
from typing import Any

from tailrace.api import endpoints, errors
from tailrace.api.generation import started
from tailrace.batch.files.rows import ApiResponse
from tailrace.errors import EngineDeadError
from tailrace.frontend.core import FrontEnd
from tailrace_workers.protocol.config import DEFAULT_MAX_NUM_SEQS

logger = logging.getLogger(__name__)

# More at once would queue ahead of live prompts for the tokenising threads.
_PREPARED_AT_ONCE = 4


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
