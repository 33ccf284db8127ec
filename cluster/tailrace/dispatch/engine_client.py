"""The front end's side of a connection to an engine."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import msgspec

from tailrace.errors import StartupError
from tailrace_workers.protocol import wire
from tailrace_workers.protocol.messages import (
    PROTOCOL_VERSION,
    EngineCommands,
    Handshake,
    StepOutputs,
)

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.25


class EngineCallbacks(NamedTuple):
    on_outputs: Callable[[StepOutputs], None]
    on_loss: Callable[[], None]
    """The engine is gone, and with it every sequence that it had."""


class EngineHandle(Protocol):
    """What the dispatcher needs of an `EngineClient`, or of a scripted engine in its place."""

    @property
    def cache_tokens(self) -> int: ...

    @property
    def max_length(self) -> int: ...

    @property
    def first_sequence_id(self) -> int: ...

    @property
    def max_num_seqs(self) -> int: ...

    @property
    def engine_id(self) -> int: ...

    def listen(self, callbacks: EngineCallbacks) -> None:
        """Deliver outputs on the running event loop from now on."""

    def send(self, commands: EngineCommands) -> None:
        """Never blocks."""

    def close(self) -> None:
        """Safe from any thread, and more than once. It is reported as a loss."""


class EngineClient:
    """One engine over one socket. It moves to a new event loop once the last one has stopped."""

    def __init__(self, connection: socket.socket, freeze_seconds: float | None = None) -> None:
        """Blocks until the handshake. After it, `freeze_seconds` of silence count as a loss."""
        self._freeze_seconds = freeze_seconds
        self._silent_ticks = 0
        self._tick_timer: asyncio.TimerHandle | None = None
        self._socket = connection
        self._reader = wire.MessageReader(connection)
        self._unsent = bytearray()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._callbacks: EngineCallbacks | None = None
        handshake = _read_handshake(self._reader)
        connection.setblocking(False)
        self.cache_tokens = handshake.cache_tokens
        self.max_length = handshake.max_length
        self.first_sequence_id = handshake.first_sequence_id
        self.max_num_seqs = handshake.max_num_seqs
        self.engine_id = handshake.engine_id
        self.backend = handshake.backend
        self.arithmetic = handshake.arithmetic
        self.is_up = True
        self.has_frozen = False

    def listen(self, callbacks: EngineCallbacks) -> None:
        loop = asyncio.get_running_loop()
        self._callbacks = callbacks
        if loop is self._loop or not self.is_up:
            return
        if self._loop and self._loop.is_running():
            raise RuntimeError("this engine is in use by another thread's event loop")
        self._leave_loop()
        self._loop = loop
        loop.add_reader(self._socket.fileno(), self._read)
        self._write()
        self._silent_ticks = 0
        self._tick()

    def send(self, commands: EngineCommands) -> None:
        if self.is_up:
            was_empty = not self._unsent
            self._unsent += wire.encode(commands)
            if was_empty:
                self._write()

    def close(self) -> None:
        if self._loop and self._loop.is_running() and self._loop is not _running_loop():
            self._loop.call_soon_threadsafe(self._disconnect)
        else:
            self._disconnect()

    def _tick(self) -> None:
        """Ticks are counted, not time, so that a pause of this process is not the engine's."""
        if self._loop is None or self._freeze_seconds is None:
            return
        if self._silent_ticks * _TICK_SECONDS > self._freeze_seconds:
            logger.error("The engine has made no progress for %g s.", self._freeze_seconds)
            self.has_frozen = True
            self._disconnect()
        else:
            self._silent_ticks += 1
            self._tick_timer = self._loop.call_later(_TICK_SECONDS, self._tick)

    def _read(self) -> None:
        self._silent_ticks = 0
        try:
            self._reader.fill(wait=False)
        except OSError:
            self._disconnect()
        while self._callbacks and self.is_up and (step := self._reader.take(StepOutputs)):
            self._callbacks.on_outputs(step)

    def _write(self) -> None:
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # The reader reports the loss, after what came before.
        if self._loop and not self._loop.is_closed():
            if self._unsent:
                self._loop.add_writer(self._socket.fileno(), self._write)
            else:
                self._loop.remove_writer(self._socket.fileno())

    def _disconnect(self) -> None:
        if not self.is_up:
            return
        self.is_up = False
        self._leave_loop()
        self._socket.close()
        if self._callbacks:
            self._callbacks.on_loss()

    def _leave_loop(self) -> None:
        if self._tick_timer:
            self._tick_timer.cancel()
        if self._loop and not self._loop.is_closed():
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())


def _read_handshake(reader: wire.MessageReader) -> Handshake:
    fields = reader.wait_for(list[Any])
    if fields[:1] != [PROTOCOL_VERSION]:
        raise StartupError("the engine runs another version of Tailrace, whose messages differ")
    return msgspec.convert(fields, Handshake)


def _running_loop() -> asyncio.AbstractEventLoop | None:
    with contextlib.suppress(RuntimeError):
        return asyncio.get_running_loop()
    return None
