"""A front end on an event loop of its own, for callers that block."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from tailrace.errors import EngineDeadError
from tailrace.frontend.core import FrontEnd

Result = TypeVar("Result")


class LoopThread:
    """It works inside a notebook's loop, and collects tokens while the caller is busy."""

    def __init__(self, front_end: FrontEnd) -> None:
        self._front_end = front_end
        self._process_id = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._lock = threading.RLock()
        self._is_stopped = False
        threading.Thread(target=self._run, name="tailrace", daemon=True).start()

    def wait(self, work: Coroutine[Any, Any, Result]) -> Result:
        if os.getpid() != self._process_id:
            work.close()
            raise RuntimeError(
                "an LLM does not survive a fork: make it in the process that uses it"
            )
        with self._lock:
            if self._is_stopped:
                work.close()
                raise EngineDeadError("the engine was shut down")
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, this aborts the requests.

    def call_soon(self, callback: Callable[[], None]) -> None:
        """Does nothing once it is stopped."""
        with self._lock:
            if not self._is_stopped:
                self._loop.call_soon_threadsafe(callback)

    def stop(self) -> None:
        with self._lock:
            if not self._is_stopped:
                self._is_stopped = True
                self._front_end.shutdown()
                self._loop.call_soon_threadsafe(self._loop.stop)

    def _run(self) -> None:
        self._loop.run_forever()
        # Callers in other threads still wait for their last outputs.
        if pending := asyncio.all_tasks(self._loop):
            self._loop.run_until_complete(asyncio.wait(pending))
        self._loop.close()
