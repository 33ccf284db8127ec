"""The metrics of all routers as one.

A scrape shows only what routers have saved, and a slot's next router counts on from there.
So no counter goes backwards, wherever it is scraped and whichever router dies.
"""

import asyncio
import logging

import msgspec
from prometheus_client import Metric

from tailrace.frontend.catalog import Catalog
from tailrace.serve.peers.calls import PeerCalls
from tailrace.serve.peers.folder import RouterFolder
from tailrace.telemetry.snapshots import Family, Merged, merge, snapshot, without_gauges

logger = logging.getLogger(__name__)

_FILE = "{}.metrics-1"
"""With the version of its format, since a redeploy may bring a newer Tailrace."""


class ClusterMetrics:
    def __init__(self, folder: RouterFolder, calls: PeerCalls, catalog: Catalog) -> None:
        self._folder = folder
        self._calls = calls
        self._catalog = catalog
        self._inherited = without_gauges(self._load(folder.slot))
        self._write([])
        self._saving, self._reading = asyncio.Lock(), asyncio.Lock()
        self._next_reading: asyncio.Task[Merged] | None = None

    async def save(self) -> None:
        """A cancelled save still ends before the next begins."""
        await asyncio.shield(self._save())

    async def read(self) -> Merged:
        """All scrapes that arrive during one reading share the next, however slow a router is."""
        self._next_reading = self._next_reading or asyncio.create_task(self._read())
        return await asyncio.shield(self._next_reading)

    async def read_if_first(self) -> Merged | None:
        return await self.read() if self._folder.is_first else None

    async def _read(self) -> Merged:
        async with self._reading:
            self._next_reading = None
            self._folder.refresh()
            await asyncio.gather(self.save(), *map(self._calls.ask_to_save, self._folder.others))
            return await asyncio.to_thread(self._merge, {self._folder.slot, *self._folder.others})

    async def _save(self) -> None:
        async with self._saving:
            try:
                await asyncio.to_thread(self._write, list(self._catalog.collect()))
            except OSError as error:
                logger.warning("Metrics are out of date, since they cannot be saved: %s.", error)

    def _write(self, metrics: list[Metric]) -> None:
        content = msgspec.msgpack.encode(merge([*snapshot(metrics), *self._inherited]))
        self._folder.write(_FILE.format(self._folder.slot), content)

    def _load(self, slot: int) -> list[Family]:
        content = self._folder.read(_FILE.format(slot))
        return msgspec.msgpack.decode(content, type=list[Family]) if content else []

    def _merge(self, live_slots: set[int]) -> Merged:
        families = []
        for slot in self._folder.used_slots:
            families += self._load(slot) if slot in live_slots else without_gauges(self._load(slot))
        return Merged(families, self._catalog.names)
