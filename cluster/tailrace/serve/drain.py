"""The router's last minutes: open calls finish, or get an error before Serve would cut them."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn

from tailrace.errors import EngineDeadError
from tailrace.serve.model_service import ModelService

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


async def drain(
    model: ModelService, seconds: float, hand_over: Callable[[], Awaitable[None]]
) -> NoReturn:
    """Runs until it is cancelled, since a call that was still being read may start at any time.

    `hand_over` saves the requests that can go on at another router.
    """
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not (model.replicas and model.replicas.have_all_retired):
        await asyncio.sleep(_POLL_SECONDS)
    while True:
        dispatcher = model.entry.front_end and model.entry.front_end.dispatcher
        if dispatcher and dispatcher.open_requests:
            await hand_over()
        if dispatcher and (count := dispatcher.open_requests):
            logger.warning("%d requests could not finish before the stop, and get an error.", count)
            dispatcher.fail_all(EngineDeadError("the server stopped before this request finished"))
        await asyncio.sleep(_POLL_SECONDS)
