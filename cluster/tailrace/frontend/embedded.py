"""An engine in child processes, one for each rank, for use without Ray."""

import contextlib
import os
import selectors
import signal
import socket
import subprocess
import sys

from tailrace.config import checkpoint
from tailrace.config.engine_args import AsyncEngineArgs
from tailrace.config.retry import retry_transient
from tailrace.dispatch.engine_client import EngineClient
from tailrace.errors import StartupError
from tailrace.frontend.core import FrontEnd
from tailrace.frontend.stall_detector import StallDetector
from tailrace.inputs.tokenizer import Tokenizer
from tailrace_workers.protocol import wire
from tailrace_workers.protocol.config import EngineConfig, TransientStartupError
from tailrace_workers.protocol.placement import Placement, Rendezvous, open_rendezvous
from tailrace_workers.protocol.start_progress import StartFailure, StartStatus

_STDERR = 2
_CHECK_SECONDS = 0.5
_LOOPBACK = "127.0.0.1"


class _RankProcess:
    def __init__(self, *also_inherited: socket.socket) -> None:
        self.connection, inherited = socket.socketpair()
        self.status_socket, inherited_status = socket.socketpair()
        self._status_reader = wire.MessageReader(self.status_socket)
        descriptors = [each.fileno() for each in (inherited, inherited_status, *also_inherited)]
        # Not multiprocessing: `spawn` reruns a script that has no main guard, and `fork` is unsafe
        # after CUDA or OpenMP. -P keeps the caller's own modules from shadowing ours.
        with inherited, inherited_status:
            self._process = subprocess.Popen(
                [sys.executable, "-Pm", "tailrace_workers", *map(str, [os.getpid(), *descriptors])],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,
                # Ctrl-C, or a notebook's interrupt, should end a request and not the engine.
                start_new_session=True,
            )

    def configure(self, config: EngineConfig, rank: int, rendezvous: Rendezvous) -> None:
        placement = Placement(
            rank,
            rendezvous,
            _LOOPBACK,
            gpu=rank,
            local_ranks=config.ranks,
            local_group_ranks=config.ranks,
        )
        with contextlib.suppress(ConnectionError):  # Its death is reported with all others.
            self.connection.sendall(wire.encode((config, placement)))

    def read_status(self) -> StartStatus | None:
        """The latest, if any is new. Raises the StartupError of a rank that failed or died."""
        status = None
        try:
            while self._status_reader.fill(wait=False):
                while report := self._status_reader.take(tuple[StartStatus, StartFailure | None]):
                    status, failure = report
                    if failure:
                        kind = TransientStartupError if failure.is_transient else StartupError
                        raise kind(failure.message)
        except ConnectionError:
            raise self.exit_error() from None
        return status

    def exit_error(self) -> StartupError:
        status = self._process.wait()
        hint = "is memory short?" if status == -signal.SIGKILL else "its log has the cause"
        return StartupError(
            f"the engine's process ended with status {status} while it started; {hint}"
        )

    def kill(self) -> None:
        self._process.kill()  # It has nothing to save.
        self._process.wait()


class _ChildEngineClient(EngineClient):
    def __init__(
        self, leader: _RankProcess, followers: list[_RankProcess], freeze_seconds: float
    ) -> None:
        super().__init__(leader.connection, freeze_seconds)
        self._children = [leader, *followers]

    def close(self) -> None:
        super().close()
        for child in self._children:
            child.kill()


def start(args: AsyncEngineArgs) -> FrontEnd:
    """Blocks until the engine is ready."""
    return retry_transient(lambda: _start_once(args), args.startup_stall_timeout_s)


def _start_once(args: AsyncEngineArgs) -> FrontEnd:
    listener, rendezvous = open_rendezvous(_LOOPBACK)
    with listener:
        leader = _RankProcess(listener)
    followers: list[_RankProcess] = []
    try:
        resolved = checkpoint.resolve(args)
        config = resolved.engine
        leader.configure(config, config.leader_rank, rendezvous)
        for rank in sorted(set(range(config.ranks)) - {config.leader_rank}):
            followers.append(_RankProcess())
            followers[-1].configure(config, rank, rendezvous)
        tokenizer = Tokenizer.of(resolved)
        ranks = [*followers[: config.leader_rank], leader, *followers[config.leader_rank :]]
        _await_handshake(leader, ranks, args.startup_stall_timeout_s)
        try:
            return FrontEnd(
                resolved, tokenizer, _ChildEngineClient(leader, followers, args.freeze_timeout_s)
            )
        except ConnectionError:
            raise leader.exit_error() from None
    except BaseException:
        for child in (leader, *followers):
            child.kill()
        leader.connection.close()
        raise
    finally:
        for follower in followers:
            follower.connection.close()
        for child in (leader, *followers):
            child.status_socket.close()


def _await_handshake(leader: _RankProcess, ranks: list[_RankProcess], timeout_s: float) -> None:
    detector = StallDetector(len(ranks), timeout_s)
    with selectors.DefaultSelector() as selector:
        for source in (leader.connection, *(child.status_socket for child in ranks)):
            selector.register(source, selectors.EVENT_READ)
        while True:
            readable = [key.fileobj for key, _ in selector.select(_CHECK_SECONDS)]
            for rank, child in enumerate(ranks):
                if status := child.read_status():
                    detector.record(rank, status)
            if leader.connection in readable:
                return
            detector.check()
