"""Fits a conversation to a chat template that would refuse it, or drop a part of it.

The template is tried on the conversation's outline, in which every text is a short label. The
mildest reshaping under which all labels reach the prompt is then applied to the real one.
"""

import functools
import itertools
import json
import re
from collections.abc import Callable

from tailrace.errors import InvalidRequestError
from tailrace.inputs.template_traits import TemplateTraits
from tailrace.tools import history
from tailrace.tools.formats.base import CallFormat
from tailrace.tools.formats.generic import with_calls_as_text
from tailrace.tools.history import Message

Render = Callable[[list[Message], list[Message] | None, bool], str]
"""From messages, tools and `add_generation_prompt` to a prompt. Raises InvalidRequestError."""
_Step = Callable[[list[Message]], list[Message]]

# From the mildest. Each is tried with every choice of those before it.
_STEPS: tuple[_Step, ...] = (
    history.with_one_system_message,
    history.with_no_empty_content,
    history.with_text_before_calls,
    history.with_alternating_roles,
    history.with_system_as_user,
    with_calls_as_text,
)
_BEFORE_CALL_FORMAT: tuple[_Step, ...] = (history.with_text_before_calls, with_calls_as_text)
_LABEL = re.compile(r"5ca1ab1e\d+x")
_TOOL = {"name": "f", "description": "b", "parameters": {"type": "object", "properties": {}}}
_CACHED_OUTLINES = 128
_MAX_OUTLINE = 96
"""In messages. Some templates take time by the square of their number."""


class Reshaper:
    def __init__(self, render: Render, traits: TemplateTraits, call_format: CallFormat) -> None:
        self._render = render
        self._traits = traits
        self._call_format = call_format
        self._steps_for = functools.lru_cache(_CACHED_OUTLINES)(self._find_steps)

    def fit(
        self, messages: list[Message], tools: list[Message], add_generation_prompt: bool
    ) -> list[Message]:
        """The messages as the template takes them."""
        outline = json.dumps(_outline(_without_repeats(messages)))
        steps = self._steps_for(outline, bool(tools), add_generation_prompt)
        return self._apply(steps, messages, tools)

    def template_tools(self, tools: list[Message]) -> list[Message] | None:
        if not tools or self._call_format.needs_instructions:
            return [] if self._traits.needs_tool_list else None
        return self._traits.adapt_tools(tools)

    def _apply(
        self, steps: tuple[_Step, ...], messages: list[Message], tools: list[Message]
    ) -> list[Message]:
        for step in (each for each in steps if each in _BEFORE_CALL_FORMAT):
            messages = step(messages)
        messages = self._call_format.adapt_messages(messages, tools)
        for step in (each for each in steps if each not in _BEFORE_CALL_FORMAT):
            messages = step(messages)
        return self._traits.adapt_messages(messages)

    def _find_steps(
        self, outline: str, has_tools: bool, add_generation_prompt: bool
    ) -> tuple[_Step, ...]:
        """If none shows every label, those that show the most."""
        messages, labels = json.loads(outline), len(_LABEL.findall(outline))
        tools = [{"type": "function", "function": _TOOL}] if has_tools else []
        best: tuple[_Step, ...] = ()
        most_shown, tried = -1, []
        for choice in itertools.product((False, True), repeat=len(_STEPS)):
            steps = tuple(itertools.compress(_STEPS, reversed(choice)))
            if (reshaped := self._apply(steps, messages, tools)) in tried:
                continue
            tried.append(reshaped)
            try:
                prompt = self._render(reshaped, self.template_tools(tools), add_generation_prompt)
            except InvalidRequestError:
                continue
            if (shown := len(set(_LABEL.findall(prompt)))) == labels:
                return steps
            if shown > most_shown:
                best, most_shown = steps, shown
        return best


def _without_repeats(messages: list[Message]) -> list[Message]:
    """Leaves out each stretch that leads back to where it began, and shows no new succession."""
    runs: list[list[Message]] = []  # Each is a message, with the results of its calls.
    for message in messages:
        if message["role"] != "tool" or not runs:
            runs.append([])
        runs[-1].append(message)
    kept: list[list[Message]] = []
    shapes: list[object] = []
    seen, last_new = set(), 0
    for run in runs:
        calls = [call["id"] for call in run[0].get("tool_calls", ())]
        shape = (
            tuple((each["role"], bool(each["content"]), "reasoning" in each) for each in run),
            tuple(
                isinstance(c["function"]["arguments"], dict) for c in run[0].get("tool_calls", ())
            ),
            calls == [each.get("tool_call_id") for each in run[1:]],
        )
        if (succession := (*shapes[-1:], shape)) not in seen:
            seen.add(succession)
            last_new = len(kept)
        elif shape in shapes[last_new:]:
            end = shapes.index(shape, last_new) + 1
            del kept[end:], shapes[end:]
            continue
        kept.append(run)
        shapes.append(shape)
    left = [message for run in kept for message in run]
    half = _MAX_OUTLINE // 2
    return left if len(left) <= _MAX_OUTLINE else left[:half] + left[-half:]


def _outline(messages: list[Message]) -> list[Message]:
    """Reasoning gets no label, since templates drop it on purpose."""
    labels = (f"5ca1ab1e{number}x" for number in itertools.count())
    call_ids: dict[str, str] = {}

    def outline_id(call_id: str) -> str:
        return call_ids.setdefault(call_id, f"{len(call_ids):09}")

    def outline_call(call: Message) -> Message:
        is_whole = isinstance(call["function"]["arguments"], dict)
        function = {"name": "f", "arguments": {"a": next(labels)} if is_whole else next(labels)}
        return {"id": outline_id(call["id"]), "type": "function", "function": function}

    outline = []
    for message in messages:
        fields = {"role": message["role"], "content": next(labels) if message["content"] else ""}
        if "reasoning" in message:
            fields["reasoning"] = fields["reasoning_content"] = "r"
        if "tool_call_id" in message:
            fields["tool_call_id"] = outline_id(message["tool_call_id"])
        if "tool_calls" in message:
            fields["tool_calls"] = list(map(outline_call, message["tool_calls"]))
        outline.append(fields)
    return outline
