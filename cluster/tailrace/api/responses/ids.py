"""An item's id holds that of its response, so that a reference to it needs no index."""

import re
import secrets

_RESPONSE_PREFIX = "resp_"
_ITEM_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
    "additional_tools": "at",
}
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})[0-9a-f]+")


def new_response_id() -> str:
    """Never the request's id, which its caller may choose: this one opens a conversation."""
    return _RESPONSE_PREFIX + secrets.token_hex(16)


def item_id(response_id: str, item_type: str, position: int) -> str:
    """`position` counts the conversation's items, and then the output's."""
    return f"{_ITEM_PREFIXES[item_type]}_{response_id.removeprefix(_RESPONSE_PREFIX)}{position:04x}"


def response_of(item_id: str) -> str | None:
    match = _ITEM_ID.fullmatch(item_id)
    return _RESPONSE_PREFIX + match[1] if match else None
