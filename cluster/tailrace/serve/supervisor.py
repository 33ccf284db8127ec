"""Runs a server in a session of its own, so that signals reach none of its processes directly."""

import contextlib
import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait

import psutil

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1
_ECHO_SECONDS = 0.3  # A launcher such as `uv run` repeats the signal that its group got.


def supervise(server: Callable[[], None]) -> int:
    """Returns the exit status, once no process of the server is left.

    The first SIGINT, SIGTERM or SIGHUP raises KeyboardInterrupt in `server`, except within
    `nothing_to_drain`. The second kills it, as does the death of this process.
    """
    signals = {signal.SIGINT, signal.SIGTERM}
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under `nohup`.
        signals.add(signal.SIGHUP)
    child = multiprocessing.get_context("fork").Process(target=_run, args=(server, signals))
    first_signal: float | None = None

    def on_signal(*_: object) -> None:
        nonlocal first_signal
        assert child.pid
        if first_signal is None:
            first_signal = time.monotonic()
            with contextlib.suppress(ProcessLookupError):
                os.kill(child.pid, signal.SIGINT)
        elif time.monotonic() - first_signal > _ECHO_SECONDS:
            child.kill()

    signal.pthread_sigmask(signal.SIG_BLOCK, signals)  # Until both processes have their handlers.
    child.start()
    for number in signals:
        signal.signal(number, on_signal)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
    child.join()
    assert child.pid and child.exitcode is not None
    _kill_others_in_session(child.pid)
    if child.exitcode == -signal.SIGINT:  # It was in `nothing_to_drain`.
        return 0
    return child.exitcode if child.exitcode >= 0 else 128 - child.exitcode


@contextlib.contextmanager
def nothing_to_drain() -> Iterator[None]:
    """In here, the first signal ends the server, with status 0.

    A KeyboardInterrupt would wait for Ray's calls into C++, and for the threads of a download.
    """
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def _run(server: Callable[[], None], signals: set[signal.Signals]) -> None:
    os.setsid()
    threading.Thread(target=_die_with_supervisor, daemon=True).start()
    threading.Thread(target=_die_with_raylet, daemon=True).start()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
        server()


def _die_with_supervisor() -> None:
    supervisor = multiprocessing.parent_process()
    assert supervisor
    wait([supervisor.sentinel])
    _kill_others_in_session(os.getpid())
    os._exit(1)


def _die_with_raylet() -> None:
    """Ray never restarts it, and leaves the driver running, which would answer 503 for ever."""
    while not (raylets := _own_raylets()):
        time.sleep(_POLL_SECONDS)
    while _runs_in(os.getpid(), raylets[0]):
        time.sleep(_POLL_SECONDS)
    logger.error("Ray's raylet has died, so Tailrace ends.")
    os._exit(1)


def _own_raylets() -> list[int]:
    with contextlib.suppress(psutil.Error):
        return [child.pid for child in psutil.Process().children() if child.name() == "raylet"]
    return []


def _kill_others_in_session(session: int) -> None:
    """Ray's own clean-up takes seconds, and leaves its agents for a minute if it is interrupted."""
    while members := [pid for pid in psutil.pids() if _runs_in(session, pid)]:
        for pid in members:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)


def _runs_in(session: int, pid: int) -> bool:
    with contextlib.suppress(OSError, psutil.Error):
        is_member = pid != os.getpid() and os.getsid(pid) == session
        return is_member and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
