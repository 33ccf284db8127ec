"""Translates the tools of a response into a chat's, which are all functions in one namespace."""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

import pydantic_core

from tailrace.api.dialect.body import chat_tool, vendor_tool_error
from tailrace.api.dialect.nodes import Node, node, nodes
from tailrace.api.generation import Json
from tailrace.api.responses import schemas
from tailrace.errors import InvalidRequestError

CUSTOM_PARAMETER = "input"
"""The model sees a custom tool as a function with this one string."""

_CUSTOM_SCHEMA = {
    "type": "object",
    "properties": {CUSTOM_PARAMETER: {"type": "string"}},
    "required": [CUSTOM_PARAMETER],
}
_CALLABLE = ("function", "custom")


class Callee(NamedTuple):
    """A tool as its client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class Toolset:
    def __init__(self, tools: Iterable[Node]) -> None:
        self.functions: list[Json] = []
        """For the chat."""
        self.offered: list[Json] = []
        """The caller's own objects, without those that were left out."""
        self._callees: dict[str, Callee] = {}
        self._left_out: list[str] = []
        for tool in tools:
            if tool.type == "namespace":
                namespace = tool.read(schemas.Namespace)
                for member in nodes(f"{tool.path}.tools", namespace.tools):
                    self._add(member, namespace)
            else:
                self._add(tool, None)
            if tool.type in ("namespace", *_CALLABLE):
                self.offered.append(tool.fields)

    def callee(self, function_name: str) -> Callee:
        """A model may make a name up."""
        return self._callees.get(function_name) or Callee(function_name)

    def chat_choice(self, choice: str | Json) -> str | Json:
        if isinstance(choice, str):
            if choice == "required" and self._left_out and not self.functions:
                raise vendor_tool_error(self._left_out[0])
            return choice
        given = node("tool_choice", choice)
        if given.type in _CALLABLE:
            return self._named(given)
        if given.type != "allowed_tools":
            raise vendor_tool_error(given.type)
        allowed = given.read(schemas.AllowedToolsChoice)
        listed = list(nodes("tool_choice.tools", allowed.tools))
        named = [self._named(tool) for tool in listed if tool.type in _CALLABLE]
        if not named and allowed.mode == "auto":
            return "none"
        if listed and not named:
            raise vendor_tool_error(listed[0].type)
        return {"type": "allowed_tools", "allowed_tools": {"mode": allowed.mode, "tools": named}}

    def _add(self, given: Node, namespace: schemas.Namespace | None) -> None:
        if given.type not in _CALLABLE:
            self._left_out.append(given.type)
            return
        tool: schemas.FunctionTool | schemas.CustomTool
        if given.type == "function":
            tool = given.read(schemas.FunctionTool)
            notes, parameters, strict = [tool.description], tool.parameters, tool.strict
        else:
            tool = given.read(schemas.CustomTool)
            notes, parameters, strict = [tool.description, _grammar(tool)], _CUSTOM_SCHEMA, False
        callee = Callee(tool.name, namespace.name if namespace else None, given.type == "custom")
        name = function_name(callee.name, callee.namespace)
        if self._callees.setdefault(name, callee) != callee:
            message = f"{given.path} has the name {name!r}, as another tool does"
            raise InvalidRequestError(message, given.path)
        if namespace and namespace.description and given.fields is namespace.tools[0]:
            notes.insert(0, f"About all {namespace.name} functions: {namespace.description}")
        self.functions.append(chat_tool(name, "\n\n".join(filter(None, notes)), parameters, strict))

    def _named(self, given: Node) -> Json:
        """A tool in a namespace may be chosen by its own name, if no other has that."""
        choice = given.read(schemas.NamedChoice)
        name = function_name(choice.name, choice.namespace)
        if name not in self._callees:
            matches = [key for key, callee in self._callees.items() if callee.name == name]
            name = matches[0] if len(matches) == 1 else name
        return {"type": "function", "function": {"name": name}}


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def custom_input(arguments: str) -> str:
    """The string in a custom tool's arguments, by whatever key. Failing that, all of them."""
    with contextlib.suppress(ValueError):
        parsed = pydantic_core.from_json(arguments, allow_partial="trailing-strings")
        match list(parsed.values()) if isinstance(parsed, dict) else [parsed]:
            case [str(text)]:
                return text
    return arguments


def _grammar(tool: schemas.CustomTool) -> str:
    if not tool.format or tool.format.type == "text":
        return ""
    return f"The input must match this {tool.format.syntax} grammar:\n{tool.format.definition}"
