"""A leader's end of its connection to one front end."""

import contextlib
import socket
import threading
from collections import deque
from collections.abc import Iterator
from itertools import compress
from typing import NamedTuple

import msgspec

from tailrace_workers.protocol import wire
from tailrace_workers.protocol.messages import PlainOutputs, SchedulerStats, StepOutputs

# 512 KiB. Streams wait while prompts are decoded and checked, and one call may bring hundreds.
_READS_PER_STEP = 8


class RawCommands(NamedTuple):
    """`EngineCommands`, in which a malformed request does not spoil the others."""

    add_requests: list[msgspec.Raw]
    aborts: list[int]


class FrontEndConnection:
    """Knows which of the engine's sequences are this front end's, and sends it only those."""

    def __init__(self, connection: socket.socket, sequence_ids: range) -> None:
        self.socket = connection
        self.sequence_ids = sequence_ids
        """Those that it may use."""
        self.sender = Sender(connection)
        self.open_ids: set[int] = set()
        """Its sequences that have not ended."""
        self.live_ids: set[int] = set()
        """Those of them that are not in the background."""
        self._admitted_ids: set[int] = set()
        self._reader = wire.MessageReader(connection)
        self._last_stats = SchedulerStats()

    def receive(self) -> Iterator[RawCommands]:
        """A step's worth of the commands that have arrived. Raises OSError once it has left."""
        for _ in range(_READS_PER_STEP):
            if not self._reader.fill(wait=False):
                break
        while commands := self._reader.take(RawCommands):
            yield commands

    def forget(self, sequence_id: int) -> None:
        self.open_ids.discard(sequence_id)
        self.live_ids.discard(sequence_id)
        self._admitted_ids.discard(sequence_id)

    def send_step(self, step: StepOutputs, all_live: int | None) -> None:
        """`all_live` counts the live sequences of all front ends, and is None if this is alone."""
        open_ids = self.open_ids
        admitted = tuple(filter(open_ids.__contains__, step.admitted))
        self._admitted_ids.update(admitted)
        plain = self._own_outputs(step.plain_outputs)
        full = [output for output in step.full_outputs if output.sequence_id in open_ids]
        for output in full:
            if output.finish_reason or output.failure:
                self.forget(output.sequence_id)
        stats, last = self._own_stats(step.stats, all_live), self._last_stats
        has_news = (
            plain.sequence_ids or full or admitted or step.computed_tokens or step.preemptions
        )
        # What only the others change can wait for a heartbeat.
        has_moved = (stats.running, stats.waiting) != (last.running, last.waiting)
        if has_news or has_moved or (all_live is None and stats != last):
            self._last_stats = stats
            self.sender.send(
                step._replace(
                    full_outputs=full, plain_outputs=plain, admitted=admitted, stats=stats
                )
            )

    def send_heartbeat(self, stats: SchedulerStats, all_live: int | None) -> None:
        if not self.sender.backlog_bytes:  # Else they would pile up while nobody reads.
            self._last_stats = self._own_stats(stats, all_live)
            self.sender.send(StepOutputs([], self._last_stats))

    def _own_outputs(self, outputs: PlainOutputs) -> PlainOutputs:
        if self.open_ids.issuperset(outputs.sequence_ids):
            return outputs
        is_own = list(map(self.open_ids.__contains__, outputs.sequence_ids))
        return PlainOutputs._make(list(compress(column, is_own)) for column in outputs)

    def _own_stats(self, stats: SchedulerStats, all_live: int | None) -> SchedulerStats:
        """Steps do not say which sequences they preempt, so those may still count as running."""
        if all_live is None:
            return stats
        running = min(len(self._admitted_ids), stats.running)
        return stats._replace(
            running=running,
            waiting=len(self.open_ids) - running,
            others_running=stats.running - running,
            others_live=max(all_live - len(self.live_ids), 0),
        )


class Sender:
    """Never blocks: what the socket does not take at once is left to a thread."""

    def __init__(self, connection: socket.socket) -> None:
        self.backlog_bytes = 0
        self._socket = connection
        self._backlog: deque[bytes] = deque()
        self._changed = threading.Condition()
        self._is_closed = False
        self._thread = threading.Thread(target=self._send_backlog, name="sender", daemon=True)
        self._thread.start()

    def send(self, message: object) -> None:
        data = wire.encode(message)
        with self._changed:
            if self._is_closed:
                return
            if not self._backlog:
                with contextlib.suppress(OSError):  # If it is a lasting one, the thread meets it.
                    data = data[self._socket.send(data, socket.MSG_DONTWAIT) :]
            if data:
                self._backlog.append(data)
                self.backlog_bytes += len(data)
                self._changed.notify()

    def close(self) -> None:
        """Drops the backlog, and closes the socket."""
        self._shut_down()
        self._thread.join()
        self._socket.close()

    def _send_backlog(self) -> None:
        with contextlib.suppress(OSError):
            while data := self._wait_for_backlog():
                self._socket.sendall(data)
                with self._changed:
                    self.backlog_bytes -= len(self._backlog.popleft())
        self._shut_down()  # The socket's reader then sees its end.

    def _wait_for_backlog(self) -> bytes | None:
        with self._changed:
            self._changed.wait_for(lambda: self._backlog or self._is_closed)
            return None if self._is_closed else self._backlog[0]

    def _shut_down(self) -> None:
        with self._changed, contextlib.suppress(OSError):
            self._is_closed = True
            self._changed.notify()
            self._socket.shutdown(socket.SHUT_RDWR)
