"""Scrapes of all routers' metrics, when another router is slow to save its own."""

import asyncio
from types import SimpleNamespace

from prometheus_client import CollectorRegistry, Gauge

from tailrace.serve.peers.folder import RouterFolder
from tailrace.serve.peers.metrics import ClusterMetrics


async def test_scrapes_behind_a_slow_router_share_one_fresh_reading(tmp_path):
    own, other = RouterFolder(tmp_path), RouterFolder(tmp_path)
    registry, asked, answers = CollectorRegistry(), asyncio.Queue(), asyncio.Semaphore(0)
    requests = Gauge("requests", "", registry=registry)

    async def ask_to_save(slot):
        asked.put_nowait(slot)
        await answers.acquire()

    catalog = SimpleNamespace(collect=registry.collect, names=[])
    metrics = ClusterMetrics(own, SimpleNamespace(ask_to_save=ask_to_save), catalog)
    first = asyncio.create_task(metrics.read())
    assert await asked.get() == other.slot
    await metrics.save()  # After the first reading's own save.
    requests.inc()
    abandoned, *later = (asyncio.create_task(metrics.read()) for _ in range(5))
    await asyncio.sleep(0)
    abandoned.cancel()
    answers.release()
    answers.release()

    readings = await asyncio.wait_for(asyncio.gather(first, *later), 60)
    counts = [next(reading.collect()).samples[0].value for reading in readings]
    assert counts == [0, 1, 1, 1, 1] and asked.qsize() == 1
