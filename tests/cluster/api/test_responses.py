"""`/v1/responses`, through the openai client."""

import json
import random
import sqlite3
import time

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseItem, ResponseStreamEvent

from support.api import last_prompt, reciting
from support.batches import client_for
from support.families import WEATHER, tokenizer_of
from support.servers import wait_until
from tailrace.api.responses.database import Database, Record

URL = "/v1/responses"
TOOL = {"type": "function", "name": "weather", "parameters": WEATHER, "strict": False}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def qwen(tiny_parts):
    return tiny_parts[0], tokenizer_of("qwen3")


@pytest.fixture(scope="module")
def api(qwen, tmp_path_factory):
    with reciting(qwen, tmp_path_factory.mktemp("data")) as api, client_for(api.url) as api.client:
        yield api


def without_ids(response):
    varying = ("id", "call_id")
    return [{k: v for k, v in item.items() if k not in varying} for item in response["output"]]


@pytest.mark.parametrize("stream_n", [1, 7])
def test_events_have_their_types_and_order_and_add_up_to_the_whole(api, stream_n):
    api.script = f"<think>hm €</think>let me see{CALL}"
    body = {"input": "weather?", "tools": [TOOL], "stream_n": stream_n}
    events, whole = api.named_events(URL, **body), api.post(URL, **body)
    for event in events:
        EVENT.validate_python(event)
    Response.model_validate(whole)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    kinds = [event["type"].removeprefix("response.") for event in events]

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def text(name):
        return item("content_part.added", f"{name}.delta", f"{name}.done", "content_part.done")

    assert [kind for kind, after in zip(kinds, [*kinds[1:], ""], strict=True) if kind != after] == [
        *("created", "in_progress"),
        *text("reasoning_text"),
        *text("output_text"),
        *item("function_call_arguments.delta", "function_call_arguments.done"),
        "completed",
    ]
    assert without_ids(events[-1]["response"]) == without_ids(whole)
    deltas = "".join(event.get("delta", "") for event in events)
    assert deltas == 'hm €let me see{"city": "Oslo"}'
    usage = whole["usage"]
    assert 0 < usage["output_tokens_details"]["reasoning_tokens"] < usage["output_tokens"]


def test_a_tool_loop_by_previous_response_id(api):
    api.script = CALL
    with api.client.responses.stream(model="", input="weather?", tools=[TOOL]) as stream:
        first = stream.get_final_response()
    (call,) = first.output
    api.script = "sunny"
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "RESULT"}
    second = api.client.responses.create(
        previous_response_id=first.id, input=[result], tools=[TOOL]
    )
    assert second.output_text == "sunny"
    before, after = (each.prompt_token_ids for each in api.engines.add_requests[-2:])
    assert after[: len(before)] == before  # So the turn hits the prefix cache.
    assert "Oslo" in last_prompt(api) and "RESULT" in last_prompt(api)
    items = list(api.client.responses.input_items.list(second.id, order="asc", limit=1))
    assert [item.type for item in items] == ["message", "function_call", "function_call_output"]
    for item in api.http.get(f"{URL}/{second.id}/input_items").json()["data"]:
        pydantic.TypeAdapter(ResponseItem).validate_python(item)


def test_structured_output_is_parsed_by_the_client(api):
    class City(pydantic.BaseModel):
        name: str

    api.script = '{"name": "Oslo"}'
    assert api.client.responses.parse(input="a", text_format=City).output_parsed.name == "Oslo"
    assert '"name"' in api.engines.add_requests[-1].sampling.grammar


def test_what_a_coding_agent_sends(api):
    api.script = '<tool_call>{"name": "patch", "arguments": {"input": "*** a"}}</tool_call>'
    tools = [
        {"type": "web_search"},
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "fs", "description": "Files", "tools": [TOOL]},
    ]
    extra = {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k"}
    events = api.named_events(URL, instructions="be", input="go", tools=tools, **extra)
    (call,) = EVENT.validate_python(events[-1]).response.output
    assert (call.type, call.input) == ("custom_tool_call", "*** a")
    assert "patch,fs__weather|be|go" in last_prompt(api)
    assert api.http.get(f"{URL}/{events[-1]['response']['id']}").status_code == 404
    with pytest.raises(openai.BadRequestError, match="web_search"):
        api.client.responses.create(input="a", tools=tools, tool_choice={"type": "web_search"})


def test_logprobs_are_those_of_the_text(api):
    api.script = "<think>hm</think>a cat"
    (_, message) = api.post(URL, input="a", top_logprobs=1)["output"]
    assert "".join(each["token"] for each in message["content"][0]["logprobs"]) == "a cat"


@pytest.mark.parametrize(
    ("body", "param"),
    [
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0]",
        ),
        ({"input": [{"role": "x", "content": ""}]}, "input[0].role"),
        ({"input": "a", "previous_response_id": "resp_1"}, "previous_response_id"),
        ({"input": "cat " * 600}, "input"),
        ({"input": "a", "temperature": -1}, "temperature"),
        ({"input": "a", "n": 2}, "n"),
    ],
)
def test_an_error_names_the_callers_field(api, body, param):
    reply = api.http.post(URL, json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_truncation_drops_early_turns(api):
    turns = [{"role": role, "content": "cat " * 50} for role in ("user", "assistant") * 10]
    api.post(URL, input=[*turns, {"role": "user", "content": "last"}], truncation="auto")
    assert last_prompt(api).endswith("last|")


def test_a_hang_up_aborts_and_a_failure_ends_the_stream(qwen):
    with reciting(qwen) as api:
        api.script = None
        with api.http.stream("POST", URL, json={"input": "a", "stream": True}) as reply:
            next(reply.iter_lines())
        wait_until(lambda: api.engines.aborts)
        api.script = "a"
        api.engines.emit = lambda *_: api.engines.listener.on_loss()
        *_, error, failed = map(EVENT.validate_python, api.named_events(URL, input="a"))
        assert (error.type, failed.response.status) == ("error", "failed")


def test_stored_responses_last_through_a_restart_until_deleted(qwen, tmp_path):
    with reciting(qwen, tmp_path) as api:
        made = api.post(URL, input="a secret")
    with reciting(qwen, tmp_path) as api, client_for(api.url) as client:
        assert api.http.get(f"{URL}/{made['id']}").json() == made
        client.responses.create(input=[{"type": "item_reference", "id": made["output"][0]["id"]}])
        assert "cat" in last_prompt(api)
        client.responses.delete(made["id"])
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(made["id"])


def test_without_a_store_nothing_is_kept(qwen):
    with reciting(qwen) as api:
        made = api.post(URL, input="a")
        assert made["store"] is False
        assert "stores none" in api.http.get(f"{URL}/{made['id']}").text


def test_a_store_that_cannot_be_used_fails_no_response(qwen, tmp_path):
    (tmp_path / "responses").mkdir()
    connection = sqlite3.connect(tmp_path / "responses/store.sqlite")
    connection.execute("PRAGMA user_version = 99")
    connection.close()
    with reciting(qwen, tmp_path) as api:
        made = api.post(URL, input="a")
        assert (made["status"], made["store"]) == ("completed", False)
        reply = api.http.get(f"{URL}/{made['id']}")
        assert reply.status_code == 503 and "format version 99" in reply.text


def test_old_responses_go_by_age_and_by_size(tmp_path, monkeypatch):
    database, rng = Database(tmp_path, max_age=100, max_bytes=2**17), random.Random(0)
    for index in range(30):
        database.add([Record(str(index), json.dumps(index).encode(), rng.randbytes(10_000))])
    assert database.read("0", "response") is None and database.read("29", "response") == b"29"
    assert database.path.stat().st_size <= 2**17
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 101)
    assert database.read("29", "response") is None
    database.sweep()
    assert database.path.stat().st_size < 2**16


def test_references_cannot_make_a_conversation_huge(api):
    long = {"role": "user", "content": "a" * 2**20}
    body = {"input": [long, {"role": "user", "content": "hi"}], "truncation": "auto"}
    first = api.post(URL, **body)
    item = api.http.get(f"{URL}/{first['id']}/input_items").json()["last_id"]
    reply = api.http.post(URL, json=body | {"input": [{"id": item}] * 300})
    assert reply.status_code == 400 and "over 32 MiB" in reply.text


def test_a_lone_surrogate_in_a_repeated_field_is_refused(api):
    body = {"input": "hi", "tools": [TOOL | {"note": "\ud800"}]}
    reply = api.http.post(
        URL, content=json.dumps(body), headers={"content-type": "application/json"}
    )
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "tools")
