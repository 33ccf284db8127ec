"""A running request's outputs, with the fields that only Python callers get."""

import dataclasses
from typing import Self

from tailrace.frontend.core import FrontEnd
from tailrace.inputs.request import Request
from tailrace.lora_request import LoRARequest
from tailrace.outputs import ChatMessage, CompletionOutput, RequestOutput
from tailrace.params import RequestOutputKind
from tailrace.streaming.chat_outputs import ChatOutputs


class PythonOutputs:
    """Making one starts the request. The caller must `abort`, unless it gets the last output."""

    def __init__(
        self, front_end: FrontEnd, request: Request, *, is_chat: bool, lora_request: object
    ) -> None:
        self._front_end = front_end
        self._lora_request = lora_request if isinstance(lora_request, LoRARequest) else None
        self._chat: ChatOutputs | _CumulativeChatOutputs | None = None
        if is_chat:
            is_cumulative = request.params.output_kind is RequestOutputKind.CUMULATIVE
            self._chat = _CumulativeChatOutputs(request) if is_cumulative else ChatOutputs(request)
        self._collector, self._stats = front_end.start_with_stats(request)

    @property
    def ended(self) -> bool:
        return self._collector.ended

    def abort(self) -> None:
        self._front_end.abort(self._collector)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RequestOutput:
        output = await anext(self._collector)
        output.metrics = self._stats.snapshot()
        output.lora_request = self._lora_request
        if self._chat:
            self._chat.complete(output)
        return output


class _CumulativeChatOutputs:
    """Parses only what is new in each output, and adds it to the message so far."""

    def __init__(self, request: Request) -> None:
        self._deltas = ChatOutputs(request)
        count = request.params.n
        self._parsed_lengths = [0] * count
        self._texts = [""] * count
        self._messages = [ChatMessage()] * count
        self._finished: set[int] = set()

    def complete(self, output: RequestOutput) -> None:
        deltas = [self._delta(each) for each in output.outputs if each.index not in self._finished]
        self._deltas.complete(dataclasses.replace(output, outputs=deltas))
        for delta in deltas:
            assert delta.message
            self._texts[delta.index] += delta.text
            self._messages[delta.index] = _joined(self._messages[delta.index], delta.message)
        for choice in output.outputs:
            choice.text = self._texts[choice.index]
            choice.message = self._messages[choice.index]

    def _delta(self, choice: CompletionOutput) -> CompletionOutput:
        start = self._parsed_lengths[choice.index]
        self._parsed_lengths[choice.index] = len(choice.text)
        if choice.finished():
            self._finished.add(choice.index)
        return dataclasses.replace(choice, text=choice.text[start:])


def _joined(message: ChatMessage, delta: ChatMessage) -> ChatMessage:
    """A new message, since the old one may have been yielded."""
    calls = {call.index: call for call in message.tool_calls}
    for part in delta.tool_calls:
        begun = calls.get(part.index)
        calls[part.index] = (
            dataclasses.replace(begun, arguments=begun.arguments + part.arguments)
            if begun
            else part
        )
    return ChatMessage(
        reasoning=message.reasoning + delta.reasoning,
        content=message.content + delta.content,
        tool_calls=list(calls.values()),
    )
