"""Sends a background response's events for as long as its client listens."""

import contextlib
from collections.abc import AsyncIterator

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tailrace.api import errors
from tailrace.api.streaming import (
    KEEP_ALIVE_COMMENT,
    EventStream,
    add_named_event,
    cancel_on_disconnect,
)
from tailrace.errors import EngineDeadError


class FollowingResponse(Response):
    def __init__(self, events: AsyncIterator[bytes]) -> None:
        super().__init__()
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with EventStream(send, KEEP_ALIVE_COMMENT) as stream:
            with contextlib.suppress(ClientDisconnect):
                await cancel_on_disconnect(self._send_all(stream), receive)

    async def _send_all(self, stream: EventStream) -> None:
        last = bytearray()
        try:
            async for events in self._events:
                await stream.write(events)
        except EngineDeadError as error:  # The stream's, not the response's, so it has no number.
            add_named_event(last, {"type": "error", **errors.describe(error)[1]})
        await stream.end(bytes(last))
