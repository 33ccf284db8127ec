"""Server-sent events, keep-alives, long bodies and hang-ups, for any API dialect."""

import asyncio
from collections.abc import Awaitable, Coroutine
from typing import Any, Self, TypeVar

import msgspec
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Send

Result = TypeVar("Result")

KEEP_ALIVE_SECONDS = 5
KEEP_ALIVE_COMMENT = b": keep-alive\n\n"

_MESSAGE_BYTES = 2**18
"""A server copies each message several times, so a long body goes in many, a turn apart."""
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_encode_into = msgspec.json.Encoder().encode_into


async def send_json(content: bytearray, send: Send) -> None:
    """A whole response."""
    headers = [(b"content-length", b"%d" % len(content)), (b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    for start in range(0, len(content), _MESSAGE_BYTES):
        if start:
            await asyncio.sleep(0)
        end = start + _MESSAGE_BYTES
        body = bytes(content[start:end])
        await send({"type": "http.response.body", "body": body, "more_body": end < len(content)})


def add_named_event(events: bytearray, event: dict[str, Any]) -> None:
    """Its name is its `type`."""
    events += b"event: %b\ndata: " % event["type"].encode()
    _encode_into(event, events, -1)
    events += b"\n\n"


class EventStream:
    """A response of server-sent events. Entering starts it, and it is kept alive until exit."""

    def __init__(self, send: Send, keep_alive: bytes) -> None:
        self._send = send
        self._keep_alive_event = keep_alive
        self._is_idle = True
        self._unsent = bytearray()
        """The rest of a long event, which nothing else may break into."""

    async def __aenter__(self) -> Self:
        await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        self._keep_alive_task = asyncio.create_task(self._keep_alive())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._keep_alive_task.cancel()

    def send(self, header: dict[str, Any], parts: list[dict[str, Any]]) -> Awaitable[None]:
        """An event without a name for each part."""
        events = bytearray()
        for part in parts:
            events += b"data: "
            _encode_into(header | part, events, -1)
            events += b"\n\n"
        return self.write(events)

    def write(self, events: bytes | bytearray) -> Awaitable[None]:
        """Not a coroutine itself, which would cost an allocation."""
        self._is_idle = False
        if len(events) <= _MESSAGE_BYTES:
            return self._send(_message(events))
        self._unsent = bytearray(events)
        return self._send_unsent()

    async def end(self, last_events: bytes) -> None:
        """If a `write` was cancelled, the rest of its events go first."""
        self._keep_alive_task.cancel()
        self._unsent += last_events
        if len(self._unsent) > _MESSAGE_BYTES:
            await self._send_unsent()
        await self._send(_message(self._unsent) | {"more_body": False})

    async def _send_unsent(self) -> None:
        while self._unsent:
            # A cut after a comma splits no character.
            end = self._unsent.find(b",", _MESSAGE_BYTES) + 1 or len(self._unsent)
            # A server waits for room before it writes, so a cancelled message has not gone out.
            await self._send(_message(self._unsent[:end]))
            del self._unsent[:end]
            await asyncio.sleep(0)

    async def _keep_alive(self) -> None:
        """Proxies cut a connection that is silent, as one is in a long queue."""
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._is_idle and not self._unsent:
                await self._send(_message(bytearray(self._keep_alive_event)))
            self._is_idle = True


async def cancel_on_disconnect(work: Coroutine[Any, Any, Result], receive: Receive) -> Result:
    """Awaits `work`, unless the client hangs up: then it raises ClientDisconnect."""
    working = asyncio.create_task(work)
    listening = asyncio.create_task(_wait_for_disconnect(receive))
    try:
        await asyncio.wait([working, listening], return_when=asyncio.FIRST_COMPLETED)
    finally:
        listening.cancel()
        if working.cancel():  # The caller may want to send something after it.
            await asyncio.gather(working, return_exceptions=True)
    if listening.done() and not listening.cancelled():
        listening.result()
        if working.cancelled() or not working.exception():
            raise ClientDisconnect
    return working.result()


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def escape_line_breaks(data: bytes) -> bytes:
    """In JSON. Readers that split lines as Python's `splitlines` does would break at these."""
    if not data.isascii():
        for character in "\u0085\u2028\u2029":
            data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return data


def _message(events: bytes | bytearray) -> dict[str, Any]:
    body = escape_line_breaks(bytes(events))
    return {"type": "http.response.body", "body": body, "more_body": True}
