"""A conversation's items: their one form, in which they are stored and listed, and their chat."""

from collections.abc import Iterable
from typing import Any

from tailrace.api.dialect.body import chat_call
from tailrace.api.dialect.nodes import Node, content_nodes, nodes
from tailrace.api.generation import Json
from tailrace.api.responses import ids, schemas
from tailrace.api.responses.tools import CUSTOM_PARAMETER, function_name

_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
_VENDORS_ITEMS = ("mcp_", "tool_search_", "program")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")


def read(given: str | list[Any]) -> list[Json]:
    """Validates `input`. References stay as they are, and items may still lack an id."""
    if isinstance(given, str):
        return [_message("user", _texts("input", given))]
    items = []
    for node in nodes("input", given, default_type="message"):
        if node.fields.keys() <= {"id", "type"} and not node.fields.get("type"):
            node = node._replace(type="item_reference")
        if item := _read_item(node):
            items.append(item | {"id": node.read(schemas.Item).id})
    return items


def with_ids(items: list[Json], response_id: str) -> list[Json]:
    """Paging needs them to differ, and some clients give all items the same."""
    taken: set[str] = set()
    named = []
    for position, item in enumerate(items):
        if not item.get("id") or item["id"] in taken:
            item = item | {"id": ids.item_id(response_id, item["type"], position)}
        taken.add(item["id"])
        named.append(item)
    return named


def output_text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def as_messages(items: Iterable[Json]) -> list[Json]:
    """Reasoning, text and calls in a row are one turn of the assistant, as it wrote them."""
    messages: list[Json] = []
    for item in items:
        kind = item["type"]
        if kind in _OUTPUTS:
            output = item["output"]
            content = output if isinstance(output, str) else _joined(output)
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": content})
        elif kind == "message" and item["role"] != "assistant":
            messages.append({"role": item["role"], "content": _joined(item["content"])})
        elif kind != "additional_tools" and (fields := _assistants_fields(item)):
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            _merge(messages[-1], fields)
    return messages


def _assistants_fields(item: Json) -> Json:
    if item["type"] == "message":
        return {"content": _joined(item["content"])}
    if item["type"] == "reasoning":
        text = _joined(item["content"]) or _joined(item["summary"])
        return {"reasoning": text} if text else {}
    is_function = item["type"] == "function_call"
    arguments = item["arguments"] if is_function else {CUSTOM_PARAMETER: item["input"]}
    name = function_name(item["name"], item.get("namespace"))
    return {"tool_calls": [chat_call(item["call_id"], name, arguments)]}


def _merge(message: Json, fields: Json) -> None:
    for name, value in fields.items():
        if not message.get(name):
            message[name] = value
        elif value:
            message[name] += f"\n{value}" if isinstance(value, str) else value


def _joined(parts: list[Json]) -> str:
    return "\n".join(part["text"] for part in parts)


def _read_item(node: Node) -> Json | None:
    """None for what a vendor's built-in tool did."""
    kind = node.type
    if kind == "message":
        message = node.read(schemas.Message)
        return _message(message.role, _texts(f"{node.path}.content", message.content))
    if kind == "reasoning":
        reasoning = node.read(schemas.Reasoning)
        return {
            "type": kind,
            "content": _parts("reasoning_text", _texts(f"{node.path}.content", reasoning.content)),
            "summary": _parts("summary_text", _texts(f"{node.path}.summary", reasoning.summary)),
        }
    if kind in ("function_call", "custom_tool_call"):
        call = node.read(
            schemas.FunctionCall if kind == "function_call" else schemas.CustomToolCall
        )
        return call.model_dump(exclude_none=True) | {"status": "completed"}
    if kind in _OUTPUTS:
        result = node.read(schemas.CallOutput)
        texts = _texts(f"{node.path}.output", result.output, notes_media=True)
        output = result.output if isinstance(result.output, str) else _parts("input_text", texts)
        return {"type": kind, "call_id": result.call_id, "output": output, "status": "completed"}
    if kind == "additional_tools":
        return {
            "type": kind,
            "role": "developer",
            "tools": node.read(schemas.AdditionalTools).tools,
        }
    if kind == "item_reference":
        return node.read(schemas.ItemReference).model_dump()
    if kind.endswith(("_call", "_call_output")) or kind.startswith(_VENDORS_ITEMS):
        return None
    raise node.unsupported("messages, reasoning, calls, their outputs and references")


def _message(role: str, texts: list[str]) -> Json:
    content = list(map(output_text, texts)) if role == "assistant" else _parts("input_text", texts)
    return {"type": "message", "role": role, "content": content, "status": "completed"}


def _parts(kind: str, texts: list[str]) -> list[Json]:
    return [{"type": kind, "text": text} for text in texts]


def _texts(path: str, content: str | list[Any], notes_media: bool = False) -> list[str]:
    texts = []
    for part in content_nodes(path, content):
        if part.type in _TEXT_PARTS:
            texts.append(part.read(schemas.TextPart).text)
        elif part.type == "refusal":
            texts.append(part.read(schemas.RefusalPart).refusal)
        elif notes_media:
            texts.append(part.as_note())
        else:
            raise part.unsupported("only text")
    return texts
