"""Background responses, at routers that share a `data_dir`."""

import asyncio
import dataclasses
import random

import httpx
import pytest

from support.api import named_events
from support.families import WEATHER, tokenizer_of
from support.scripted import scripted_front_end
from tailrace.api.app import create_app
from tailrace.api.responses.background import service
from tailrace.api.responses.database import Database
from tailrace.api.responses.store import ResponseStore

URL = "/v1/responses"
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
BODY = {"input": "weather?", "background": True, "top_logprobs": 1, "stop": ["never"]}
BODY |= {"tools": [{"type": "function", "name": "weather", "parameters": WEATHER, "strict": False}]}


class Router:
    def __init__(self, parts, data_dir):
        self.front_end, self.engines = scripted_front_end(parts)
        self.store = ResponseStore(Database(data_dir, 3600, 2**24), self.front_end.metrics.registry)
        app = create_app(self.front_end, response_store=self.store)
        self.background = app.state.background_responses
        self.http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://router")
        self.taking_over = asyncio.create_task(self.background.take_over())

    async def create(self, **changes):
        return (await self.http.post(URL, json=BODY | changes)).raise_for_status().json()["id"]

    async def sequence(self):
        await until(lambda: self.engines.add_requests)
        return self.engines.add_requests[0]

    async def events(self, response_id, **query):
        reply = await self.http.get(f"{URL}/{response_id}", params={"stream": True, **query})
        return named_events(reply.text.split("\n"))


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.002)


@pytest.fixture
async def new_router(tiny_parts, tmp_path, monkeypatch):
    monkeypatch.setattr(service, "_COMMIT_SECONDS", 0.003)
    monkeypatch.setattr(service, "_TAKE_OVER_SECONDS", 0.01)
    parts, routers = (tiny_parts[0], tokenizer_of("qwen3")), []

    def add():
        routers.append(Router(parts, tmp_path))
        return routers[-1]

    yield add
    for router in routers:
        await router.background.close()
        await router.taking_over


@pytest.mark.parametrize("seed", range(3))
async def test_no_event_is_missed_or_repeated_whenever_routers_go(new_router, seed):
    rng, reader, router = random.Random(seed), new_router(), new_router()
    reader.background.stop_taking_over()
    tokenizer = router.front_end.tokenizer
    text = "let me see, € by €"
    script = tokenizer.encode(
        f"<think>hm €</think>{text}{CALL}{CALL}", 999, add_special_tokens=False
    )
    response_id = await router.create()
    following, seeds = asyncio.create_task(reader.events(response_id)), set()
    while True:
        sequence = await router.sequence()
        seeds.add(sequence.sampling.seed)
        done = len(sequence.output_token_ids)
        assert list(sequence.output_token_ids) == script[:done]
        end = done + rng.randint(1, 60)
        for token in script[done:end]:
            router.engines.emit(sequence, [token])
            await asyncio.sleep(rng.choice([0, 0, 0.005]))
        if end >= len(script):
            break
        await router.background.close()  # What it has not committed is lost, as in a crash.
        router = new_router()
    router.engines.emit(sequence, [tokenizer.eos_token_id], "stop")

    events = await following
    assert len(seeds) == 1
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert "".join(e.get("delta", "") for e in events) == f"hm €{text}" + '{"city": "Oslo"}' * 2
    response = (await reader.http.get(f"{URL}/{response_id}")).json()
    assert response == events[-1]["response"] and response["status"] == "completed"
    assert response["usage"]["output_tokens"] == len(script) + 1
    announced = [e["item"].get("call_id") for e in events if e["type"].endswith("item.added")]
    assert announced == [item.get("call_id") for item in response["output"]]
    assert len(set(announced)) == 3
    logprobs = [
        entry for event in events if "delta" in event for entry in event.get("logprobs", [])
    ]
    assert logprobs and logprobs == response["output"][1]["content"][0]["logprobs"]
    for after in (0, rng.randrange(len(events)), len(events) - 1, len(events) + 5):
        assert await reader.events(response_id, starting_after=after) == events[after + 1 :]


@pytest.mark.parametrize("method", ["cancel", "delete"])
async def test_any_router_can_end_a_response(new_router, method):
    owner, other = new_router(), new_router()
    response_id = await owner.create()
    sequence, url = await owner.sequence(), f"{URL}/{response_id}"
    assert (await other.http.get(url)).json()["status"] == "in_progress"
    too_early = await other.http.post(
        URL, json={"input": "and?", "previous_response_id": response_id}
    )
    assert too_early.status_code == 400 and "has not ended" in too_early.text
    following = asyncio.create_task(other.events(response_id))
    await asyncio.sleep(0.05)
    if method == "cancel":
        for _ in range(2):
            assert (await other.http.post(f"{url}/cancel")).json()["status"] == "cancelled"
    else:
        await other.http.delete(url)
        assert (await other.http.get(url)).status_code == 404
    await until(lambda: owner.engines.aborts == [sequence.sequence_id])
    assert len(await following) <= 2
    assert not other.engines.add_requests


async def test_a_failure_is_stored_with_its_events(new_router):
    router = new_router()
    response_id = await router.create()
    await router.sequence()
    router.engines.listener.on_loss()
    *_, error, last = await router.events(response_id)
    assert (error["type"], last["type"]) == ("error", "response.failed")
    assert (await router.http.get(f"{URL}/{response_id}")).json() == last["response"]


async def test_a_response_fails_if_its_model_was_changed(new_router):
    old, new = new_router(), new_router()
    checkpoint = new.front_end.checkpoint
    engine = dataclasses.replace(checkpoint.engine, revision="another")
    new.front_end.checkpoint = dataclasses.replace(checkpoint, engine=engine)
    response_id = await old.create()
    await old.background.close()
    events = await new.events(response_id)
    assert [event["sequence_number"] for event in events] == [0, 1, 2, 3]
    assert "model was changed" in events[-1]["response"]["error"]["message"]


async def test_events_wait_while_the_disk_fails(new_router, monkeypatch):
    router = new_router()
    response_id = await router.create(top_logprobs=0)
    sequence = await router.sequence()
    with monkeypatch.context() as patch:
        patch.setattr(router.store.database, "transaction", lambda: open("/", "w"))  # noqa: PTH123, SIM115
        for token in range(50, 60):
            router.engines.emit(sequence, [token], "length" if token == 59 else None)
            await asyncio.sleep(0.005)
    events = await router.events(response_id)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[-1]["response"]["usage"]["output_tokens"] == 10


async def test_it_needs_the_store(new_router):
    router = new_router()
    assert (await router.http.post(URL, json=BODY | {"store": False})).status_code == 400
    transport = httpx.ASGITransport(create_app(router.front_end))
    async with httpx.AsyncClient(transport=transport, base_url="http://router") as http:
        assert "needs stored responses" in (await http.post(URL, json=BODY)).text
