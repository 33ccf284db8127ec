"""Clients for the routes, and an engine that says what a test tells it to."""

import asyncio
import contextlib
import json

import httpx

from support.commands import added_by
from support.hosting import hosted
from support.scripted import scripted_front_end
from support.servers import metric_values
from tailrace.api.app import create_app
from tailrace.api.responses.database import Database
from tailrace.api.responses.store import ResponseStore

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def events(lines):
    *data, last = [line.removeprefix("data: ") for line in lines if line and line[0] != ":"]
    assert last == "[DONE]"
    return [json.loads(item) for item in data]


class Api(contextlib.AbstractContextManager):
    def __init__(self, url):
        self.url, self.port = url, httpx.URL(url).port
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)

    def __exit__(self, *_):
        self.http.close()

    def post(self, path, **body):
        reply = self.http.post(path, json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def stream(self, path, **body):
        with self.http.stream("POST", path, json=body | {"stream": True}) as reply:
            assert reply.headers["content-type"].startswith("text/event-stream"), reply.read()
            return events(reply.iter_lines())

    def named_events(self, path, **body):
        with self.http.stream("POST", path, json=body | {"stream": True}) as reply:
            assert reply.headers["content-type"].startswith("text/event-stream"), reply.read()
            return named_events(reply.iter_lines())

    def metric(self, name, **labels):
        return sum(metric_values(self.http, name, labels))


def named_events(lines):
    """Each event's name is its `type`."""
    fields = [line.split(": ", 1) for line in lines if line and line[0] != ":"]
    parsed = [json.loads(data) for _, data in fields[1::2]]
    assert fields[::2] == [["event", event["type"]] for event in parsed]
    return parsed


def last_prompt(api):
    return api.front_end.tokenizer.decode(api.engines.add_requests[-1].prompt_token_ids)


def reciting_front_end(parts, get_script):
    """Its engine answers with a script, a token at a time. None keeps it silent."""
    front_end, engines = scripted_front_end(parts)
    tokenizer, record = parts[1], engines.send

    async def recite(add_request, text):
        # After an anchor, so that SentencePiece adds no space.
        anchor, both = (
            tokenizer.encode(t, 9999, add_special_tokens=False) for t in ("#", f"#{text}")
        )
        for token in [*both[len(anchor) :], tokenizer.eos_token_id]:
            if token in (tokenizer.eos_token_id, *add_request.sampling.stop_token_ids):
                engines.emit(add_request, [token], "stop")
                return
            engines.emit(add_request, [token])
            await asyncio.sleep(0)

    def send(commands):
        record(commands)
        if (script := get_script()) is not None:
            tasks.extend(asyncio.create_task(recite(one, script)) for one in added_by(commands))

    engines.send, tasks = send, []
    return front_end, engines


@contextlib.contextmanager
def reciting(parts, data_dir=None, **settings):
    """An `Api` whose engine answers with `api.script`."""
    front_end, engines = reciting_front_end(parts, lambda: api.script)
    if data_dir:
        database = Database(data_dir, max_age=3600, max_bytes=2**24)
        settings["response_store"] = ResponseStore(database, front_end.metrics.registry)
    app = create_app(front_end, **settings)
    with hosted(app) as url, Api(url) as api:
        api.script, api.app, api.front_end, api.engines = "cat", app, front_end, engines
        yield api
