"""Anthropic's `Message`, and the events that stream it."""

import contextlib
import hashlib

import pydantic_core

from tailrace.api import errors
from tailrace.api.dialect.blocks import Block, BlockReply, Usage
from tailrace.api.generation import Json
from tailrace.inputs.request import Request
from tailrace.inputs.tokenizer import Tokenizer
from tailrace.outputs import CompletionOutput
from tailrace.streaming.collector import Collector

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageReply(BlockReply):
    keep_alive = b'event: ping\ndata: {"type":"ping"}\n\n'

    def __init__(
        self, request: Request, tokenizer: Tokenizer, is_streamed: bool, model: str, request_id: str
    ) -> None:
        super().__init__(request, tokenizer, is_streamed)
        self._request_id = request_id
        self._content: list[Json] = []
        self._message: Json = {
            "id": request.request_id,
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": self._content,
            "stop_reason": None,
            "stop_sequence": None,
        }

    def _on_first_output(self, usage: Usage) -> None:
        self._emit({"type": "message_start", "message": self._message | {"usage": _usage(usage)}})

    def _open(self, block: Block) -> None:
        content: Json
        match block.kind:
            case "reasoning":
                content = {"type": "thinking", "thinking": "", "signature": ""}
            case "text":
                content = {"type": "text", "text": ""}
            case "call":
                content = {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}
        self._content.append(content)
        self._emit({"type": "content_block_start", "index": block.index, "content_block": content})

    async def _extend(self, block: Block, delta: str, collector: Collector) -> None:
        self._emit_delta(block, *_DELTAS[block.kind], delta)

    def _close(self, block: Block, is_complete: bool) -> None:
        content = self._content[block.index]
        text = block.text
        match block.kind:
            case "reasoning":
                # Clients send thinking back only if it has a signature. Nothing checks this one.
                signature = hashlib.sha256(text.encode()).hexdigest()
                content |= {"thinking": text, "signature": signature}
                self._emit_delta(block, "signature_delta", "signature", signature)
            case "text":
                content["text"] = text
            case "call":
                content["input"] = _input(text)
        self._emit({"type": "content_block_stop", "index": block.index})

    async def _finish(self, output: CompletionOutput, usage: Usage) -> Json:
        stop = output.stop_reason if isinstance(output.stop_reason, str) else None
        ending = {"stop_reason": self._stop_reason(output), "stop_sequence": stop}
        self._emit({"type": "message_delta", "delta": ending, "usage": _usage(usage)})
        self._emit({"type": "message_stop"})
        return self._message | ending | {"usage": _usage(usage)}

    def _fail(self, error: BaseException) -> None:
        _, event = errors.describe_for_anthropic(error, self._request_id)
        self._emit(event)

    def _emit_delta(self, block: Block, kind: str, field: str, text: str) -> None:
        delta = {"type": kind, field: text}
        self._emit({"type": "content_block_delta", "index": block.index, "delta": delta})

    def _stop_reason(self, output: CompletionOutput) -> str:
        if output.finish_reason == "length":
            was_lowered = self._request.sampling.max_tokens != self._request.params.max_tokens
            return "model_context_window_exceeded" if was_lowered else "max_tokens"
        if isinstance(output.stop_reason, str):
            return "stop_sequence"
        return "tool_use" if any(block.kind == "call" for block in self._blocks) else "end_turn"


def _input(arguments: str) -> Json:
    """Of a call that was cut short, the values that are whole, as a client reads its stream."""
    with contextlib.suppress(ValueError):
        parsed = pydantic_core.from_json(arguments or "{}", allow_inf_nan=False, allow_partial=True)
        if isinstance(parsed, dict):
            return parsed
    return {"INVALID_JSON": arguments}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output,
        "output_tokens_details": {"thinking_tokens": usage.reasoning},
    }
