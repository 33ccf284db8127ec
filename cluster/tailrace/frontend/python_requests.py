"""What `LLM` and `AsyncLLM` share: from a Python caller's arguments to a request's outputs."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tailrace.errors import InvalidRequestError
from tailrace.frontend.core import FrontEnd
from tailrace.frontend.lora_requests import AdapterPins
from tailrace.frontend.python_outputs import PythonOutputs
from tailrace.inputs.chat import Chat
from tailrace.inputs.processor import Prompt
from tailrace.inputs.request import Request
from tailrace.params import SamplingParams, StreamingParams


class PreparedRequest(NamedTuple):
    request: Request
    is_chat: bool
    lora_request: object


class PythonRequests:
    def __init__(self, front_end: FrontEnd) -> None:
        self._front_end = front_end
        self.adapters = AdapterPins(front_end.models)

    def default_sampling_params(self) -> SamplingParams:
        return dataclasses.replace(self._front_end.checkpoint.defaults)

    async def prepare(
        self,
        request_id: str,
        source: Prompt | Chat,
        params: SamplingParams | None,
        streaming: StreamingParams | None = None,
        *,
        priority: int = 0,
        lora_request: object = None,
    ) -> PreparedRequest:
        adapter = await self.adapters.resolve(lora_request)
        request = await self._front_end.prepare(
            request_id, source, params, streaming, priority=priority, adapter=adapter
        )
        return PreparedRequest(request, isinstance(source, Chat), lora_request)

    def start(self, prepared: PreparedRequest) -> PythonOutputs:
        request, is_chat, lora_request = prepared
        return PythonOutputs(self._front_end, request, is_chat=is_chat, lora_request=lora_request)


def prompt_or_chat(
    given: Any,
    tools: Sequence[Mapping[str, Any]] | None,
    tool_choice: str | Mapping[str, Any] | None,
    parallel_tool_calls: bool,
    chat_template_kwargs: Mapping[str, Any] | None,
) -> Prompt | Chat:
    """A list is a conversation."""
    if isinstance(given, list | tuple):
        return Chat(
            given,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            chat_template_kwargs=chat_template_kwargs,
        )
    if tools or tool_choice or chat_template_kwargs:
        message = "tools and chat_template_kwargs need a list of messages, not a prompt"
        raise InvalidRequestError(message, "prompt")
    prompt: Prompt = given
    return prompt
