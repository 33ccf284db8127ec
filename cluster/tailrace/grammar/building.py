"""One grammar for a whole reply: reasoning, then an answer in the caller's format or tool calls."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from llguidance.gbnf_to_lark import any_to_lark

from tailrace import validation
from tailrace.errors import InvalidRequestError
from tailrace.grammar import schemas
from tailrace.grammar.checking import MAX_GRAMMAR_BYTES, too_large
from tailrace.grammar.gemma_arguments import GemmaArguments
from tailrace.grammar.rules import Rules, quoted, regex
from tailrace.grammar.tagged_arguments import TaggedArguments
from tailrace.params import StructuredOutputsParams
from tailrace.tools.expected_reply import ExpectedReply
from tailrace.tools.formats.base import CallFormat
from tailrace.tools.formats.gemma import Gemma
from tailrace.tools.formats.tagged import TaggedFormat
from tailrace.tools.parameters import ParameterSchema, SchemaError, WorkBudget
from tailrace.tools.tool_choice import ToolChoice

MAX_CALLS = 32

_MAX_VALUES_READ = 2**21
_MAX_GRAMMAR_CHARACTERS = 2**16  # Translating EBNF takes seconds beyond that.


def build(
    output: StructuredOutputsParams | None, expected: ExpectedReply, marker_ids: Mapping[str, int]
) -> str | None:
    """None when the reply is unconstrained."""
    tool_choice = expected.tool_choice
    call_format = expected.call_format
    is_required = tool_choice and tool_choice.is_required
    if not (output or is_required or (tool_choice and tool_choice.is_strict)):
        return None
    field = "tools" if tool_choice and (is_required or not output) else "structured_outputs"
    rules = Rules(field, call_format.tokens(expected.reasoning_tags), marker_ids)
    placeholders = {}
    alternatives = []
    if tool_choice:
        placeholders["CALLS"] = _calls(rules, tool_choice, call_format)
        if is_required or output:
            alternatives.append(f"{call_format.marker}CALLS")
        else:
            alternatives.append(call_format.text_or_calls())
            if expected.is_answer_open and call_format.answer_header:
                alternatives.append("TEXT")
    if output and not is_required:
        placeholders["ANSWER"] = rules.include(_answer(output))
        alternatives.append("ANSWER" if expected.is_answer_open else call_format.answer())
    pattern = f"{_opening(expected)}({'|'.join(alternatives)})"
    # The engine's grammars end only on the tokens that the checkpoint lists as EOS.
    if stops := [token for token in call_format.stop_tokens if rules.is_token(token)]:
        pattern += f"({'|'.join(stops)})?"
    return rules.finish(rules.pattern(pattern, placeholders))


def with_free_arguments(expected: ExpectedReply) -> ExpectedReply | None:
    """Each tool that is not strict takes any object. None if all are strict."""
    choice = expected.tool_choice
    if choice is None or all(function.get("strict") for function in choice.functions):
        return None
    functions = [
        each if each.get("strict") else each | {"parameters": {"type": "object"}}
        for each in choice.functions
    ]
    return expected._replace(tool_choice=dataclasses.replace(choice, functions=functions))


def _opening(expected: ExpectedReply) -> str:
    """The pattern of all that comes before the answer or the calls."""
    tags = expected.reasoning_tags
    lead = "" if expected.is_answer_open else expected.call_format.lead
    thought = f"TEXT{tags.end}{tags.after}"
    if expected.thinking == "begun":
        return thought
    return f"{lead}({tags.start}{thought})?" if expected.thinking == "possible" else lead


def _calls(rules: Rules, tool_choice: ToolChoice, call_format: CallFormat) -> str:
    _check_size("tools", [function.get("parameters") for function in tool_choice.functions])
    budget = WorkBudget(_MAX_VALUES_READ)
    alternatives = []
    for function in tool_choice.functions:
        placeholders = {
            "NAME": quoted(function["name"]),
            '"NAME"': quoted(quoted(function["name"])),
            "ARGUMENTS": _arguments(rules, function, call_format, budget),
        }
        alternatives.append(rules.pattern(call_format.call, placeholders))
    calls = call = rules.rule(" | ".join(alternatives))
    if tool_choice.allows_parallel_calls and call_format.between is not None:
        calls += f" ({rules.pattern(call_format.between)} {call}){{0,{MAX_CALLS - 1}}}"
    return rules.rule(rules.pattern(call_format.calls, {"CALL": calls}))


def _arguments(
    rules: Rules, function: dict[str, Any], call_format: CallFormat, budget: WorkBudget
) -> str:
    is_strict = function.get("strict", False)
    given = {"type": "object"} | (function.get("parameters") or {"properties": {}})
    schema = schemas.prepare("tools", given, is_strict=is_strict)
    parameters = ParameterSchema(schema, budget)
    try:
        if isinstance(call_format, TaggedFormat):
            return TaggedArguments(rules, parameters, is_strict, call_format).build()
        if isinstance(call_format, Gemma):
            return GemmaArguments(rules, parameters, is_strict).build()
    except SchemaError as error:
        message = f"tools cannot be enforced: the schema of {function['name']} has {error}"
        raise InvalidRequestError(message, "tools") from None
    return rules.include({"json_schema": schema})


def _check_size(field: str, given: object) -> None:
    if validation.exceeds_size(given, MAX_GRAMMAR_BYTES, with_text=True):
        raise too_large(field)


def _answer(output: StructuredOutputsParams) -> dict[str, Any]:
    _check_size("structured_outputs", list(vars(output).values()))
    if output.regex is not None:
        return {"lark_grammar": f"start: {regex(output.regex)}"}
    if output.grammar is not None:
        return {"lark_grammar": _as_lark(output.grammar)}
    if output.choice is not None:
        # As one terminal, since a rule takes only so many alternatives.
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, output.choice))}"}
    whitespace = output.whitespace_pattern or schemas.BOUNDED_WHITESPACE
    schema = schemas.prepare(
        "structured_outputs",
        {"type": "object"} if output.json is None else output.json,
        whitespace=None if output.disable_any_whitespace else whitespace,
        always_close=output.disable_additional_properties,
    )
    return {"json_schema": schema}


def _as_lark(grammar: str) -> str:
    """From Lark's syntax, or the EBNF of llama.cpp and XGrammar."""
    field = "structured_outputs"
    if len(grammar) > _MAX_GRAMMAR_CHARACTERS:
        message = f"{field}.grammar has over {_MAX_GRAMMAR_CHARACTERS} characters"
        raise InvalidRequestError(message, field)
    try:
        return any_to_lark(grammar.removeprefix("\ufeff"))
    except Exception as error:  # Its parser raises plain ones.
        message = f"{field}.grammar is neither EBNF nor Lark: {error!s:.300}"
        raise InvalidRequestError(message, field) from None
