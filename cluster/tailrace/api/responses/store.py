"""Stored responses for the event loop, with their disk work on a thread."""

import asyncio
import logging
import sqlite3
import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NoReturn, TypeVar

import msgspec
from prometheus_client import CollectorRegistry, Counter
from starlette.exceptions import HTTPException

from tailrace.api.generation import Json
from tailrace.api.responses.database import Column, Database, Record, StoreError
from tailrace.api.responses.items import output_text
from tailrace.errors import InvalidRequestError

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

MAX_WAIT_SECONDS = 10
SWEEP_SECONDS = 60


class ResponseStore:
    """A store that cannot be used gives a 503 with the cause, but fails no new response."""

    def __init__(self, database: Database, registry: CollectorRegistry) -> None:
        self.database = database
        self._executor = ThreadPoolExecutor(1, "tailrace-responses")
        self._unwritten: dict[Record, asyncio.Future[bool]] = {}
        self._writer: asyncio.Task[None] | None = None
        self._last_cause: str | None = None
        saves = Counter(
            "tailrace_response_saves",
            "Responses that were to be stored.",
            ["outcome"],
            registry=registry,
        )
        self._stored = saves.labels("stored")
        self._failed = saves.labels("failed")

    async def save(self, encoded_input: bytes, response: Json) -> bool:
        """Whether it is on the disk."""
        record = Record(response["id"], msgspec.json.encode(response), encoded_input)
        is_stored = False
        if len(record.response) + len(record.input) > self.database.max_bytes:
            self.report("a response is larger than response_store_bytes")
        else:
            is_stored = await self._write(record)
        (self._stored if is_stored else self._failed).inc()
        return is_stored

    async def read(self, response_id: str, column: Column) -> bytes | None:
        """As JSON."""
        return await self.call_for_client(lambda: self.database.read(response_id, column))

    async def items(self, response_id: str, column: Column) -> list[Json] | None:
        """Those of its input, or of the response's output."""

        def read() -> list[Json] | None:
            if (content := self.database.read(response_id, column)) is None:
                return None
            if column == "input":
                return msgspec.json.decode(content, type=list[Json])
            response = msgspec.json.decode(content, type=_Output)
            if response.status == "in_progress":
                raise InvalidRequestError(
                    f"the response {response_id!r} has not ended yet", "input"
                )
            return response.as_items()

        return await self.call_for_client(read)

    async def delete(self, response_id: str) -> bool:
        return await self.call_for_client(lambda: self.database.delete(response_id))

    async def sweep_forever(self) -> NoReturn:
        while True:
            try:
                while await self.call(self.database.sweep):
                    pass
            except StoreError as error:
                self.report(str(error))
            await asyncio.sleep(SWEEP_SECONDS)

    async def _write(self, record: Record) -> bool:
        written = self._unwritten[record] = asyncio.Future[bool]()
        if not self._writer or self._writer.done():
            self._writer = asyncio.create_task(self._write_all())
        return await asyncio.shield(written)

    async def _write_all(self) -> None:
        """Those that end during one commit share the next, so the disk does not cap their rate."""
        while self._unwritten:
            waiting, self._unwritten = self._unwritten, {}
            is_stored = False
            try:
                await self.call(self.database.add, list(waiting))
                is_stored = True
                self._last_cause = None
            except StoreError as error:
                self.report(str(error))
            finally:
                for written in waiting.values():
                    written.set_result(is_stored)

    async def call_for_client(self, work: Callable[[], Result]) -> Result:
        try:
            return await self.call(work)
        except StoreError as error:
            message = f"stored responses cannot use the server's data_dir: {error}"
            raise HTTPException(503, message, {"Retry-After": "1"}) from None

    async def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        try:
            async with asyncio.timeout(MAX_WAIT_SECONDS):
                call: Future[Result] = self._executor.submit(function, *arguments)
                return await asyncio.wrap_future(call)
        except TimeoutError:
            raise StoreError(f"the disk has not answered in {MAX_WAIT_SECONDS} s") from None
        except (OSError, sqlite3.Error, zlib.error) as error:
            raise StoreError(getattr(error, "strerror", None) or str(error)) from None

    def report(self, cause: str) -> None:
        if cause != self._last_cause:
            logger.warning("Responses cannot be stored in %s: %s.", self.database.path, cause)
        self._last_cause = cause


class _Part(msgspec.Struct):
    type: str
    text: str


class _Output(msgspec.Struct):
    """Decoding skips the rest of a response, and its logprobs, which may be millions."""

    status: str
    output: list[dict[str, msgspec.Raw]]

    def as_items(self) -> list[Json]:
        items = []
        for fields in self.output:
            item = {
                key: msgspec.json.decode(raw) for key, raw in fields.items() if key != "content"
            }
            if "content" in fields:
                parts = msgspec.json.decode(fields["content"], type=list[_Part])
                item["content"] = [
                    output_text(part.text)
                    if part.type == "output_text"
                    else msgspec.structs.asdict(part)
                    for part in parts
                ]
            items.append(item)
        return items
