"""Validates `tools`, `tool_choice` and `parallel_tool_calls`, and resolves them into one record."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, InstanceOf, SkipValidation

from tailrace import validation
from tailrace.errors import InvalidRequestError
from tailrace.tools.parameters import ParameterSchema, WorkBudget
from tailrace.validation import Model, Text, collection, expecting

MAX_TOOLS = 1024

_MAX_VALUES_READ = 2**16
"""By the parser, which runs on the event loop. Beyond that, a parameter may have any type."""
_NAME = re.compile(r"[\w.:/-][\w.:/ -]{0,255}")
_FUNCTION_SHAPE = '{"type": "function", "function": {"name": ...}}'


def _check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError("must be letters, digits, spaces and _ . : / -")
    return name


def _check_parameters(parameters: dict[str, Any]) -> dict[str, Any]:
    if parameters.get("type", "object") != "object":
        raise ValueError("must be the JSON Schema of an object")
    return parameters


FunctionName = Annotated[str, Field(min_length=1, max_length=256), AfterValidator(_check_name)]
ObjectSchema = Annotated[InstanceOf[dict[str, Any]], AfterValidator(_check_parameters)]


class FunctionDefinition(Model):
    name: FunctionName
    description: Text = ""
    strict: bool = False
    """Hold the arguments of every call to `parameters`."""
    parameters: ObjectSchema = Field(default_factory=dict)
    """The JSON Schema of an object."""


class Tool(Model):
    type: SkipValidation[Literal["function"]] = "function"
    function: FunctionDefinition


class NamedFunction(Model):
    name: str


class NamedToolChoice(Model):
    type: SkipValidation[Literal["function"]] = "function"
    function: NamedFunction


class AllowedTools(Model):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedToolChoice], collection(MAX_TOOLS, min_length=1, fail_fast=True)]


class AllowedToolsChoice(Model):
    type: SkipValidation[Literal["allowed_tools"]] = "allowed_tools"
    allowed_tools: AllowedTools
    function: None = None
    """A choice that has one is a `NamedToolChoice`."""


ToolList = Annotated[
    list[
        Annotated[
            Tool, expecting(_FUNCTION_SHAPE, except_in=FunctionDefinition.model_fields.keys())
        ]
    ],
    collection(MAX_TOOLS, fail_fast=True),
]
ToolChoiceOption = Annotated[
    Literal["none", "auto", "required"] | NamedToolChoice | AllowedToolsChoice,
    Field(union_mode="left_to_right"),
    expecting(f"none, auto, required or {_FUNCTION_SHAPE}"),
]


@dataclass(frozen=True, kw_only=True)
class ToolChoice:
    tools: list[dict[str, Any]]
    """The tools for the prompt, in OpenAI's form."""
    functions: list[dict[str, Any]]
    """The `function` of those that may be called."""
    is_required: bool
    is_named: bool
    allows_parallel_calls: bool

    @cached_property
    def is_strict(self) -> bool:
        return any(function.get("strict") for function in self.functions)

    @cached_property
    def schemas(self) -> dict[str, ParameterSchema]:
        budget = WorkBudget(_MAX_VALUES_READ)
        return {
            each["name"]: ParameterSchema(each.get("parameters", {}), budget)
            for each in self.functions
        }


def resolve_tool_choice(tools: Any, choice: object, parallel: bool) -> ToolChoice | None:
    """None when no tool may be called."""
    if choice == "none":
        return None
    tools = [] if tools is None else tools
    validation.validate("tools", tools, ToolList, nested_param=True)
    option = validation.validate(
        "tool_choice", "auto" if choice is None else choice, ToolChoiceOption
    )
    # From the caller's own objects, since unknown keys and the order of keys reach the prompt.
    functions = [
        {key: value for key, value in tool["function"].items() if value is not None}
        for tool in tools
    ]
    is_named = isinstance(option, NamedToolChoice)
    if is_named:
        allowed = [_find_function(option, functions)]
        is_required = True
    elif isinstance(option, AllowedToolsChoice):
        allowed = [_find_function(named, functions) for named in option.allowed_tools.tools]
        is_required = option.allowed_tools.mode == "required"
    else:
        allowed = functions
        is_required = option == "required"
    if not allowed:
        if is_required:
            raise InvalidRequestError("tool_choice is required, but there are no tools", "tools")
        return None
    return ToolChoice(
        tools=[{"type": "function", "function": function} for function in functions],
        functions=allowed,
        is_required=is_required,
        is_named=is_named,
        allows_parallel_calls=parallel and not is_named,
    )


def _find_function(choice: NamedToolChoice, functions: list[dict[str, Any]]) -> dict[str, Any]:
    name = choice.function.name
    for function in functions:
        if function["name"] == name:
            return function
    raise validation.invalid_value("tool_choice", "a function that is among the tools", name)
