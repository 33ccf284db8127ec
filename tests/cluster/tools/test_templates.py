"""What a template writes parses back, and its grammar allows it: ours, and published ones."""

import json
import os
import random
import re
from pathlib import Path

import pytest

from support.api import QUESTION
from support.checkpoints import ROOT
from support.replies import Walker, parse_pieces, random_pieces
from tailrace.tools.formats.gemma import Gemma
from tailrace.tools.formats.harmony import Harmony
from tailrace.tools.formats.llama import Llama

TEMPLATES = Path(os.environ.get("TAILRACE_TEMPLATES", ROOT.parent / "shared/data/templates"))
# The family whose tokens each has, and the format that it must get.
PUBLISHED = {
    "GLM-4.6": ("glm", "Glm"),
    "Mistral-Small-24B-Instruct-2501": ("plain", "Generic"),
    "Mistral-Small-3.2-24B-Instruct-2506": ("mistral_named", "MistralNamed"),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": ("hermes", "Hermes"),
    "Qwen-Qwen2.5-7B-Instruct": ("qwen3", "Hermes"),
    "Qwen-Qwen3-0.6B": ("qwen3", "Hermes"),
    "Qwen3-Coder": ("qwen_xml", "QwenXml"),
    "Qwen3.5-4B": ("qwen_xml", "QwenXml"),
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": ("r1", "Generic"),
    "gemma3": ("plain", "Generic"),
    "google-gemma-4-31B-it": ("gemma", "Gemma"),
    "meta-llama-Llama-3.1-8B-Instruct": ("llama", "Llama"),
    "meta-llama-Llama-3.2-3B-Instruct": ("llama", "Llama"),
    "microsoft-Phi-3.5-mini-instruct": ("plain", "Generic"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("ministral", "MistralNamed"),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral", "MistralList"),
    "openai-gpt-oss-120b": ("harmony", "Harmony"),
    "qwen3_6": ("qwen_xml", "QwenXml"),
}
OURS = {
    "qwen_xml": "QwenXml",
    "glm": "Glm",
    "gemma": "Gemma",
    "granite": "Granite",
    "harmony": "Harmony",
    "ministral": "MistralNamed",
}
WITH_REASONING = ("GLM", "Qwen-Qwen3", "Qwen3.5", "google", "mistralai-Mini", "openai", "qwen3_6")

WORDS = [
    *"\"'\\\n\t ,:{}[]<>&",
    "\\n",
    "\r\n",
    "a b",
    "é",
    "日本",
    "🦀",
    "12",
    "true",
    "null",
    "<b>",
]
TAGS = ["</parameter>.", "</function>.", "</arg_value>.", '<|"|>.', "</tool_call>.", "<tool_call>"]
TAGS += ["<parameter=a>", "<arg_key>", "</think>", "[TOOL_CALLS]", "<|channel|>", "<tool_call|>"]
TYPES = {
    "text": "string",
    "count": "integer",
    "ratio": "number",
    "flag": "boolean",
    "maybe": ["integer", "null"],
    "items": "array",
    "nested": "object",
}
SCHEMA = {
    "type": "object",
    "properties": {key: {"type": kind} for key, kind in TYPES.items()},
    "required": ["text"],
}
TOOLS = [{"function": {"name": "edit", "parameters": SCHEMA}}, {"function": {"name": "fs.now"}}]
STRICT = [{"function": tool["function"] | {"strict": True}} for tool in TOOLS]

_absent = pytest.mark.skipif(not TEMPLATES.exists(), reason=f"published templates: no {TEMPLATES}")


@pytest.fixture(
    scope="module", params=[*OURS, *(pytest.param(name, marks=_absent) for name in PUBLISHED)]
)
def walker(request):
    name = request.param
    if name in OURS:
        walker, call_format = Walker(name), OURS[name]
    else:
        family, call_format = PUBLISHED[name]
        walker = Walker(family, (TEMPLATES / f"{name}.jinja").read_text())
    assert type(walker.tokenizer.call_format).__name__ == call_format
    walker.reasons = name.startswith(WITH_REASONING) or name in OURS.keys() - {"granite"}
    return walker


def random_value(rng, kind, words, depth=0):
    kind = rng.choice(kind) if isinstance(kind, list) else kind
    kinds = ["string", "integer", "number", "boolean", "null"] + ["array", "object"] * (depth < 2)
    if kind in ("array", "object"):
        values = [random_value(rng, kinds, words, depth + 1) for _ in range(rng.randrange(4))]
        keys = rng.sample(["a", "B", "c d", "é", "x-y", "7"], len(values))
        return values if kind == "array" else dict(zip(keys, values, strict=True))
    return {
        "string": "".join(rng.choices(words, k=rng.randrange(8))),
        "integer": rng.choice([0, -7, 2**53 + 1]),
        "number": rng.choice([0.5, -12.25, 1e-07, 3]),
        "boolean": rng.random() < 0.5,
        "null": None,
    }[kind]


def random_calls(rng, walker, words):
    has_one = isinstance(walker.tokenizer.call_format, Harmony | Llama)  # In a message.
    calls = []
    for _ in range(1 if has_one else rng.randint(1, 3)):
        keys = [key for key in TYPES if key == "text" or rng.random() < 0.6]
        arguments = {key: random_value(rng, TYPES[key], words) for key in keys}
        calls.append(("edit", arguments) if rng.random() < 0.8 else ("fs.now", {}))
    return calls


def message_with(calls, **fields):
    listed = [
        {"id": f"call_{index}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "tool_calls": listed} | fields


def as_json(value):
    """Unlike `==`, it tells 1 from true."""
    return json.dumps(value, sort_keys=True)


def test_a_written_call_parses_back_in_any_pieces(walker):
    rng = random.Random(0)
    # R1's template cuts a message at this tag.
    tags = [tag for tag in TAGS if tag != "</think>" or walker.reasons]
    for _ in range(int(os.environ.get("TAILRACE_ROUNDS", 15))):
        calls = random_calls(rng, walker, WORDS + tags)
        written = walker.written(message_with(calls, reasoning="So.\nThen <b>"), TOOLS)
        text = walker.text(walker.ids(written))
        for pieces in ([text], [*text, ""], random_pieces(rng, text)):
            message = parse_pieces(walker.expected, pieces)
            parsed = [(call.name, json.loads(call.arguments)) for call in message.tool_calls]
            assert as_json(parsed) == as_json(calls), written
            assert message.reasoning == ("So.\nThen <b>" if walker.reasons else "")
            assert message.content == ""


def test_the_grammars_allow_a_written_call_and_no_wrong_one(walker):
    rng = random.Random(1)
    for _ in range(int(os.environ.get("TAILRACE_ROUNDS", 4))):
        written = walker.written(
            message_with(random_calls(rng, walker, WORDS), reasoning="So"), TOOLS
        )
        assert walker.allows(written, tools=TOOLS, tool_choice="required"), written
        assert walker.allows(written, tools=STRICT), written
    named = {"function": {"name": "edit"}}
    right = walker.written(message_with([("edit", {"text": "a", "count": 1})]), TOOLS)
    assert walker.allows(right, tools=TOOLS, tool_choice=named)
    for call in (
        ("edit", {}),
        ("edit", {"text": "a", "count": 0.5}),
        ("fs.now", {"a": 1}),
        ("x", {}),
    ):
        wrong = walker.written(message_with([call]), TOOLS)
        assert not walker.allows(wrong, tools=TOOLS, tool_choice="required"), wrong
        assert not walker.allows(wrong, tools=STRICT), wrong
    other = walker.written(message_with([("fs.now", {})]), TOOLS)
    assert not walker.allows(other, tools=TOOLS, tool_choice=named)


def test_calls_and_results_reach_the_prompt(walker):
    calls = [("edit", {"text": "FIRST"}), ("edit", {"text": "SECOND"})]
    results = [
        {"role": "tool", "tool_call_id": f"call_{n}", "content": f"RESULT{n}"} for n in (1, 0)
    ]
    messages = [*QUESTION, message_with(calls, content="Wait.", reasoning="THOUGHT"), *results]
    prompt = walker.render(messages, tools=TOOLS)
    counts = [prompt.count(word) for word in ("FIRST", "SECOND", "RESULT0", "RESULT1", "THOUGHT")]
    assert counts == [1, 1, 1, 1, walker.reasons]
    if isinstance(walker.tokenizer.call_format, Harmony | Gemma):
        assert prompt.count("Wait.") == 1
        assert prompt.index("Wait.") < prompt.index("FIRST")
    if isinstance(walker.tokenizer.call_format, Harmony):
        assert sorted(["SECOND", "RESULT1", "RESULT0", "FIRST"], key=prompt.index)[1] == "RESULT0"
    cut_short = {"id": "call_0", "function": {"name": "edit", "arguments": '{"text": "a'}}
    cut = [*QUESTION, {"role": "assistant", "tool_calls": [cut_short]}, results[1]]
    assert "RESULT0" in walker.render(cut, tools=TOOLS)


def test_every_system_message_reaches_the_prompt(walker):
    roles = ["system", "developer", "user", "assistant", "system", "user", "developer"]
    messages = [{"role": role, "content": f"TEXT{index}"} for index, role in enumerate(roles)]
    prompt = walker.render(messages, tools=TOOLS)
    assert [prompt.count(message["content"]) for message in messages] == [1] * len(roles)


def random_conversation(rng):
    """As OpenAI takes it: in any order, but results follow their calls."""
    texts, messages = (f"TEXT{number}." for number in range(99)), []
    for _ in range(rng.randint(1, 6)):
        kind = rng.choice(["system", "developer", "user", "user", "assistant", "calls", "older"])
        if kind == "calls":
            calls = [("edit", {"text": next(texts)}) for _ in range(rng.randint(1, 2))]
            messages.append(message_with(calls, content=rng.choice([None, next(texts)])))
            messages += [
                {"role": "tool", "tool_call_id": f"call_{index}", "content": next(texts)}
                for index in range(len(calls))
            ]
        elif kind == "older":
            call = {"name": "edit", "arguments": json.dumps({"text": next(texts)})}
            messages.append({"role": "assistant", "function_call": call})
            messages.append({"role": "function", "name": "edit", "content": next(texts)})
        else:
            messages.append({"role": kind, "content": next(texts) if rng.random() < 0.9 else ""})
    return messages


def test_every_message_of_a_long_conversation_reaches_the_prompt(walker):
    rng = random.Random(3)
    for _ in range(3):
        messages = [message for _ in range(25) for message in random_conversation(rng)]
        prompt = walker.render(messages, tools=TOOLS)
        given = re.findall(r"TEXT\d+\.", json.dumps(messages))
        assert sorted(re.findall(r"TEXT\d+\.", prompt)) == sorted(given)


def test_every_message_of_any_conversation_reaches_the_prompt_once(walker):
    rng = random.Random(2)
    for _ in range(int(os.environ.get("TAILRACE_ROUNDS", 40))):
        messages = random_conversation(rng)
        prompt = walker.render(messages, tools=rng.choice([None, TOOLS]))
        given = re.findall(r"TEXT\d+\.", json.dumps(messages))
        assert sorted(re.findall(r"TEXT\d+\.", prompt)) == sorted(given), (messages, prompt)
