"""Runs one job of the Batches API, from validation to its final status."""

import asyncio
import contextlib
import functools
import logging
import os
import sqlite3
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from tailrace.batch.disk import DiskThread, Incremental
from tailrace.batch.errors import BatchError, InputError, UnwritableError
from tailrace.batch.files.input_file import InputFile, RowError
from tailrace.batch.files.output_file import OutputFile
from tailrace.batch.files.rows import Progress
from tailrace.batch.jobs.client import BackgroundClient
from tailrace.batch.jobs.objects import FILE_PREFIX, Counts, File, Job, Status, new_id, now
from tailrace.batch.jobs.store import Store
from tailrace.batch.run.metrics import RunMetrics
from tailrace.batch.run.runner import BatchRun, Send

logger = logging.getLogger(__name__)

MAX_REQUESTS = 2_000_000
JOBS_AT_ONCE = 4
_INITIAL_BACKOFF_SECONDS = 1.0
_MAX_BACKOFF_SECONDS = 60.0
_DISK_ERRORS = (OSError, sqlite3.Error, UnwritableError)


@dataclass(frozen=True)
class JobResources:
    """What all jobs share."""

    store: Store
    store_thread: DiskThread
    client: BackgroundClient
    metrics: RunMetrics
    served_names: Sequence[str]
    running: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(JOBS_AT_ONCE))
    stopping: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(JOBS_AT_ONCE))
    """For cancelled and expired jobs, which must not wait for running ones to end."""


class _NoValidLineError(BatchError):
    def __init__(self, errors: list[tuple[int, RowError]]) -> None:
        self.errors = [error._asdict() | {"line": line} for line, error in errors]


class JobRunner:
    """Runs one job. After a kill at any step, the store's next owner resumes what is stored.

    A new status is stored before it takes effect.
    """

    def __init__(self, job: Job, shared: JobResources) -> None:
        self._job = self._saved = job
        self._shared = shared
        self._progress: Progress | None = None
        self._deadline: asyncio.Timeout | None = None
        self._saving = asyncio.Lock()

    @property
    def job(self) -> Job:
        """The job, with its current counts and usage."""
        if not (progress := self._progress):
            return self._job
        usage = {
            "input_tokens": progress.input_tokens,
            "input_tokens_details": {"cached_tokens": progress.cached_tokens},
            "output_tokens": progress.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": progress.input_tokens + progress.output_tokens,
        }
        counts = Counts(total=progress.total, completed=progress.completed, failed=progress.failed)
        return msgspec.structs.replace(self._job, request_counts=counts, usage=usage)

    async def run(self) -> None:
        """Runs the job to a final status. It retries after disk errors, without a limit."""
        backoff = _INITIAL_BACKOFF_SECONDS
        while True:
            try:
                return await self._run_or_fail()
            except _DISK_ERRORS as error:
                logger.warning("Batch %s waits for its disk: %s.", self._job.id, error)
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)

    async def cancel(self) -> Job:
        has_moved = await self._move("cancelling", only_from=("validating", "in_progress"))
        if has_moved and self._deadline and not self._deadline.expired():
            self._deadline.reschedule(0)
        return self.job

    async def save(self) -> None:
        """Stores the current counts and usage."""
        async with self._saving:
            if (job := self.job) != self._saved:
                await self._store(job)

    async def _run_or_fail(self) -> None:
        try:
            if self._job.status == "cancelling" or not await self._complete_in_time():
                await self._finish_early()
            return
        except _NoValidLineError as error:
            errors = error.errors
        except InputError as error:
            errors = [_error("invalid_file", f"the input file {error}")]
        except _DISK_ERRORS:
            raise
        except Exception:
            logger.exception("Batch %s failed.", self._job.id)
            errors = [_error("server_error", "the job failed; the server's log has the cause")]
        await self._end("failed", errors={"object": "list", "data": errors})

    async def _complete_in_time(self) -> bool:
        """Returns False if the job expires, or is cancelled, which moves its deadline to now."""
        shared = self._shared
        is_finalizing = self._job.status == "finalizing"
        deadline = asyncio.timeout(None if is_finalizing else self._job.expires_at - time.time())
        try:
            async with deadline as self._deadline:
                if self._job.model not in shared.served_names and not is_finalizing:
                    logger.warning("Batch %s waits for %r.", self._job.id, self._job.model)
                    await asyncio.Future()
                async with shared.running, self._open_run() as run:
                    await self._move("in_progress", only_from=("validating",))
                    await self._execute(run, shared.client.send)
                    deadline.reschedule(None)
                    await self._move("finalizing", only_from=("in_progress",))
                    if self._job.status == "cancelling":
                        return False
                    await self._publish(run, "completed")
                    return True
        except TimeoutError:
            if not deadline.expired():
                raise
            return False
        finally:
            self._deadline = None

    async def _finish_early(self) -> None:
        """Publishes what a cancelled or expired job has done."""
        if self._job.status == "cancelling" and not self._job.in_progress_at:
            await self._end("cancelled")
            return
        async with self._shared.stopping, self._open_run() as run:
            if self._job.status != "cancelling":
                await self._execute(run, _expired)
            await self._publish(run, "cancelled" if self._job.status == "cancelling" else "expired")

    async def _execute(self, run: BatchRun, send: Send) -> None:
        shared = self._shared
        await run.execute(send, self._job.model, shared.client.max_concurrency, shared.metrics)

    @contextlib.asynccontextmanager
    async def _open_run(self) -> AsyncIterator[BatchRun]:
        job = self._job
        store = self._shared.store
        source = InputFile(
            store.content_path(job.input_file_id),
            urls=[job.endpoint],
            max_requests=MAX_REQUESTS,
            http_limits=job.http_limits,
        )
        run = BatchRun(source, OutputFile(store.results_path(job.id)))
        try:
            await run.scan_input()
            if source.bad_lines == len(source.keys):
                raise _NoValidLineError(source.first_errors)
            await run.lock_output()
            await run.resume(job.model)
            self._progress = run.progress
            self._shared.metrics.track(run.progress)
            yield run
        finally:
            self._shared.metrics.untrack(run.progress)
            await run.close()

    async def _publish(self, run: BatchRun, status: Status) -> None:
        """Splits the rows into an output file and an error file, and ends the job with them."""
        counts = {"output": run.progress.completed, "error": run.progress.failed}
        ids = {kind: new_id(FILE_PREFIX) for kind, count in counts.items() if count}
        try:
            files = [
                await run.disk.run_incrementally(self._stage(run, kind, file_id))
                for kind, file_id in ids.items()
            ]
            fields = {f"{kind}_file_id": file_id for kind, file_id in ids.items()}
            await self._end(status, files, **fields)
        except _DISK_ERRORS:
            for file_id in ids.values():
                path = self._shared.store.staging_path(file_id)
                await run.disk.call(functools.partial(path.unlink, missing_ok=True))
            raise

    def _stage(self, run: BatchRun, kind: str, file_id: str) -> Incremental[File]:
        with self._shared.store.staging_path(file_id).open("xb") as writer:
            for line, has_failed in run.output.in_order():
                if has_failed == (kind == "error"):
                    writer.write(line)
                yield
            writer.flush()
            os.fsync(writer.fileno())
            size = writer.tell()
        created = now()
        lifetime = self._job.output_lifetime
        return File(
            id=file_id,
            bytes=size,
            created_at=created,
            expires_at=created + lifetime if lifetime else None,
            filename=f"{self._job.id}_{kind}.jsonl",
            purpose="batch_output",
        )

    async def _move(self, status: Status, only_from: Sequence[Status]) -> bool:
        async with self._saving:
            if self._job.status not in only_from:
                return False
            await self._store(self.job.moved_to(status))
            return True

    async def _end(self, status: Status, files: Sequence[File] = (), **fields: object) -> None:
        async with self._saving:
            await self._store(self.job.moved_to(status, **fields), files)
        logger.info("Batch %s has ended: %s.", self._job.id, status)

    async def _store(self, job: Job, files: Sequence[File] = ()) -> None:
        await self._shared.store_thread.call(self._shared.store.update_job, job, files)
        self._job = self._saved = job


async def _expired(url: str, body: dict[str, Any]) -> RowError:
    """Stands in for the client once a job has expired, so that each request left gets a row."""
    return RowError("batch_expired", "the completion window ended before this request was done")


def _error(code: str, message: str) -> dict[str, Any]:
    return {"code": code, "message": message, "param": None, "line": None}
