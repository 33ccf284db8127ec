"""The counter of HTTP responses, and the access log."""

import asyncio

import httpx
from fastapi import FastAPI
from fastapi.responses import Response, StreamingResponse
from prometheus_client import CollectorRegistry

from tailrace.api.access import record_responses


async def test_responses_are_counted_once_under_their_routes_template_and_logged(caplog):
    caplog.set_level("INFO", "tailrace.access")
    app, registry, entered = FastAPI(), CollectorRegistry(), asyncio.Event()

    @app.get("/things/{name}")
    async def thing(name: str):
        if name == "broken":
            raise RuntimeError
        if name == "slow":
            entered.set()
            await asyncio.Event().wait()
        return StreamingResponse(iter(["a", "b", "c"]))

    def guard(inner):
        async def guarded(scope, receive, send):
            target = Response(status_code=401) if scope["path"] == "/closed" else inner
            await target(scope, receive, send)

        return guarded

    app.add_middleware(guard)
    record_responses(app, registry, ["m"], access_log=True)
    proxied = [("X-Forwarded-For", "the client's own"), ("X-Forwarded-For", "10.0.0.7")]
    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
        assert (await client.get("/things/one", headers=proxied)).text == "abc"
        for path in ("/things/two?key=a", "/things/broken", "/health", "/closed"):
            await client.get(path)
        abandoned = asyncio.create_task(client.get("/things/slow"))
        await entered.wait()
        abandoned.cancel()
        await asyncio.wait([abandoned])

    (family,) = registry.collect()
    counts = {
        (sample.labels["route"], sample.labels["status"]): sample.value
        for sample in family.samples
        if sample.name == "tailrace_http_responses_total"
    }
    assert counts["/v1/completions", "503"] == 0
    assert {key: count for key, count in counts.items() if count} == {
        ("/things/{name}", "200"): 2,
        ("/things/{name}", "500"): 1,
        ("/things/{name}", "499"): 1,
        ("other", "404"): 1,
        ("other", "401"): 1,
    }
    assert [(line.client, line.path, line.status) for line in caplog.records] == [
        ("10.0.0.7", "/things/one", 200),
        ("127.0.0.1", "/things/two", 200),
        ("127.0.0.1", "/things/broken", 500),
        ("127.0.0.1", "/closed", 401),
        ("127.0.0.1", "/things/slow", 499),
    ]
    assert caplog.messages[0].startswith("10.0.0.7 GET /things/one 200 ")


async def test_probes_under_a_route_prefix_are_not_logged(caplog):
    caplog.set_level("INFO", "tailrace.access")
    app = FastAPI()
    record_responses(app, CollectorRegistry(), "m", access_log=True)
    transport = httpx.ASGITransport(app, root_path="/llm")
    async with httpx.AsyncClient(transport=transport, base_url="http://test/llm") as client:
        for path in ("/health", "/metrics", "/version"):
            await client.get(path)
    assert [line.path for line in caplog.records] == ["/llm/version"]
