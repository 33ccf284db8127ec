"""From the body of `POST /v1/responses` to an engine request and its reply."""

import time
from functools import partial
from typing import NamedTuple

import msgspec

from tailrace.api.dialect.body import errors_renamed, json_schema_format
from tailrace.api.dialect.nodes import nodes
from tailrace.api.generation import Generation, Json, RequestBuilder
from tailrace.api.openai import chat
from tailrace.api.openai.schemas import ChatBody, validate_body
from tailrace.api.responses import ids, items
from tailrace.api.responses.reply import ResponseReply, Save
from tailrace.api.responses.schemas import MAX_ITEMS, ResponsesBody, SchemaFormat
from tailrace.api.responses.store import ResponseStore
from tailrace.api.responses.tools import Toolset
from tailrace.errors import ContextLengthError, InvalidRequestError
from tailrace.frontend.served_models import ServedModel
from tailrace.inputs.request import Request

_NAMES = {
    "messages": "input",
    "structured_outputs": "text.format",
    "response_format": "text.format",
}
_MAX_REFERRED_RESPONSES = 256
_MAX_BYTES = 32 * 2**20


class Conversation(NamedTuple):
    """All that a response is made from. It needs no earlier one."""

    response_id: str
    body: ResponsesBody
    items: list[Json]
    encoded_items: bytes
    created_at: int


async def prepare(
    builder: RequestBuilder, fields: object, store: ResponseStore | None
) -> Generation:
    conversation = await read(builder, fields, store)
    if conversation.body.background:
        raise InvalidRequestError("background needs stored responses; here are none", "background")
    save = None
    if store and conversation.body.store:
        save = partial(store.save, conversation.encoded_items)
    request, reply = await build(builder, conversation, save)
    return Generation([request], reply)


async def read(
    builder: RequestBuilder, fields: object, store: ResponseStore | None
) -> Conversation:
    body, threads = validate_body(fields, ResponsesBody), builder.processor.threads
    builder.models.find(body.model)
    given = await threads.run(partial(items.read, body.input))
    earlier: list[Json] = []
    if previous := body.previous_response_id:
        earlier = await _stored_items(store, previous, "previous_response_id")
    if len(earlier) + len(given) > MAX_ITEMS:
        raise InvalidRequestError(f"the conversation has over {MAX_ITEMS} items", "input")
    response_id = ids.new_response_id()
    all_items = items.with_ids(earlier + await _resolved(given, store), response_id)
    encoded = await threads.run(partial(_encode_items, all_items))
    return Conversation(response_id, body, all_items, encoded, int(time.time()))


async def build(
    builder: RequestBuilder, conversation: Conversation, save: Save | None
) -> tuple[Request, ResponseReply]:
    body = conversation.body
    model, threads = builder.models.find(body.model), builder.processor.threads
    toolset = await threads.run(partial(_toolset, conversation))
    with errors_renamed(_NAMES):
        request = await _fitting_request(builder, conversation, toolset, model)
    settings = _settings(body, request, toolset)
    for name in ("tools", "tool_choice", "text"):  # They repeat keys that nothing has checked.
        await threads.run(partial(_encode, settings[name], name))
    reply = ResponseReply(
        request,
        builder.tokenizer,
        body.stream or body.background,
        settings=settings | {"model": model.name, "created_at": conversation.created_at},
        toolset=toolset,
        first_position=len(conversation.items),
        save=save,
    )
    return request, reply


def _encode(value: object, field: str) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        raise InvalidRequestError(
            f"{field} has a lone surrogate, which is no text", field
        ) from None


def _encode_items(all_items: list[Json]) -> bytes:
    """One by one, since a short body can refer to a long item many times."""
    parts, size = [], 0
    for item in all_items:
        parts.append(_encode(item, "input"))
        if (size := size + len(parts[-1])) > _MAX_BYTES:
            raise _too_large()
    return b"[%b]" % b",".join(parts)


def _too_large() -> InvalidRequestError:
    return InvalidRequestError(f"the conversation has over {_MAX_BYTES >> 20} MiB", "input")


async def _stored_items(store: ResponseStore | None, response_id: str, field: str) -> list[Json]:
    """Those of its input, and then of its output."""
    if store is None:
        raise InvalidRequestError(f"{field} needs stored responses, and here there are none", field)
    given, written = (
        await store.items(response_id, "input"),
        await store.items(response_id, "response"),
    )
    if given is None or written is None:
        raise InvalidRequestError(f"Previous response with id {response_id!r} not found.", field)
    return given + written


async def _resolved(given: list[Json], store: ResponseStore | None) -> list[Json]:
    """With each reference replaced by its item."""
    wanted = {item["id"] for item in given if item["type"] == "item_reference"}
    sources = {source for each in wanted if (source := ids.response_of(each))}
    if len(sources) > _MAX_REFERRED_RESPONSES:
        message = f"input refers to items of over {_MAX_REFERRED_RESPONSES} responses"
        raise InvalidRequestError(message, "input")
    known: dict[str, Json] = {}
    size = 0
    for source in sources:
        stored = await _stored_items(store, source, "input")
        missing = wanted - known.keys()
        found = {item["id"]: item for item in stored if item["id"] in missing}
        if (size := size + len(msgspec.json.encode(found))) > _MAX_BYTES:
            raise _too_large()
        known |= found
    if missing := wanted - known.keys():
        raise InvalidRequestError(f"Item with id {min(missing)!r} not found.", "input")
    return [known[item["id"]] if item["type"] == "item_reference" else item for item in given]


def _toolset(conversation: Conversation) -> Toolset:
    tools = list(nodes("tools", conversation.body.tools))
    for index, item in enumerate(conversation.items):
        if item["type"] == "additional_tools":
            tools += nodes(f"input[{index}].tools", item["tools"])
    return Toolset(tools)


async def _fitting_request(
    builder: RequestBuilder, conversation: Conversation, toolset: Toolset, model: ServedModel
) -> Request:
    body = conversation.body
    messages = await builder.processor.threads.run(partial(items.as_messages, conversation.items))
    if body.instructions:
        messages.insert(0, {"role": "system", "content": body.instructions})
    while True:
        try:
            return await chat.prepare_request(
                builder,
                _chat_body(body, messages, toolset),
                model,
                conversation.response_id,
                shorten_output=True,
            )
        except ContextLengthError:
            if body.truncation != "auto" or not (shorter := _without_early_turns(messages)):
                raise
            messages = shorter


def _without_early_turns(messages: list[Json]) -> list[Json] | None:
    """A quarter of them, so that few tries are needed. System messages and the last turn stay."""
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if len(starts) < 2:
        return None
    cut = starts[max(len(starts) // 4, 1)]
    return [m for m in messages[:cut] if m["role"] in ("system", "developer")] + messages[cut:]


def _chat_body(body: ResponsesBody, messages: list[Json], toolset: Toolset) -> ChatBody:
    shape = body.text.format
    return body.chat_body(
        messages=messages,
        stream=body.stream or body.background,
        tools=toolset.functions,
        tool_choice=toolset.chat_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        response_format=json_schema_format(shape.json_schema)
        if isinstance(shape, SchemaFormat)
        else shape.model_dump(),
        reasoning_effort=body.reasoning.effort,
        max_tokens=body.max_output_tokens,
        logprobs=body.wants_logprobs,
        top_logprobs=body.top_logprobs,
    )


def _settings(body: ResponsesBody, request: Request, toolset: Toolset) -> Json:
    """The fields of a response that repeat its request."""
    repeated = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls"}
    repeated |= {"previous_response_id", "reasoning", "text", "top_logprobs", "truncation"}
    return body.model_dump(include=repeated, by_alias=True) | {
        "background": body.background,
        "temperature": request.sampling.temperature,
        "top_p": request.sampling.top_p,
        "tool_choice": body.tool_choice,
        "tools": toolset.offered,
    }
