"""Logs the compilation of kernels. A start that finds them all in the cache logs nothing."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 5


@contextmanager
def logged_compiles(backend: str, on_compiled: Callable[[], None], quiet: bool) -> Iterator[None]:
    level = logging.DEBUG if quiet else logging.INFO
    began = logged = time.monotonic()
    count = 0

    def note_function() -> None:
        nonlocal count, logged
        on_compiled()
        count += 1
        if count == 1:
            logger.log(level, "Compiling the %s kernels. Later starts reuse them.", backend)
        elif time.monotonic() - logged >= _SECONDS_BETWEEN_LINES:
            logger.log(level, "Compiling: %d functions so far.", count)
        else:
            return
        logged = time.monotonic()

    with _listening(backend, note_function):
        yield
    if count:
        logger.log(level, "Compiled %d functions in %.0f s.", count, time.monotonic() - began)


def _listening(backend: str, on_compiled: Callable[[], None]) -> AbstractContextManager[object]:
    if backend == "cpu":
        return _listening_to_numba(on_compiled)
    if backend == "triton" and find_spec("triton"):
        return _listening_to_triton(on_compiled)
    return nullcontext()


@contextmanager
def _listening_to_numba(on_compiled: Callable[[], None]) -> Iterator[None]:
    from numba.core import event

    class Listener(event.Listener):
        def on_start(self, _: object) -> None:
            pass

        def on_end(self, _: object) -> None:
            on_compiled()

    with event.install_listener("numba:compile", Listener()):  # It follows a miss of the cache.
        yield


@contextmanager
def _listening_to_triton(on_compiled: Callable[[], None]) -> Iterator[None]:
    from triton import knobs

    def listener(*, cache_hit: bool, **_: Any) -> None:
        if not cache_hit:
            on_compiled()

    previous, knobs.compilation.listener = knobs.compilation.listener, listener
    try:
        yield
    finally:
        knobs.compilation.listener = previous
