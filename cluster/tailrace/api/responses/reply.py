"""OpenAI's `Response`, and the events that stream it."""

import time
from collections.abc import Awaitable, Callable

from tailrace.api import errors
from tailrace.api.dialect.blocks import Block, BlockReply, Usage
from tailrace.api.generation import Json
from tailrace.api.responses import ids
from tailrace.api.responses.items import output_text
from tailrace.api.responses.logprobs import TextLogprobs
from tailrace.api.responses.tools import Toolset, custom_input
from tailrace.api.streaming import KEEP_ALIVE_COMMENT
from tailrace.inputs.request import Request
from tailrace.inputs.tokenizer import Tokenizer
from tailrace.outputs import CompletionOutput
from tailrace.streaming.collector import Collector

Save = Callable[[Json], Awaitable[bool]]
"""Stores a finished response, and says whether that worked."""

_STREAMED_FIELDS = {
    "message": "response.output_text",
    "reasoning": "response.reasoning_text",
    "function_call": "response.function_call_arguments",
    "custom_tool_call": "response.custom_tool_call_input",
}
"""For each type of item, the name of its events without `.delta` or `.done`."""


class ResponseReply(BlockReply):
    keep_alive = KEEP_ALIVE_COMMENT

    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer,
        is_streamed: bool,
        *,
        settings: Json,
        toolset: Toolset,
        first_position: int,
        save: Save | None,
    ) -> None:
        """`settings` are the fields that repeat the request. Ids count from `first_position`."""
        super().__init__(request, tokenizer, is_streamed, id_seed=request.request_id)
        self._toolset = toolset
        self._first_position = first_position
        self._save = save
        self.num_events = 0
        self._output: list[Json] = []
        self.response: Json = {
            "id": request.request_id,
            "object": "response",
            "completed_at": None,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "usage": None,
            "store": save is not None or settings["background"],
            **settings,
        }
        has_logprobs = request.params.logprobs is not None
        self._logprobs = TextLogprobs(request, tokenizer, self._pacer) if has_logprobs else None

    def _on_accepted(self) -> None:
        self._event("response.created", response=self.response)
        self._event("response.in_progress", response=self.response)

    def _open(self, block: Block) -> None:
        fields = self._empty_item(block)
        position = self._first_position + block.index
        item_id = ids.item_id(self._request.request_id, fields["type"], position)
        self._output.append({"id": item_id, **fields, "status": "in_progress"})
        self._event("response.output_item.added", output_index=block.index, item=self._output[-1])
        if block.kind != "call":
            self._item_event(block, "response.content_part.added", part=_part(block, ""))

    async def _extend(self, block: Block, delta: str, collector: Collector) -> None:
        kind = self._output[-1]["type"]
        fields: Json = {"delta": delta}
        if kind == "message":
            log = collector.logs[0]
            fields["logprobs"] = await self._logprobs.take(delta, log) if self._logprobs else []
        if kind != "custom_tool_call":  # Its input is inside the JSON.
            self._item_event(block, f"{_STREAMED_FIELDS[kind]}.delta", **fields)

    def _close(self, block: Block, is_complete: bool) -> None:
        item = self._output[-1]
        self._fill(item, block, "completed" if is_complete else "incomplete")
        name = _STREAMED_FIELDS[item["type"]]
        if item["type"] == "function_call":
            self._item_event(block, f"{name}.done", name=item["name"], arguments=item["arguments"])
        elif item["type"] == "custom_tool_call":
            self._item_event(block, f"{name}.delta", delta=item["input"])
            self._item_event(block, f"{name}.done", input=item["input"])
        else:
            (part,) = item["content"]
            fields = {key: part[key] for key in ("text", "logprobs") if key in part}
            self._item_event(block, f"{name}.done", **fields)
            self._item_event(block, "response.content_part.done", part=part)
        self._event("response.output_item.done", output_index=block.index, item=item)

    async def _finish(self, output: CompletionOutput, usage: Usage) -> Json:
        is_complete = output.finish_reason == "stop"
        if not self._output:  # Clients look for a message.
            empty = Block(0, "text")
            self._open(empty)
            self._close(empty, is_complete)
        response = self.response | {"usage": _usage(usage)}
        if is_complete:
            response |= {"status": "completed", "completed_at": int(time.time())}
        else:
            details = {"reason": "max_output_tokens"}
            response |= {"status": "incomplete", "incomplete_details": details}
        # First, since a client may go on from the response as soon as it has it.
        if self._save:
            response["store"] = await self._save(response)
        self._event(f"response.{response['status']}", response=response)
        self.response = response
        return response

    def _fail(self, error: BaseException) -> None:
        if self.num_events == 0:
            self._on_accepted()
        if self._output and self._output[-1]["status"] == "in_progress":
            self._fill(self._output[-1], self._blocks[-1], "incomplete")
        self.response, events = failure(self.response, error)
        for kind, fields in events.items():
            self._event(kind, **fields)

    def _empty_item(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "message", "role": "assistant", "content": []}
        if block.kind == "reasoning":
            return {"type": "reasoning", "summary": [], "content": []}
        callee = self._toolset.callee(block.name)
        call = {"call_id": block.call_id, "name": callee.name}
        if callee.namespace:
            call["namespace"] = callee.namespace
        if callee.is_custom:
            return {"type": "custom_tool_call", **call, "input": ""}
        return {"type": "function_call", **call, "arguments": ""}

    def _fill(self, item: Json, block: Block, status: str) -> None:
        item["status"] = status
        if item["type"] == "function_call":
            item["arguments"] = block.text
        elif item["type"] == "custom_tool_call":
            item["input"] = custom_input(block.text)
        else:
            item["content"] = [_part(block, block.text)]
            if block.kind == "text" and self._logprobs:
                item["content"][0]["logprobs"] = self._logprobs.take_all()

    def _item_event(self, block: Block, kind: str, **fields: object) -> None:
        if block.kind != "call":
            fields["content_index"] = 0
        self._event(kind, item_id=self._output[-1]["id"], output_index=block.index, **fields)

    def _event(self, kind: str, **fields: object) -> None:
        self._emit({"type": kind, "sequence_number": self.num_events, **fields})
        self.num_events += 1


def failure(response: Json, error: BaseException) -> tuple[Json, dict[str, Json]]:
    """The response once it has failed, and the fields of its last events by their type."""
    _, body = errors.describe(error)
    fields = {name: body["error"][name] for name in ("code", "message", "param")}
    cause = {"code": "server_error", "message": fields["message"]}
    failed = response | {"status": "failed", "error": cause, "store": response["background"]}
    # The openai client raises only at an event that has `error`, which its own type lacks.
    return failed, {"error": fields | body, "response.failed": {"response": failed}}


def _part(block: Block, text: str) -> Json:
    return output_text(text) if block.kind == "text" else {"type": "reasoning_text", "text": text}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.output,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.prompt + usage.output,
    }
