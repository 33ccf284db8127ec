"""A dialect's body, which is translated into a chat's."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import create_model

from tailrace.api.generation import Json
from tailrace.api.openai.schemas import Body, BodyT, ChatBody, NeutralValues
from tailrace.errors import InvalidRequestError

_CHAT_ONLY: NeutralValues = {
    "documents": ([],),
    "logprobs": (False,),
    "max_completion_tokens": (),
    "n": (1,),
    "prompt_logprobs": (),
    "response_format": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
}
"""These are refused, unless they have a value that changes nothing."""
_TRANSLATED = {
    "include_reasoning",
    "max_tokens",
    "messages",
    "parallel_tool_calls",
    "stream_options",
    "tool_choice",
    "tools",
    "top_logprobs",
}
"""Each dialect has its own form of these, or none."""
_SHARED = [name for name in ChatBody.model_fields if name not in {*_CHAT_ONLY, *_TRANSLATED}]


def _with_shared_fields(body: type[BodyT]) -> type[BodyT]:
    of_chat = ChatBody.model_fields
    fields: Json = {name: (of_chat[name].annotation, of_chat[name]) for name in _SHARED}
    return create_model(body.__name__, __base__=body, __module__=__name__, **fields)


@_with_shared_fields
class DialectBody(Body):
    """It has all of a chat's other fields, such as `seed`, `stream_n` and `priority`."""

    stream: bool = False
    chat_template_kwargs: dict[str, Any] | None = None

    @classmethod
    def neutral_values(cls, fields: Json) -> NeutralValues:
        return ChatBody.neutral_values(fields) | _CHAT_ONLY

    def chat_body(self, **translated: object) -> ChatBody:
        """What is translated takes the place of a shared field, unless it is None."""
        shared = {name: getattr(self, name) for name in self.model_fields_set & {*_SHARED}}
        given = {name: value for name, value in translated.items() if value is not None}
        return ChatBody.from_body(shared | given)


@contextlib.contextmanager
def errors_renamed(names: Mapping[str, str]) -> Iterator[None]:
    """An error in one of these fields of the chat names the field that the caller sent."""
    try:
        yield
    except InvalidRequestError as error:
        field = re.split(r"[.\[]", error.param or "")[0]
        if field not in names:
            raise
        message = re.sub(rf"\b({'|'.join(names)})\b", lambda name: names[name[0]], str(error))
        raise type(error)(message, names[field]) from None


def chat_tool(name: str, description: str, parameters: Json, strict: bool) -> Json:
    """Every key reaches the prompt, so those that say nothing are left out."""
    fields = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {key: value for key, value in fields.items() if value}}


def chat_call(call_id: str, name: str, arguments: str | Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def json_schema_format(schema: Json) -> Json:
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def vendor_tool_error(kind: str) -> InvalidRequestError:
    message = f"tool_choice forces {kind!r:.60}, a vendor's built-in tool, which this server lacks"
    return InvalidRequestError(message, "tool_choice")
