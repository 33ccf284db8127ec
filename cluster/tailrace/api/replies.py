"""Runs a generation for as long as its client listens, whatever the API."""

import asyncio
import contextlib

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tailrace.api import errors
from tailrace.api.generation import Generation, Json, Reply, WholeReply, started
from tailrace.api.pacing import Pacer
from tailrace.api.streaming import EventStream, cancel_on_disconnect, send_json
from tailrace.errors import EngineDeadError
from tailrace.frontend.core import FrontEnd
from tailrace.streaming.collector import Collector

_SECONDS_AFTER_CANCELLATION = 1
_encode_into = msgspec.json.Encoder().encode_into


class GenerationResponse(Response):
    """Its requests live exactly as long as it is being sent, so a hang-up aborts them."""

    def __init__(self, front_end: FrontEnd, generation: Generation) -> None:
        super().__init__()
        self._front_end = front_end
        self._generation = generation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._front_end.check_admission()
        with contextlib.suppress(ClientDisconnect):
            async with started(self._front_end, self._generation) as collectors:
                reply = self._generation.reply
                if not isinstance(reply, WholeReply) and reply.is_streamed:
                    await self._send_stream(reply, collectors, receive, send)
                else:
                    sending = self._send_whole(collectors, scope, receive, send)
                    await cancel_on_disconnect(sending, receive)

    async def _send_whole(
        self, collectors: list[Collector], scope: Scope, receive: Receive, send: Send
    ) -> None:
        try:
            content = await _encode(await self._generation.reply.whole(collectors))
        except Exception as error:  # Raised further, it would cost the client its connection.
            errors.log_if_unexpected(error)
            await errors.error_response(error, scope)(scope, receive, send)
        else:
            await send_json(content, send)

    async def _send_stream(
        self, reply: Reply, collectors: list[Collector], receive: Receive, send: Send
    ) -> None:
        """However it ends, a client that still listens gets the last events of its API."""
        async with EventStream(send, reply.keep_alive) as stream:
            failure: BaseException | None = None
            try:
                await cancel_on_disconnect(reply.stream(collectors, stream), receive)
            except ClientDisconnect:
                return
            except asyncio.CancelledError:
                # Serve cancels a call after a hang-up, but also at its deadlines and as it stops.
                failure = EngineDeadError("the server cancelled this call")
                with contextlib.suppress(TimeoutError, OSError):
                    async with asyncio.timeout(_SECONDS_AFTER_CANCELLATION):
                        await stream.end(reply.last_events(failure))
                raise
            except GeneratorExit:  # The loop is gone.
                raise
            except BaseException as error:  # A panic in a library of Rust is no `Exception`.
                errors.log_if_unexpected(error)
                failure = error
            await stream.end(reply.last_events(failure))


async def _encode(reply: Json) -> bytearray:
    """Its lists item by item, since together the choices' logprobs may be hundreds of MB."""
    content = bytearray(b"{")
    pacer = Pacer()
    for name, value in reply.items():
        content += b'"%b":' % name.encode()
        if isinstance(value, list) and value and isinstance(value[0], dict):
            content += b"["
            for item in value:
                _encode_into(item, content, -1)
                content += b","
                await pacer.pause_if_due()
            content[-1:] = b"]"
        else:
            _encode_into(value, content, -1)
        content += b","
    content[-1:] = b"}"
    return content
