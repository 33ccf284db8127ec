"""The key, CORS, request ids, logs, and what callers see of a server in trouble."""

import asyncio
import json
import logging

import pytest

from support.api import QUESTION, events, reciting
from support.servers import wait_until
from tailrace.api import streaming
from tailrace.errors import OverloadedError

KEY = "a-secret"
WITH_KEY = {"Authorization": f"Bearer {KEY}"}
ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def guarded(tiny_parts):
    with reciting(tiny_parts, api_key=KEY, allowed_origins=[ORIGIN]) as api:
        api.app.get("/later")(lambda: "added after the guards")
        yield api


@pytest.fixture
def api(tiny_parts):
    with reciting(tiny_parts) as api:
        yield api


def test_only_health_and_metrics_are_public(guarded):
    paths = {route.path for route in guarded.app.routes} | {"/nowhere", "/health/", "/health/x"}
    assert {"/later", "/docs", "/openapi.json", "/tokenize"} < paths
    for path in paths - {"/health", "/metrics"}:
        for method in ("GET", "POST", "OPTIONS"):
            reply = guarded.http.request(method, path)
            error, is_anthropics = reply.json()["error"], path.startswith("/v1/messages")
            assert reply.status_code == 401
            assert (
                error["type"] == "authentication_error"
                if is_anthropics
                else error["code"] == "invalid_api_key"
            )
    assert [guarded.http.get(path).status_code for path in ("/health", "/metrics")] == [200, 200]


def test_only_the_key_opens_a_route_and_no_log_has_it(guarded, caplog):
    caplog.set_level(logging.INFO)
    given = {f"Bearer {KEY}": 200, f"bearer  {KEY}": 200, KEY: 401, f"Basic {KEY}": 401}
    given |= {f"Bearer {KEY}x": 401, "Bearer": 401, b"Bearer \xff": 401}
    for header, status in given.items():
        reply = guarded.http.get("/later", headers={"Authorization": header})
        assert (reply.status_code, KEY in reply.text) == (status, False)
    for key, status in ((KEY, 200), (f"{KEY}x", 401), ("", 401)):
        headers = {"x-api-key": key, "Authorization": "Bearer another"}
        assert guarded.http.get("/later", headers=headers).status_code == status
    assert KEY not in caplog.text


def test_cors_admits_only_the_listed_origins(guarded, api):
    def allowed(server, origin):
        asked = {"Access-Control-Request-Method": "POST", "Origin": origin}
        asked["Access-Control-Request-Headers"] = "authorization,content-type"
        reply = server.http.options("/v1/completions", headers=asked)
        return reply.headers.get("access-control-allow-origin")

    assert allowed(guarded, ORIGIN) == ORIGIN
    assert allowed(guarded, "https://other.example") is allowed(api, ORIGIN) is None
    unauthorized = guarded.http.get("/v1/models", headers={"Origin": ORIGIN})
    assert unauthorized.headers["access-control-allow-origin"] == ORIGIN


def test_a_plain_request_id_is_kept_and_any_other_is_replaced(guarded):
    def ids(given):
        headers = WITH_KEY | {"X-Request-Id": given}
        reply = guarded.http.post(
            "/v1/chat/completions", json={"messages": QUESTION}, headers=headers
        )
        return reply.headers["x-request-id"], reply.json()["id"].removeprefix("chatcmpl-")

    assert ids("trace-1") == ("trace-1", "trace-1")
    for odd in ("", 'a" level="ERROR', "x" * 129):
        header, named = ids(odd)
        assert (header, len(named)) == (named, 32)
    assert guarded.http.get("/nowhere").headers["x-request-id"]


@pytest.mark.parametrize("is_logged", [False, True])
def test_prompts_are_logged_only_on_request_and_on_one_line(tiny_parts, caplog, is_logged):
    caplog.set_level(logging.DEBUG, "tailrace")
    with reciting(tiny_parts, enable_log_requests=is_logged) as api:
        api.post("/v1/completions", prompt="my\nsecret")
    assert ("my\\nsecret" in caplog.text, "secret" in caplog.text) == (is_logged, is_logged)


def test_unknown_routes_and_methods_have_openais_shape(api):
    for path, status in (("/nowhere", 404), ("/v1/completions", 405)):
        reply = api.http.get(path)
        assert (reply.status_code, reply.json()["error"]["type"]) == (
            status,
            "invalid_request_error",
        )


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/tokenize", {}, 400),
        ("/tokenize", {"prompt": "a", "messages": QUESTION}, 400),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404),
        ("/tokenize", {"messages": QUESTION, "chat_template": "1"}, 400),
        ("/tokenize", {"prompt": "#" * 300_000}, 400),
        ("/detokenize", {"tokens": [301]}, 400),
        ("/detokenize", {"tokens": [-1]}, 400),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_requests_for_tokens(guarded, path, body, status):
    assert guarded.http.post(path, json=body, headers=WITH_KEY).status_code == status


def test_priority_salt_and_bos_reach_the_engine(api):
    api.post("/v1/completions", prompt="cat", priority=-5, cache_salt="s", add_special_tokens=False)
    api.post("/v1/completions", prompt="cat")
    seen = [
        (s.priority, s.cache_salt, s.prompt_token_ids.count(1)) for s in api.engines.add_requests
    ]
    assert seen == [(-5, "s", 0), (0, None, 1)]


@pytest.mark.parametrize("admitted", [0, 1])
def test_a_full_queue_is_a_503_before_any_stream(api, admitted):
    checks = iter(range(2))

    def check_admission():
        if next(checks) == admitted:
            raise OverloadedError("the queue is full")

    api.front_end.check_admission = check_admission
    reply = api.http.post("/v1/completions", json={"prompt": "cat", "stream": True})
    assert (reply.status_code, reply.headers["retry-after"], api.engines.add_requests) == (
        503,
        "1",
        [],
    )
    assert reply.json()["error"]["code"] == "server_overloaded"


def test_a_waiting_stream_is_kept_alive_and_a_failure_is_its_last_event(api, monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.01)
    api.script, start, started = None, api.front_end.start, []

    def start_and_note(request):
        started.append((start(request), asyncio.get_running_loop()))
        return started[0][0]

    api.front_end.start = start_and_note
    body = json.dumps({"prompt": "cat", "stream": True})
    with api.http.stream("POST", "/v1/completions", content=body) as reply:
        lines = reply.iter_lines()
        assert [next(lines) for _ in range(4)] == [": keep-alive", ""] * 2
        collector, loop = started[0]
        loop.call_soon_threadsafe(collector.fail, OverloadedError("waited too long"))
        (event,) = events(lines)
    assert (event["error"]["code"], event["error"]["type"]) == ("server_overloaded", "server_error")
    assert wait_until(lambda: api.engines.aborts)
