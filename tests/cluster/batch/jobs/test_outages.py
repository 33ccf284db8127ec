"""A job's requests outlast their workers."""

import asyncio

from support.batches import (
    COMPLETIONS,
    SLOW,
    EchoEngines,
    echoing_front_end,
)
from tailrace.batch.jobs.client import BackgroundClient
from tailrace.frontend.catalog import Catalog


async def lose_group_during_request(engines):
    async with asyncio.timeout(60):
        while not engines.held:
            await asyncio.sleep(0.01)
    engines.listener.on_loss()
    await asyncio.sleep(0.05)


async def test_a_request_waits_for_a_new_group_and_fails_only_if_it_kills_that_too(tiny_parts):
    front_end, engines = echoing_front_end(tiny_parts)
    calls, body = BackgroundClient(Catalog.of(front_end)), {"prompt": "a cat", "max_tokens": SLOW}
    answering = asyncio.create_task(calls.send(COMPLETIONS, body))
    await lose_group_during_request(engines)
    front_end.dispatcher.add_replica(engines := EchoEngines(holds_slow=False))
    front_end.check_health()
    assert (await answering).status == 200

    engines.holds_slow = True
    answering = asyncio.create_task(calls.send(COMPLETIONS, body))
    for _ in range(2):
        await lose_group_during_request(engines)
        assert not answering.done()
        front_end.dispatcher.add_replica(engines := EchoEngines())
        front_end.check_health()
    assert (await answering).body["error"]["code"] == "engine_unavailable"
