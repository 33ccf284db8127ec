"""A leader's step loop, for any number of front ends."""

import itertools
import logging
import os
import secrets
import select
import socket
import threading
import time
from typing import TYPE_CHECKING, NoReturn

import msgspec

from tailrace_workers.engine.front_end import FrontEndConnection, RawCommands
from tailrace_workers.protocol.messages import (
    BACKGROUND,
    SEQUENCE_IDS_PER_CONNECTION,
    AddChoices,
    EngineCommands,
    Handshake,
)

if TYPE_CHECKING:  # The benchmarks' scripted engine runs without torch.
    from tailrace_workers.engine.core import Engine
    from tailrace_workers.engine.encoder import EncoderEngine

logger = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 0.25
_MAX_BACKLOG_BYTES = 64 << 20
_BACKLOG_POLL_MS = 10


class _RawChoices(msgspec.Struct, array_like=True):
    """The first field of an `AddChoices`, which says whom to tell that the rest is malformed."""

    choices: dict[int, msgspec.Raw]


class StepLoop:
    """A front end that leaves, errs or stops reading loses its own sequences, and no others."""

    def __init__(self, engine: "Engine | EncoderEngine") -> None:
        self.connections: tuple[FrontEndConnection, ...] = ()
        """Replaced whole, so that any thread may read it."""
        self._engine = engine
        self._engine_id = secrets.randbits(32)
        self._first_ids = itertools.count(0, SEQUENCE_IDS_PER_CONNECTION)
        self._connections_lock = threading.Lock()
        self._wake_reader, self._wake_writer = os.pipe()
        self._is_idle = True
        self._last_heartbeat = time.monotonic()
        self._has_ended = threading.Event()
        threading.Thread(target=self._send_heartbeats, name="heartbeat", daemon=True).start()

    @property
    def silent_seconds(self) -> float:
        """How long the group has been neither idle nor advancing."""
        return time.monotonic() - self._last_heartbeat

    def connect(self, connection: socket.socket) -> None:
        """Take a front end's socket over. Safe from any thread, and does not wait for a step."""
        engine = self._engine
        with self._connections_lock:
            first_id = next(self._first_ids)
            sequence_ids = range(first_id, first_id + SEQUENCE_IDS_PER_CONNECTION)
            front_end = FrontEndConnection(connection, sequence_ids)
            handshake = Handshake(
                cache_tokens=engine.cache_tokens,
                backend=engine.backend,
                first_sequence_id=first_id,
                max_num_seqs=engine.max_num_seqs,
                max_length=engine.max_length,
                arithmetic=engine.arithmetic,
                engine_id=self._engine_id,
            )
            front_end.sender.send(handshake)
            self.connections += (front_end,)
        os.write(self._wake_writer, b"\0")

    def run_forever(self) -> NoReturn:
        while True:
            self._iterate()

    def run_until_disconnected(self) -> None:
        try:
            while self.connections or self._engine.has_work:
                self._iterate()
        finally:
            self._has_ended.set()
            os.close(self._wake_reader)
            os.close(self._wake_writer)

    def _iterate(self) -> None:
        if not self._engine.has_work:
            self._wait_for_commands(timeout_ms=None)
        for front_end in self.connections:
            self._receive(front_end)
        connections = self.connections
        is_alone = len(connections) == 1
        for front_end in connections:
            if front_end.sender.backlog_bytes > _MAX_BACKLOG_BYTES:
                if is_alone:  # Nobody else is kept waiting, and a Python caller may pause at will.
                    self._wait_for_commands(_BACKLOG_POLL_MS)
                    return
                logger.warning("A router has stopped reading, so its requests are dropped.")
                self._disconnect(front_end)
        step = self._engine.step()
        all_live = _count_live(connections)
        # Routers add their counters up, so only one is told the figures of the whole step.
        told = next((each for each in connections if each.open_ids), None)
        untold = step._replace(computed_tokens=0, preemptions=0)
        for front_end in connections:
            front_end.send_step(step if front_end is told or is_alone else untold, all_live)

    def _wait_for_commands(self, timeout_ms: int | None) -> None:
        """A new connection also ends the wait."""
        poll = select.poll()
        for source in (self._wake_reader, *(each.socket.fileno() for each in self.connections)):
            poll.register(source, select.POLLIN)
        self._is_idle = True
        readable = dict(poll.poll(timeout_ms))
        self._is_idle = False
        if self._wake_reader in readable:
            os.read(self._wake_reader, 1)

    def _receive(self, front_end: FrontEndConnection) -> None:
        try:
            for commands in front_end.receive():
                self._accept(front_end, commands)
        except OSError:
            self._disconnect(front_end)
        except msgspec.DecodeError as error:
            logger.error("A front end's message is unreadable, so it is dropped: %s.", error)
            self._disconnect(front_end)

    def _accept(self, front_end: FrontEndConnection, commands: RawCommands) -> None:
        add_requests = []
        for raw in commands.add_requests:
            try:
                request = msgspec.msgpack.decode(raw, type=AddChoices)
            except msgspec.ValidationError as error:
                for sequence_id in msgspec.msgpack.decode(raw, type=_RawChoices).choices:
                    _claim(front_end, sequence_id)
                    self._engine.fail(sequence_id, f"the request is malformed: {error}")
            else:
                for sequence_id in request.choices:
                    _claim(front_end, sequence_id)
                if request.priority < BACKGROUND:
                    front_end.live_ids.update(request.choices)
                add_requests.append(request)
        aborts = [each for each in commands.aborts if each in front_end.open_ids]
        for sequence_id in aborts:
            front_end.forget(sequence_id)
        self._engine.accept(EngineCommands(add_requests, aborts))

    def _disconnect(self, front_end: FrontEndConnection) -> None:
        self._engine.accept(EngineCommands(add_requests=[], aborts=list(front_end.open_ids)))
        front_end.sender.close()
        with self._connections_lock:
            self.connections = tuple(each for each in self.connections if each is not front_end)

    def _send_heartbeats(self) -> None:
        """While the group is idle or makes progress. Front ends take silence for a freeze."""
        seen = self._engine.progress()
        while not self._has_ended.wait(_HEARTBEAT_SECONDS):
            progress = self._engine.progress()
            if progress is not None and (self._is_idle or progress != seen):
                seen = progress
                self._last_heartbeat = time.monotonic()
                connections = self.connections
                for front_end in connections:
                    front_end.send_heartbeat(self._engine.stats, _count_live(connections))


def serve(engine: "Engine | EncoderEngine", connection: socket.socket) -> None:
    """Step for as long as one front end stays connected, then drop what it left unfinished."""
    loop = StepLoop(engine)
    loop.connect(connection)
    loop.run_until_disconnected()


def _count_live(connections: tuple[FrontEndConnection, ...]) -> int | None:
    return sum(len(each.live_ids) for each in connections) if len(connections) > 1 else None


def _claim(front_end: FrontEndConnection, sequence_id: int) -> None:
    if sequence_id not in front_end.sequence_ids:
        raise msgspec.ValidationError(f"the sequence id {sequence_id!r} is not its own")
    front_end.open_ids.add(sequence_id)
