"""`/v1/chat/completions`"""

import time
from functools import cached_property
from typing import Any

from tailrace.api.generation import Generation, Json, RequestBuilder
from tailrace.api.openai import logprobs, reply_size
from tailrace.api.openai.choices import ChoicesReply, ChunkTemplate
from tailrace.api.openai.schemas import ChatBody
from tailrace.api.pacing import Pacer
from tailrace.frontend.served_models import ServedModel
from tailrace.inputs.request import Request
from tailrace.inputs.tokenizer import Tokenizer
from tailrace.outputs import CompletionOutput, RequestOutput, ToolCall
from tailrace.params import checked_copy
from tailrace.streaming.collector import Collector
from tailrace.tools.events import Event, Text, as_message
from tailrace.tools.reply_parser import ReplyParser

_SLICE_CHARACTERS = 256
_GOING_ON = CompletionOutput(0, "", [], None, None, finish_reason=None, stop_reason=None)


async def prepare(
    builder: RequestBuilder, body: ChatBody, model: ServedModel, request_id: str
) -> Generation:
    reply_id = f"chatcmpl-{request_id}"
    request = await prepare_request(builder, body, model, reply_id)
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    header = {"id": reply_id, "object": kind, "created": int(time.time()), "model": model.name}
    formatter = _ChatFormatter(header, body, request, builder.tokenizer)
    return Generation([request], ChoicesReply(body, formatter))


async def prepare_request(
    builder: RequestBuilder,
    body: ChatBody,
    model: ServedModel,
    reply_id: str,
    *,
    shorten_output: bool = False,
    **changes: Any,
) -> Request:
    """For every dialect. `changes` are to its sampling settings."""
    params = checked_copy(body.sampling_params(), **changes)
    streaming = body.streaming_params()
    request = await builder.prepare(
        reply_id,
        body.chat(),
        params,
        streaming,
        shorten_output=shorten_output,
        priority=body.priority,
        adapter=model.adapter,
    )
    prompt_entries = reply_size.logprobs_per_token(params.prompt_logprobs)
    (fitted,) = await reply_size.fit([request], prompt_entries, builder.tokenizer)
    return fitted


async def parse_output(parser: ReplyParser, output: CompletionOutput, pacer: Pacer) -> list[Event]:
    text = output.text
    events: list[Event] = []
    if len(text) > _SLICE_CHARACTERS:
        for start in range(0, len(text), _SLICE_CHARACTERS):
            events += parser.push(text[start : start + _SLICE_CHARACTERS], is_last=False)
            await pacer.pause_if_due()
        text = ""
    return events + parser.push(text, output.finished())


class _ChatFormatter:
    def __init__(
        self, header: Json, body: ChatBody, request: Request, tokenizer: Tokenizer
    ) -> None:
        self.header = header
        self._body = body
        # As at OpenAI, a call that the caller named ends with an ordinary "stop".
        tool_choice = request.expected.tool_choice
        self._reason_after_calls = "stop" if tool_choice and tool_choice.is_named else "tool_calls"
        self._tokenizer = tokenizer
        self._parsers = [
            ReplyParser(request.expected, request.params.skip_special_tokens)
            for _ in range(request.params.n)
        ]
        self._formatted_positions = [0] * request.params.n
        self._pacer = Pacer()
        self.has_only_text = request.params.n == 1 and not (body.logprobs or body.return_token_ids)

    @cached_property
    def _template(self) -> ChunkTemplate:
        choice = self._choice(_GOING_ON, self._parsers[0], {"content": ChunkTemplate.PLACE})
        return ChunkTemplate(self._body, self.header, choice)

    def text_chunk(self, text: str) -> bytes:
        parser = self._parsers[0]
        events = parser.push(text, is_last=False)
        if len(events) == 1 and type(events[0]) is Text:
            return self._template.with_text(events[0].text)
        return self._template.event_for(self._choice(_GOING_ON, parser, self._delta(events)))

    async def parts(
        self, prompt_index: int, output: RequestOutput, collector: Collector
    ) -> list[Json]:
        is_first = output.prompt_token_ids is not None
        parts: list[Json] = []
        if is_first and self._body.stream:
            parts += [{"choices": [_role_chunk(index)]} for index in range(len(self._parsers))]
        for completion in output.outputs:
            parser = self._parsers[completion.index]
            delta = self._delta(await parse_output(parser, completion, self._pacer))
            choice = self._choice(completion, parser, delta)
            if self._body.logprobs:
                choice["logprobs"] = await self._logprobs(completion, collector)
            parts.append({"choices": [choice]})
        if is_first:
            parts[0] |= await self._prompt_fields(collector)
        return parts

    async def _prompt_fields(self, collector: Collector) -> Json:
        fields: Json = {}
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = collector.request.prompt_token_ids
        if collector.request.params.prompt_logprobs is not None:
            log = collector.prompt_logprobs
            fields["prompt_logprobs"] = await logprobs.for_prompt(self._tokenizer, log, self._pacer)
        return fields

    async def _logprobs(self, output: CompletionOutput, collector: Collector) -> Json:
        start = self._formatted_positions[output.index]
        positions = range(start, start + len(output.token_ids))
        self._formatted_positions[output.index] = positions.stop
        log = collector.logs[output.index].logprobs
        count, as_ids = self._body.top_logprobs, self._body.return_tokens_as_token_ids
        return await logprobs.for_chat(self._tokenizer, log, positions, count, self._pacer, as_ids)

    def _choice(self, output: CompletionOutput, parser: ReplyParser, delta: Json) -> Json:
        reason = output.finish_reason
        if reason == "stop" and parser.has_calls:
            reason = self._reason_after_calls
        choice: Json = {
            "index": output.index,
            "logprobs": None,
            "finish_reason": reason,
            "stop_reason": output.stop_reason,
        }
        if self._body.stream:
            choice["delta"] = delta
        else:
            choice["message"] = {"role": "assistant", "content": None, "refusal": None} | delta
        if self._body.return_token_ids:
            choice["token_ids"] = output.token_ids
        return choice

    def _delta(self, events: list[Event]) -> Json:
        message = as_message(events)
        delta: Json = {}
        if message.reasoning and self._body.include_reasoning:
            delta["reasoning"] = message.reasoning
        if message.tool_calls:
            delta["tool_calls"] = list(map(self._tool_call, message.tool_calls))
        if message.content or not delta:
            delta["content"] = message.content
        return delta

    def _tool_call(self, part: ToolCall) -> Json:
        call: Json = {"index": part.index} if self._body.stream else {}
        if part.name is None:
            return call | {"function": {"arguments": part.arguments}}
        function = {"name": part.name, "arguments": part.arguments}
        return call | {"id": part.id, "type": "function", "function": function}


def _role_chunk(index: int) -> Json:
    delta = {"role": "assistant", "content": ""}
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
