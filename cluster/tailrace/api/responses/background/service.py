"""A router's background responses: it runs some, and follows any for its clients."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

import msgspec

from tailrace.api import errors
from tailrace.api.generation import Json
from tailrace.api.responses.background.job import Job, NewJob, failure_progress
from tailrace.api.responses.background.owners import Owners
from tailrace.api.responses.background.tables import JobTables, Page, Progress, SavedJob
from tailrace.api.responses.database import StoreError
from tailrace.api.responses.store import ResponseStore
from tailrace.errors import EngineDeadError, InvalidRequestError, UnknownModelError
from tailrace.frontend.catalog import Catalog
from tailrace.frontend.core import FrontEnd

logger = logging.getLogger(__name__)

_COMMIT_SECONDS = 0.05
_TAKE_OVER_SECONDS = 1
_EVENT_END = b"\n\n"


class BackgroundResponses:
    """One loop commits for all jobs and reads for all clients, so the disk's work stays bounded."""

    def __init__(self, catalog: Catalog, store: ResponseStore) -> None:
        self._catalog = catalog
        self._store = store
        self._owners = Owners(store.database.path.with_name("owners"))
        self._tables = JobTables(store.database, self._owners.own_id)
        self._running: dict[str, tuple[Job, asyncio.Task[None]]] = {}
        self._starting: set[str] = set()
        self._uncommitted: dict[str, Progress] = {}
        self._readers: dict[asyncio.Future[Page], tuple[str, int]] = {}
        self._exchange: asyncio.Task[None] | None = None
        self._takes_over = True
        self._is_closed = False

    async def prepare(self, front_end: FrontEnd, fields: Json) -> NewJob:
        new = await Job.create(front_end, fields, self._store)
        if len(new.record.input) + len(new.saved) > self._store.database.max_bytes:
            raise InvalidRequestError("the input is larger than response_store_bytes", "input")
        return new

    async def start(self, new: NewJob) -> None:
        first = new.job.take_progress()
        assert first
        model = new.job.front_end.checkpoint.served_names[0]

        def add() -> None:
            self._owners.join()
            self._tables.add(new.record, model, new.saved, first)

        self._starting.add(new.record.id)
        try:
            await self._store.call_for_client(add)
        finally:
            self._starting.remove(new.record.id)
        self._run(new.record.id, new.job)

    async def cancel(self, response_id: str) -> None:
        def cancelled(response: bytes) -> bytes:
            return msgspec.json.encode(msgspec.json.decode(response) | {"status": "cancelled"})

        await self._store.call_for_client(lambda: self._tables.end(response_id, cancelled))

    async def follow(self, response_id: str, start: int) -> AsyncIterator[bytes]:
        """Its events from that `sequence_number` on, as they are committed."""
        while not self._is_closed:
            reader = asyncio.Future[Page]()
            self._readers[reader] = response_id, start
            self._keep_exchanging()
            try:
                page = await reader
            finally:
                del self._readers[reader]
            already_sent = page.events.count(_EVENT_END) - (page.end_number - start)
            if events := page.events.split(_EVENT_END, already_sent)[-1]:
                yield events
            if page.is_last:
                return
            start = page.end_number
        raise _stopping_error()

    async def take_over(self) -> None:
        """Resumes the jobs whose router has gone, until this one is stopping."""
        while self._takes_over:
            try:
                await self._take_over_orphans()
            except StoreError as error:
                self._store.report(str(error))
            await asyncio.sleep(_TAKE_OVER_SECONDS)

    def stop_taking_over(self) -> None:
        self._takes_over = False

    async def close(self) -> None:
        """Leaves its jobs to another router, or to the next start."""
        self._is_closed, self._takes_over = True, False
        while self._running:
            response_id, (job, task) = self._running.popitem()
            if not task.cancel() and (progress := job.take_progress()):
                self._uncommitted.setdefault(response_id, progress)
        for reader in self._readers:
            if not reader.done():
                reader.set_exception(_stopping_error())
        if self._exchange:
            await asyncio.wait([self._exchange])
        with contextlib.suppress(StoreError):
            await self._store.call(self._owners.leave)

    def _run(self, response_id: str, job: Job) -> None:
        if not self._is_closed:
            self._running[response_id] = job, asyncio.create_task(job.run())
            self._keep_exchanging()

    def _keep_exchanging(self) -> None:
        if not self._exchange or self._exchange.done():
            self._exchange = asyncio.create_task(self._exchange_while_needed())

    async def _exchange_while_needed(self) -> None:
        while self._running or self._uncommitted or self._readers:
            for step in (self._commit, self._read):
                try:
                    await step()
                except StoreError as error:
                    self._store.report(str(error))
            if self._is_closed:
                return
            await asyncio.sleep(_COMMIT_SECONDS)

    async def _commit(self) -> None:
        """What could not be committed is tried again unchanged, while more waits in its job."""
        jobs = dict(self._running)
        for response_id, (job, _) in jobs.items():
            if response_id not in self._uncommitted and (progress := job.take_progress()):
                self._uncommitted[response_id] = progress
        committing = dict(self._uncommitted)
        if not (jobs or committing):
            return
        owned = await self._store.call(self._tables.commit, committing)
        for response_id in committing:
            del self._uncommitted[response_id]
        for response_id in (jobs.keys() - owned) & self._running.keys():
            self._running.pop(response_id)[1].cancel()

    async def _read(self) -> None:
        if readers := dict(self._readers):
            pages = await self._store.call(self._tables.pages, set(readers.values()))
            for reader, start in readers.items():
                if start in pages and not reader.done():
                    reader.set_result(pages[start])

    async def _take_over_orphans(self) -> None:
        def find_orphans() -> list[tuple[str, str, str]]:
            jobs = self._tables.running()
            others = {owner for _, _, owner in jobs} - {self._owners.own_id}
            gone = {owner for owner in others if not self._owners.is_alive(owner)}
            # Its own too: a call to the store that timed out may have been committed after all.
            return [job for job in jobs if job[2] in (*gone, self._owners.own_id)]

        for response_id, model, owner in await self._store.call(find_orphans):
            if any(
                response_id in own for own in (self._starting, self._running, self._uncommitted)
            ):
                continue
            # Another server that shares the folder may have its model.
            if not self._takes_over or not (front_end := self._healthy_front_end(model)):
                continue
            await self._store.call(self._owners.join)
            if saved := await self._store.call(self._tables.take_over, response_id, owner):
                await self._resume(front_end, saved)

    def _healthy_front_end(self, model: str) -> FrontEnd | None:
        with contextlib.suppress(UnknownModelError, EngineDeadError):
            if (entry := self._catalog.entry_for(model)).serves(model):
                entry.open().check_health()
                return entry.open()
        return None

    async def _resume(self, front_end: FrontEnd, saved: SavedJob) -> None:
        logger.info("Taking over the response %s.", saved.record.id)
        try:
            self._run(saved.record.id, await Job.restore(front_end, saved))
        except Exception as error:
            errors.log_if_unexpected(error)
            self._uncommitted[saved.record.id] = failure_progress(saved, error)
            self._keep_exchanging()


def _stopping_error() -> EngineDeadError:
    return EngineDeadError("this router is stopping; resume the stream with starting_after")
