"""Tools and reasoning in each family's format."""

import json

import jsonschema
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from support.api import QUESTION, reciting
from support.families import FAMILIES, TOOLS, WEATHER, tokenizer_of
from support.replies import Walker
from tailrace.inputs.chat import Chat, render_chat
from tailrace.params import StructuredOutputsParams

OSLO = '{"name": "weather", "arguments": {"city": "Oslø"}}'
NOW = '{"name": "now", "arguments": {}}'
TAGGED = f"<tool_call>\n{OSLO}\n</tool_call>\n<tool_call>\n{NOW}\n</tool_call>"
SCRIPTS = {
    "plain": TAGGED,
    "qwen3": f"<think>\nhm\n</think>\n\n{TAGGED}",
    "r1": f"hm</think>{TAGGED}",
    "llama": f"<|python_tag|>{OSLO}; {NOW}".replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS] [{OSLO}, {NOW}]",
    "mistral_named": '[TOOL_CALLS]weather[ARGS]{"city": "Oslø"}[TOOL_CALLS]now[ARGS]{}',
    "ministral": '[THINK]hm[/THINK][TOOL_CALLS]weather[ARGS]{"city": "Oslø"}'
    "[TOOL_CALLS]now[ARGS]{}",
    "qwen_xml": "hm\n</think>\n\n<tool_call>\n<function=weather>\n<parameter=city>\nOslø\n"
    "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    "glm": "\n<think>hm</think>\n<tool_call>weather\n<arg_key>city</arg_key>\n"
    "<arg_value>Oslø</arg_value>\n</tool_call>\n<tool_call>now\n</tool_call>",
    "gemma": '<|channel>thought\nhm\n<channel|><|tool_call>call:weather{city:<|"|>Oslø<|"|>}'
    "<tool_call|><|tool_call>call:now{}<tool_call|>",
    "granite": f"<tool_call>[{OSLO}, {NOW}]",
    "harmony": "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>commentary "
    'to=functions.weather <|constrain|>json<|message|>{"city": "Oslø"}<|end|><|start|>assistant '
    "to=functions.now<|channel|>commentary json<|message|>{}",
}
STRICT = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]


@pytest.mark.parametrize("family", SCRIPTS)
def test_a_round_of_parallel_calls_whole_and_streamed(tiny_parts, family):
    with reciting((tiny_parts[0], tokenizer_of(family))) as api:
        client = openai.OpenAI(base_url=f"{api.url}/v1", api_key="unused", max_retries=0)
        tools = [{"type": "function", "function": {"name": name}} for name in ("weather", "now")]
        api.script = SCRIPTS[family]
        body = {"model": "", "messages": QUESTION, "tools": tools}
        whole = client.chat.completions.create(**body)
        with client.chat.completions.stream(**body) as stream:
            chunks = [event.chunk for event in stream if event.type == "chunk"]
            streamed = stream.get_final_completion()
        ChatCompletion.model_validate(whole.to_dict())
        for chunk in chunks:
            ChatCompletionChunk.model_validate(chunk.to_dict())
        assert whole.choices[0].message.content is None
        for (choice,) in (whole.choices, streamed.choices):
            made = choice.message.tool_calls
            assert [(one.function.name, one.function.arguments) for one in made] == [
                ("weather", '{"city": "Oslø"}'),
                ("now", "{}"),
            ]
            assert choice.finish_reason == "tool_calls"
            assert made[0].id != made[1].id
            assert getattr(choice.message, "reasoning", "") == ("hm" if "hm" in api.script else "")

        results = [{"role": "tool", "tool_call_id": one.id, "content": "fine"} for one in made]
        history = [*QUESTION, streamed.choices[0].message.to_dict(), *results]
        tokens = api.post("/tokenize", messages=history)["tokens"]
        prompt = api.post("/detokenize", tokens=tokens)["prompt"]
        if family.startswith("mistral"):
            assert [prompt.count(one.id) for one in made] == [2, 2]
        else:
            assert prompt.count("Oslø") == prompt.count("weather") - (family == "harmony") == 1
            assert prompt.count("fine") == 2


def test_mistral_takes_the_call_ids_of_other_servers():
    call = {"id": "call_0123456789", "function": {"name": "now", "arguments": ""}}
    result = {"role": "tool", "tool_call_id": call["id"], "content": ""}
    chat = Chat([{"role": "assistant", "tool_calls": [call]}, result])
    called, answered, _ = render_chat(chat, tokenizer_of("mistral"))[0].split("|")
    assert called == f"[TOOL_CALLS]{answered}{{}}"


def test_tool_choice_none_hides_tools_and_parses_no_call(tiny_parts):
    with reciting((tiny_parts[0], tokenizer_of("hermes"))) as api:
        api.script, path = TAGGED, "/v1/chat/completions"
        without = api.post(path, messages=QUESTION)
        hidden = api.post(path, messages=QUESTION, tools=TOOLS, tool_choice="none")
        assert hidden["usage"] == without["usage"]
        assert hidden["choices"][0]["message"]["content"] == TAGGED


def test_reasoning_can_be_left_out_or_turned_off(tiny_parts):
    with reciting((tiny_parts[0], tokenizer_of("qwen3"))) as api:
        api.script = "<think>hm</think>cat"
        reply = api.post("/v1/chat/completions", messages=QUESTION, include_reasoning=False)
        assert reply["choices"][0]["message"] == {
            "role": "assistant",
            "content": "cat",
            "refusal": None,
        }
        for off in (
            {"reasoning_effort": "none"},
            {"chat_template_kwargs": {"enable_thinking": False}},
        ):
            names = api.post("/tokenize", messages=QUESTION, return_token_strs=True, **off)
            assert "</think>" in names["token_strs"]


THOUGHTS = {
    "qwen3": "<think>\nhm\n</think>",
    "r1": "hm</think>",
    "ministral": "[THINK]hm[/THINK]",
    "qwen_xml": "hm\n</think>\n\n",
    "glm": "\n<think>hm</think>\n",
    "gemma": "<|channel>thought\nhm<channel|>",
    "harmony": "<|channel|>analysis<|message|>hm<|end|><|start|>assistant",
}
HEADERS = {"harmony": "<|channel|>final<|message|>"}


@pytest.mark.parametrize("family", FAMILIES)
def test_any_required_or_named_call_is_valid(family):
    walker, start, counts = Walker(family), THOUGHTS.get(family, ""), set()
    named = {"type": "function", "function": {"name": "weather"}}
    for _ in range(10):
        reply = walker.reply(start, tools=TOOLS, tool_choice="required")
        (only,) = walker.reply(start, tools=TOOLS, tool_choice=named).tool_calls
        single = walker.reply(start, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
        assert len(single.tool_calls) == 1
        assert (reply.content, reply.reasoning, only.name) == ("", "hm" if start else "", "weather")
        counts.add(len(reply.tool_calls))
        for call in (only, *reply.tool_calls):
            schema = {"weather": WEATHER, "now": {"const": {}}}[call.name]
            jsonschema.validate(json.loads(call.arguments), schema)
    assert min(counts) == 1
    assert (max(counts) == 1) == (family == "harmony")


@pytest.mark.parametrize("family", SCRIPTS)
def test_under_auto_the_model_chooses_between_a_valid_call_and_an_answer(family):
    walker, start = Walker(family), THOUGHTS.get(family, "")
    calls = SCRIPTS[family]
    if family == "harmony":  # Its turn ends with the first call.
        calls = calls.partition("}")[0] + "}<|call|>"
    if family in ("plain", "r1"):
        calls = calls.replace(">\n<tool_call>", "><tool_call>")
    wrong = calls.replace("city", "town")
    assert walker.allows(calls, tools=STRICT)
    start += HEADERS.get(family, "")
    assert walker.allows(f"{start}Any {{text}}", tools=STRICT)
    assert not walker.allows(wrong, tools=STRICT)
    person = StructuredOutputsParams(json={"type": "object", "properties": {"name": {}, "age": {}}})
    assert walker.allows(calls, person, tools=TOOLS)
    for answer in ('{"age": 1}', '{"name": "Ada", "age": 3}', '{\n  "name":"now"}'):
        assert walker.allows(start + answer, person, tools=TOOLS)
    assert not walker.allows(f"{start}Any text", person, tools=TOOLS)


def test_a_format_binds_only_what_follows_reasoning():
    walker, yes = Walker("qwen3"), StructuredOutputsParams(choice=["yes"])
    for text in ("yes", "<think></think>yes", "<think>\nno?\n</think>\n\nyes"):
        assert walker.allows(text, yes)
    assert not walker.allows("<think>yes", yes)
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert not walker.allows("<think></think>yes", yes, **off)
