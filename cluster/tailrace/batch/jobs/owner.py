"""Takes the store's lock when it is free, and runs the store's unfinished jobs."""

import asyncio
import contextlib
import itertools
import logging
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from starlette.exceptions import HTTPException

from tailrace.batch.disk import T
from tailrace.batch.errors import BatchError, StoreLockedError
from tailrace.batch.jobs.job_runner import JobResources, JobRunner
from tailrace.batch.jobs.objects import Job, Status

logger = logging.getLogger(__name__)

_TICK_SECONDS = 1
_TICKS_BETWEEN_SWEEPS = 60
LOCK_POLL_SECONDS = 0.05
# A closing owner waits for its uploads, and its successor's calls must outwait that.
_UPLOAD_GRACE_SECONDS = 5
LOCK_WAIT_SECONDS = 15


class StoreOwner:
    """The routes' access to the store and its jobs. An unusable store gives a 503 with a cause."""

    def __init__(self, shared: JobResources, on_open: Callable[[], None] | None = None) -> None:
        self._on_open = on_open
        self.store = shared.store
        self._shared = shared
        self._runners: dict[str, JobRunner] = {}
        self._loops: set[asyncio.Future[Any]] = set()
        """The jobs and the maintenance, which closing cancels."""
        self._changes: set[asyncio.Future[Any]] = set()
        self._uploads: set[asyncio.Future[Any]] = set()
        self._finished = Counter[str]()
        self._opening = asyncio.Lock()
        self._closing: asyncio.Task[None] | None = None
        self._is_owner = self._is_closed = False

    def start(self) -> None:
        if not self._closing:
            _track(self._loops, asyncio.create_task(self._maintenance_loop()))

    async def close(self) -> None:
        """Every call returns once the store is free. Closing goes on if a call is cancelled."""
        self._closing = self._closing or asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    async def open(self, create: bool = False) -> bool:
        """Opens the store and resumes its jobs. Without `create`, returns False if it is absent.

        It waits a while for another owner to let go, as the old server of a redeploy soon does.
        """
        deadline = time.monotonic() + LOCK_WAIT_SECONDS
        with self.errors_as_503():
            while time.monotonic() < deadline:
                with contextlib.suppress(StoreLockedError):
                    return await self._try_open(create)
                await asyncio.sleep(LOCK_POLL_SECONDS)
            return await self._try_open(create)

    async def is_owned_elsewhere(self, create: bool) -> bool:
        """If the store is free, this takes it, unless it has let go for good."""
        if self._is_closed and self._closing:
            await asyncio.shield(self._closing)
            return True
        with self.errors_as_503():
            try:
                await self._try_open(create)
            except StoreLockedError:
                return True
        return False

    def locked_error(self) -> HTTPException:
        cause = "this server is stopping" if self._is_closed else "another server owns its data_dir"
        return HTTPException(503, cause, {"Retry-After": "1"})

    async def call(self, function: Callable[..., T], *arguments: object) -> T:
        """Runs a blocking call on the store's thread."""
        with self.errors_as_503():
            return await self._call(function, *arguments)

    @contextlib.contextmanager
    def uploading(self) -> Iterator[None]:
        """Closing gives the block a few seconds to finish."""
        ended: asyncio.Future[None] = asyncio.Future()
        _track(self._uploads, ended)
        try:
            with self.errors_as_503():
                yield
        finally:
            ended.set_result(None)

    @contextlib.contextmanager
    def errors_as_503(self) -> Iterator[None]:
        try:
            yield
        except (BatchError, OSError, sqlite3.Error) as error:
            message = f"files and batches cannot use the server's data_dir: {_cause(error)}"
            raise HTTPException(503, message, {"Retry-After": "1"}) from None

    async def submit(self, job: Job) -> bool:
        """Returns False if the job's input file does not exist."""

        async def add_and_launch() -> bool:
            if is_added := await self._call(self.store.add_job, job):
                self._launch(job)
            return is_added

        return await self._change(add_and_launch)

    async def cancel(self, job: Job) -> Job:
        if runner := self._runners.get(job.id):
            return await self._change(runner.cancel)
        return await self.call(self.store.job, job.id) or job

    def live(self, stored: Job) -> Job:
        """The job with its current progress, which the store has only as of the last save."""
        runner = self._runners.get(stored.id)
        return runner.job if runner else stored

    def count(self, status: Status) -> float:
        runners = self._runners.copy().values()  # Another thread may be the one that scrapes.
        return self._finished[status] + [runner.job.status for runner in runners].count(status)

    async def _call(self, function: Callable[..., T], *arguments: object) -> T:
        self._refuse_if_closed()
        return await self._shared.store_thread.call(function, *arguments)

    async def _change(self, change: Callable[[], Coroutine[None, None, T]]) -> T:
        """What is stored must take effect, even if the client hangs up or the server stops."""
        self._refuse_if_closed()
        task = asyncio.create_task(change())
        _track(self._changes, task)
        with self.errors_as_503():
            return await asyncio.shield(task)

    def _refuse_if_closed(self) -> None:
        if self._is_closed:
            raise HTTPException(503, "this server is stopping", {"Retry-After": "1"})

    async def _try_open(self, create: bool) -> bool:
        async with self._opening:
            if not self._is_owner:
                await self._call(self.store.open, create)
                if self.store.is_open:
                    await self._resume_jobs()
        return self._is_owner

    async def _resume_jobs(self) -> None:
        counts = await self._call(self.store.count_jobs)
        jobs = await self._call(self.store.unfinished_jobs)
        self._finished = counts - Counter(job.status for job in jobs)
        self._is_owner = True
        if self._on_open:
            self._on_open()
        for job in jobs:
            logger.info("Going on with batch %s.", job.id)
            self._launch(job)

    def _launch(self, job: Job) -> None:
        async def run_job() -> None:
            await runner.run()
            del self._runners[job.id]
            self._finished[runner.job.status] += 1

        runner = self._runners[job.id] = JobRunner(job, self._shared)
        if not self._closing:  # Otherwise the next owner runs it.
            _track(self._loops, asyncio.create_task(run_job()))

    async def _close(self) -> None:
        try:
            for loop in self._loops:
                loop.cancel()
            await asyncio.gather(*self._loops, return_exceptions=True)
            if self._uploads:
                await asyncio.wait(self._uploads, timeout=_UPLOAD_GRACE_SECONDS)
            self._is_closed = True
            await asyncio.gather(*self._changes, return_exceptions=True)
            saves = [runner.save() for runner in self._runners.values()]
            await asyncio.gather(*saves, return_exceptions=True)
        finally:
            self._is_closed = True
            self._runners.clear()
            self._finished.clear()
            await self._shared.store_thread.close(self.store.close)

    async def _maintenance_loop(self) -> None:
        """Tries to open the store until it can, then saves progress and deletes expired files."""
        last_cause = None
        for tick in itertools.count():
            try:
                if await self._try_open(create=False):
                    for runner in list(self._runners.values()):
                        await runner.save()
                    if tick % _TICKS_BETWEEN_SWEEPS == 0:
                        await self._call(self.store.sweep)
                last_cause = None
            except Exception as error:
                if (cause := _cause(error)) != last_cause:
                    # Another owner is no fault: all routers but one have that.
                    level = (
                        logging.DEBUG if isinstance(error, StoreLockedError) else logging.WARNING
                    )
                    logger.log(
                        level, "Files and batches wait for %s: %s.", self.store.folder, cause
                    )
                last_cause = cause
            await asyncio.sleep(_TICK_SECONDS)


def _track(pending: set[asyncio.Future[Any]], future: asyncio.Future[Any]) -> None:
    pending.add(future)
    future.add_done_callback(pending.discard)


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or repr(error)
