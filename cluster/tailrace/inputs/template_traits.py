"""What a chat template can render, found by trying it on small conversations."""

from collections.abc import Callable
from dataclasses import dataclass

from tailrace.errors import InvalidRequestError
from tailrace.tools import definitions, history
from tailrace.tools.history import Message

Render = Callable[[list[Message], list[Message] | None], str]
"""From messages and tools to a prompt. Raises InvalidRequestError."""
ToolRewrite = Callable[[Message], Message]

_SOUGHT = "5ca1ab1e"
_FUNCTION = {"name": "f", "arguments": {}}
_CALL = {"id": "012345678", "type": "function", "function": _FUNCTION}
_USER = {"role": "user", "content": "a"}
_ASSISTANT = {"role": "assistant", "content": "b"}
_CONVERSATIONS: dict[str, list[Message]] = {
    "user": [_USER | {"content": _SOUGHT}],
    "system": [{"role": "system", "content": _SOUGHT}, _USER],
    "assistant": [_USER, _ASSISTANT | {"content": _SOUGHT}, _USER],
    "tool": [
        _USER,
        {"role": "assistant", "content": "", "tool_calls": [_CALL]},
        {"role": "tool", "content": _SOUGHT, "tool_call_id": _CALL["id"]},
    ],
}


def _tool_with(schema: Message) -> Message:
    parameters = {"type": "object", "properties": {"a": schema}}
    function = {"name": "f", "description": "b", "parameters": parameters}
    return {"type": "function", "function": function}


_HARD_TOOLS: dict[ToolRewrite, Message] = {
    definitions.with_every_field: {"type": "function", "function": {"name": "f"}},
    definitions.with_null_as_alternative: _tool_with({"type": ["string", "null"]}),
    definitions.with_defaults_as_text: _tool_with({"type": "integer", "enum": [1], "default": 1}),
}


@dataclass(frozen=True)
class TemplateTraits:
    roles_with_parts: frozenset[str]
    """Their content must be a list of parts, as for many multimodal models."""
    has_thinking_parts: bool
    """Earlier reasoning must be a part of the content."""
    tool_rewrites: tuple[ToolRewrite, ...]
    needs_tool_list: bool
    """Even an empty one."""

    def adapt_messages(self, messages: list[Message]) -> list[Message]:
        roles = self.roles_with_parts
        return [history.with_parts(each, roles, self.has_thinking_parts) for each in messages]

    def adapt_tools(self, tools: list[Message]) -> list[Message]:
        for rewrite in self.tool_rewrites:
            tools = list(map(rewrite, tools))
        return tools


def probe(render: Render) -> TemplateTraits:
    """A trait is set only if the template fails without it, and succeeds with it."""
    roles: set[str] = set()
    no_tools: list[Message] | None = None

    def shows(messages: list[Message], tools: list[Message] | None = None) -> bool:
        adapted = [history.with_parts(message, roles, False) for message in messages]
        try:
            return render(adapted, tools or no_tools).count(_SOUGHT) >= str(messages).count(_SOUGHT)
        except InvalidRequestError:
            return False

    question = _CONVERSATIONS["user"]
    if not shows(question):
        no_tools = []
        no_tools = [] if shows(question) else None
    for role, messages in _CONVERSATIONS.items():
        if not shows(messages):
            roles.add(role)
            if not shows(messages):
                roles.remove(role)
    thought = history.with_parts(_ASSISTANT | {"reasoning": _SOUGHT}, roles, True)
    del thought["reasoning"]
    return TemplateTraits(
        roles_with_parts=frozenset(roles),
        has_thinking_parts=_shows_only_the_text(render, thought, roles),
        needs_tool_list=no_tools is not None,
        tool_rewrites=tuple(
            rewrite
            for rewrite, tool in _HARD_TOOLS.items()
            if not shows(question, [tool]) and shows(question, [rewrite(tool)])
        ),
    )


def _shows_only_the_text(render: Render, thought: Message, roles: set[str]) -> bool:
    """A template that knows no parts may print the whole list."""
    try:
        prompt = render([history.with_parts(_USER, roles, False), thought], None)
    except InvalidRequestError:
        return False
    return _SOUGHT in prompt and not any(f"{quote}{_SOUGHT}" in prompt for quote in "'\"")
