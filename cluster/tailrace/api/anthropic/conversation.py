"""Translates Anthropic's messages and tools into a chat's."""

from collections.abc import Iterable
from typing import Any

from tailrace import validation
from tailrace.api.anthropic import schemas
from tailrace.api.dialect.body import chat_call, chat_tool, json_schema_format, vendor_tool_error
from tailrace.api.dialect.nodes import Node, content_nodes, nodes
from tailrace.api.generation import Json
from tailrace.api.openai.schemas import ChatBody

_BILLING_HEADER = "x-anthropic-billing-header"
_TEXTUAL = ("text", "document", "search_result", "tool_reference")


def as_chat_body(body: schemas.CountTokensBody, **settings: object) -> ChatBody:
    """Blocks."""
    messages = _messages(body.system, body.messages)
    last = messages[-1] if messages else {}
    is_prefill = last.get("role") == "assistant" and "tool_calls" not in last
    if is_prefill and not last["content"]:  # There is nothing to go on from.
        is_prefill = False
        messages.pop()
    tools = list(nodes("tools", body.tools, default_type="custom"))
    variables = {"enable_thinking": body.thinking.type != "disabled"} if body.thinking else {}
    output_format = body.output_config.format or body.output_format
    return body.chat_body(
        messages=messages,
        continue_final_message=is_prefill or None,
        tools=[_tool(tool) for tool in tools if tool.type == "custom"],
        tool_choice=_tool_choice(body.tool_choice, tools),
        parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
        chat_template_kwargs=variables | (body.chat_template_kwargs or {}),
        reasoning_effort=body.output_config.effort,
        response_format=output_format and json_schema_format(output_format.json_schema),
        **settings,
    )


def _messages(system: str | list[Any], given: list[Any]) -> list[Json]:
    """A late system message keeps its place, so that the prompt before it stays cached."""
    turns: list[tuple[str, list[Node]]] = [("system", list(content_nodes("system", system)))]
    for node in nodes("messages", given, default_type="message"):
        message = node.read(schemas.Message)
        if message.role != turns[-1][0]:
            turns.append((message.role, []))
        turns[-1][1].extend(content_nodes(f"{node.path}.content", message.content))
    translate = {"system": _system_turn, "user": _user_turn, "assistant": _assistant_turn}
    return [message for role, blocks in turns for message in translate[role](blocks)]


def _system_turn(blocks: list[Node]) -> list[Json]:
    """Claude Code's billing line changes with each call, and would spoil the prefix cache."""
    texts = (
        text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text
        for text in map(_text, blocks)
    )
    content = _joined(texts)
    return [{"role": "system", "content": content}] if content else []


def _user_turn(blocks: list[Node]) -> list[Json]:
    """Results come first, since templates want them right after their calls."""
    results = [_tool_result(block) for block in blocks if block.type == "tool_result"]
    content = _joined(_text(block) for block in blocks if block.type != "tool_result")
    return [*results, {"role": "user", "content": content}] if content or not results else results


def _assistant_turn(blocks: list[Node]) -> list[Json]:
    texts, thoughts, calls = [], [], []
    for block in blocks:
        if block.type == "thinking":
            thoughts.append(block.read(schemas.ThinkingBlock).thinking)
        elif block.type == "tool_use":
            use = block.read(schemas.ToolUseBlock)
            calls.append(chat_call(use.id, use.name, use.input))
        # Only its vendor can read redacted thinking, or what a built-in tool did.
        elif not block.type.endswith(("redacted_thinking", "_tool_use", "_tool_result")):
            texts.append(_text(block))
    optional = {"reasoning": _joined(thoughts), "tool_calls": calls}
    message = {"role": "assistant", "content": _joined(texts)}
    return [message | {name: value for name, value in optional.items() if value}]


def _tool_result(block: Node) -> Json:
    result = block.read(schemas.ToolResultBlock)
    parts = content_nodes(f"{block.path}.content", result.content)
    text = _joined(_text(part) if _is_textual(part) else part.as_note() for part in parts)
    content = f"Error: {text}" if result.is_error else text
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}


def _is_textual(block: Node) -> bool:
    source = block.fields.get("source")
    is_pdf = isinstance(source, dict) and source.get("type") in ("base64", "url", "file")
    return block.type in _TEXTUAL and not is_pdf


def _text(block: Node) -> str:
    match block.type:
        case "text":
            return block.read(schemas.TextBlock).text
        case "tool_reference":
            return block.read(schemas.ToolReferenceBlock).tool_name
        case "document":
            document = block.read(schemas.DocumentBlock)
            parts = content_nodes(f"{block.path}.source.content", document.source.content)
            head = [document.title, document.context, document.source.data]
            return _joined([*head, *map(_text, parts)])
        case "search_result":
            found = block.read(schemas.SearchResultBlock)
            parts = content_nodes(f"{block.path}.content", found.content)
            return _joined([found.title, found.source, *map(_text, parts)])
    raise block.unsupported("only text here")


def _joined(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts))


def _tool(node: Node) -> Json:
    tool = node.read(schemas.Tool)
    return chat_tool(tool.name, tool.description, tool.input_schema, tool.strict)


def _tool_choice(choice: schemas.ToolChoice, tools: list[Node]) -> str | Json:
    if choice.type in ("auto", "none"):
        return choice.type
    if choice.type == "tool" and choice.name is None:
        raise validation.invalid_value("tool_choice.name", "the name of a tool", None)
    is_any = choice.type == "any"
    forced = [tool for tool in tools if is_any or tool.fields.get("name") == choice.name]
    if forced and all(tool.type != "custom" for tool in forced):
        raise vendor_tool_error(forced[0].type)
    return "required" if is_any else {"type": "function", "function": {"name": choice.name}}
