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
_MAX_SEARCHED = 64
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
        outline = json.dumps(_outline(messages))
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
        """A long outline is tried only with what its ends need, and then with more and more."""
        messages = json.loads(outline)
        tools = [{"type": "function", "function": _TOOL}] if has_tools else []
        choices = [
            tuple(itertools.compress(_STEPS, reversed(choice)))
            for choice in itertools.product((False, True), repeat=len(_STEPS))
        ]
        if len(messages) > _MAX_SEARCHED:
            needed = self._first_that_fits(
                choices, _both_ends(messages), tools, add_generation_prompt
            )
            choices = [
                tuple(step for step in _STEPS if step in (*needed, *_STEPS[:count]))
                for count in range(len(_STEPS) + 1)
            ]
        return self._first_that_fits(choices, messages, tools, add_generation_prompt)

    def _first_that_fits(
        self,
        choices: list[tuple[_Step, ...]],
        messages: list[Message],
        tools: list[Message],
        add_generation_prompt: bool,
    ) -> tuple[_Step, ...]:
        """If none shows every label, the one that shows the most."""
        labels = len(_LABEL.findall(json.dumps(messages)))
        best: tuple[_Step, ...] = ()
        most_shown, tried = -1, []
        for steps in choices:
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


def _both_ends(messages: list[Message]) -> list[Message]:
    """No call is parted from its results."""
    starts = [index for index, message in enumerate(messages) if message["role"] != "tool"]
    head = max((index for index in starts if index <= _MAX_SEARCHED // 2), default=0)
    tail = min(
        (index for index in starts if index >= len(messages) - _MAX_SEARCHED // 2),
        default=len(messages),
    )
    return messages[:head] + messages[tail:] or messages[:1]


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
