"""`/v1/messages`, through the anthropic client."""

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from support.api import last_prompt, reciting
from support.families import WEATHER, tokenizer_of

URL = "/v1/messages"
TOOL = {"name": "weather", "input_schema": WEATHER}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
ASK = {"model": "", "max_tokens": 200, "messages": [{"role": "user", "content": "weather?"}]}


@pytest.fixture(scope="module")
def api(tiny_parts):
    with reciting((tiny_parts[0], tokenizer_of("qwen3")), api_key="one\ntwo") as api:
        api.http.headers["Authorization"] = "Bearer one"
        with anthropic.Anthropic(base_url=api.url, api_key="two", max_retries=0) as api.client:
            yield api


def test_events_have_their_types_and_order(api):
    api.script = f"<think>hm</think>let me see{CALL}"
    events = api.named_events(f"{URL}?beta=true", **ASK, tools=[TOOL])
    for event in events:
        pydantic.TypeAdapter(RawMessageStreamEvent).validate_python(event)
    kinds = [event["type"] for event in events]
    block = [f"content_block_{step}" for step in ("start", "delta", "stop")]
    distinct = [kind for kind, after in zip(kinds, [*kinds[1:], ""], strict=True) if kind != after]
    assert distinct == ["message_start", *block * 3, "message_delta", "message_stop"]
    Message.model_validate(api.post(URL, **ASK, tools=[TOOL]))


def test_a_tool_loop_with_the_stream_helper(api):
    api.script = f"<think>hm</think>{CALL}"
    with api.client.messages.stream(**ASK, tools=[TOOL], extra_body={"stream_n": 3}) as stream:
        first = stream.get_final_message()
    thought, use = first.content
    assert (thought.thinking, use.input, first.stop_reason) == ("hm", {"city": "Oslo"}, "tool_use")
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "RESULT"}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    again = ASK | {"messages": [*ASK["messages"], *turns], "tools": [TOOL]}
    api.script = "sunny"
    second = api.client.messages.create(**again)
    assert (second.content[0].text, second.stop_reason) == ("sunny", "end_turn")
    assert "Oslo" in last_prompt(api) and "RESULT" in last_prompt(api)
    del again["max_tokens"]
    assert api.client.messages.count_tokens(**again).input_tokens == second.usage.input_tokens


def test_a_coding_agents_turns_begin_alike(api):
    messages, prompts = [{"role": "user", "content": "go"}], []
    for turn in range(2):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cch={turn};"},
            {"type": "text", "text": "be", "cache_control": {"type": "ephemeral"}},
        ]
        new = {"thinking": {"type": "adaptive"}, "context_management": {}, "later_field": 1}
        tools = [TOOL, {"type": "web_search_20250305", "name": "web_search"}]
        api.post(URL, max_tokens=64000, system=system, messages=messages, tools=tools, **new)
        prompts.append(last_prompt(api))
        messages += [{"role": role, "content": role} for role in ("assistant", "system", "user")]
    assert prompts[1].startswith(prompts[0]) and "billing" not in prompts[0]


def test_stops_prefills_and_formats(api):
    api.script = "<think>a. b</think>c. d"
    reply = api.client.messages.create(**ASK, stop_sequences=["."])
    assert (reply.content[0].thinking, reply.content[1].text) == ("a. b", "c")
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", ".")
    prefill = [*ASK["messages"], {"role": "assistant", "content": "it is"}]
    api.client.messages.create(**ASK | {"messages": prefill})
    assert last_prompt(api).endswith("it is")
    api.post(URL, **ASK, output_config={"format": {"type": "json_schema", "schema": WEATHER}})
    assert "city" in api.engines.add_requests[-1].sampling.grammar


def test_errors_have_anthropics_shape(api):
    with pytest.raises(anthropic.AuthenticationError) as raised:
        api.client.with_options(api_key="three").messages.create(**ASK)
    assert raised.value.body["error"]["type"] == "authentication_error" and raised.value.request_id
    with pytest.raises(anthropic.NotFoundError):
        api.client.messages.create(**ASK | {"model": "other"})
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        api.client.messages.create(**ASK, system="cat " * 600)
    image = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content\[0\]"):
        api.client.messages.create(**ASK | {"messages": image})
