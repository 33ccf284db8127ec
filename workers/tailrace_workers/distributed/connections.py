"""The sockets between a leader and its followers: plans go out, and heartbeats come back.

A group lives and dies as a whole, so a process whose socket closes exits. Threads of their own
read the sockets, since the step loop may be inside a collective that will never end.
"""

import contextlib
import hmac
import logging
import os
import queue
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from tailrace_workers.distributed.communicator import host_store, join_store
from tailrace_workers.distributed.parallel_state import ParallelState
from tailrace_workers.protocol import wire
from tailrace_workers.protocol.config import EngineConfig, InterruptedStartupError
from tailrace_workers.protocol.placement import Placement
from tailrace_workers.scheduling.plan import AdapterLoad, AdapterReport, StepPlan

logger = logging.getLogger(__name__)

_HELLO = struct.Struct("!32sI")  # The secret and a rank.
_HANDSHAKE_SECONDS = 5
_CONNECT_SECONDS = 30
_HEARTBEAT_SECONDS = 0.1
_SILENCE_SECONDS = 0.5
_TO_FOLLOWER: Any = StepPlan | AdapterLoad
_TO_LEADER: Any = int | AdapterReport  # A heartbeat is a count.


class _Heartbeat(NamedTuple):
    time: float
    progress: int


class FollowerConnections:
    """The leader's end. Its thread keeps the group open even after a failed start."""

    def __init__(self, config: EngineConfig, placement: Placement, listener: socket.socket) -> None:
        ranks = set(range(config.ranks)) - {placement.rank}
        with listener:
            self._sockets = _accept(listener, placement.rendezvous.secret, ranks)
        self._heartbeats = dict.fromkeys(self._sockets, _Heartbeat(time.monotonic(), progress=0))
        self._reports: dict[int, Callable[[AdapterReport], None]] = {}  # By slot.
        self._store = host_store(placement.rendezvous.host)
        threading.Thread(target=self._watch, name="followers", daemon=True).start()
        self._send(self._store.port)
        self.parallel = ParallelState(config, placement, self._store)

    def broadcast(self, plan: StepPlan) -> None:
        self._send(plan)

    def load_adapter(self, load: AdapterLoad, report: Callable[[AdapterReport], None]) -> None:
        self._reports[load.slot] = report
        self._send(load)

    def progress(self) -> int | None:
        heartbeats = list(self._heartbeats.values())
        silence = time.monotonic() - min(heartbeat.time for heartbeat in heartbeats)
        if silence >= _SILENCE_SECONDS:
            return None
        return sum(heartbeat.progress for heartbeat in heartbeats)

    def _send(self, message: object) -> None:
        """This cannot deadlock: a follower's thread reads on while its step loop waits for us."""
        data = wire.encode(message)
        for rank, connection in self._sockets.items():
            try:
                connection.sendall(data)
            except OSError:
                _exit_on_loss(rank)

    def _watch(self) -> None:
        selector = selectors.DefaultSelector()
        for rank, connection in self._sockets.items():
            selector.register(
                connection, selectors.EVENT_READ, (rank, wire.MessageReader(connection))
            )
        while True:
            for key, _ in selector.select():
                rank, reader = key.data
                try:
                    reader.fill(wait=False)
                except OSError:
                    _exit_on_loss(rank)
                while (message := reader.take(_TO_LEADER)) is not None:
                    if isinstance(message, AdapterReport):
                        self._reports[message.slot](message)
                    else:
                        self._heartbeats[rank] = _Heartbeat(time.monotonic(), message)


class LeaderConnection:
    """A follower's end. Its thread keeps the group open even after a failed start."""

    def __init__(self, config: EngineConfig, placement: Placement) -> None:
        host, port = placement.rendezvous.host, placement.rendezvous.port
        self.plans: queue.SimpleQueue[StepPlan] = queue.SimpleQueue()
        self.adapter_loads: queue.SimpleQueue[AdapterLoad] = queue.SimpleQueue()
        self._send_lock = threading.Lock()
        self.progress: Callable[[], int] = lambda: 0
        try:
            self._socket = _configured(socket.create_connection((host, port), _CONNECT_SECONDS))
            self._socket.sendall(_HELLO.pack(placement.rendezvous.secret, placement.rank))
            self._reader = wire.MessageReader(self._socket)
            store_port = self._reader.wait_for(int)
        except OSError as error:
            raise InterruptedStartupError(
                f"rank {placement.rank} could not join its leader at {host}:{port}: {error}"
            ) from error
        threading.Thread(target=self._watch, name="leader", daemon=True).start()
        self.parallel = ParallelState(config, placement, join_store(host, store_port))

    def send(self, message: int | AdapterReport) -> None:
        """Safe from any thread."""
        with self._send_lock:
            self._socket.sendall(wire.encode(message))

    def _watch(self) -> None:
        try:
            selector = selectors.DefaultSelector()
            selector.register(self._socket, selectors.EVENT_READ)
            due = 0.0
            while True:
                if time.monotonic() >= due:
                    self.send(self.progress())
                    due = time.monotonic() + _HEARTBEAT_SECONDS
                if selector.select(due - time.monotonic()):
                    self._reader.fill(wait=False)
                while message := self._reader.take(_TO_FOLLOWER):
                    if isinstance(message, AdapterLoad):
                        self.adapter_loads.put(message)
                    else:
                        self.plans.put(message)
        except OSError:
            pass  # Whoever launched the leader reports its end.
        except BaseException:
            logger.exception("A plan could not be read.")
        os._exit(1)


def _accept(listener: socket.socket, secret: bytes, ranks: set[int]) -> dict[int, socket.socket]:
    sockets: dict[int, socket.socket] = {}
    while len(sockets) < len(ranks):
        connection, _ = listener.accept()
        hello = b""
        connection.settimeout(_HANDSHAKE_SECONDS)
        with contextlib.suppress(OSError), connection.makefile("rb") as stream:
            hello = stream.read(_HELLO.size)
        offered, rank = _HELLO.unpack(hello.ljust(_HELLO.size, b"\xff"))
        if hmac.compare_digest(offered, secret) and rank in ranks - sockets.keys():
            sockets[rank] = _configured(connection)
        else:
            connection.close()
    return sockets


def _configured(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _exit_on_loss(rank: int) -> NoReturn:
    logger.error("Rank %d is gone, so its group ends.", rank)
    os._exit(1)
