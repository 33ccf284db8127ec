"""Streaming generation for asyncio programs."""

import asyncio
import uuid
import weakref
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tailrace import validation
from tailrace.config.engine_args import AsyncEngineArgs
from tailrace.errors import InvalidRequestError
from tailrace.frontend import embedded
from tailrace.frontend.python_outputs import PythonOutputs
from tailrace.frontend.python_requests import PythonRequests, prompt_or_chat
from tailrace.inputs.processor import Messages, Prompt
from tailrace.lora_request import LoRARequest
from tailrace.outputs import RequestOutput
from tailrace.params import SamplingParams, StreamingParams

_TURNS_TO_CLOSE_A_GENERATOR = 3


@dataclass
class _ActiveRequest:
    """Holds a caller's request id. There are no outputs yet while the prompt is tokenised."""

    outputs: PythonOutputs | None = None
    is_aborted: bool = False

    @property
    def is_live(self) -> bool:
        return not self.is_aborted and not (self.outputs and self.outputs.ended)


class AsyncLLM:
    """An engine in a child process. Use it from one event loop at a time."""

    def __init__(self, engine_args: AsyncEngineArgs) -> None:
        self._front_end = embedded.start(engine_args)
        self._requests = PythonRequests(self._front_end)
        self._active: dict[str, _ActiveRequest] = {}
        self._shut_down = weakref.finalize(self, self._front_end.shutdown)

    @classmethod
    def from_engine_args(cls, engine_args: AsyncEngineArgs) -> Self:
        """Load the model, blocking until it is ready. No event loop needs to be running."""
        return cls(engine_args)

    async def generate(
        self,
        prompt: Prompt | Messages,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        streaming_params: StreamingParams | None = None,
        priority: int = 0,
        lora_request: LoRARequest | str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield the outputs of a prompt or a conversation. Closing the generator aborts it."""
        source = prompt_or_chat(
            prompt, tools, tool_choice, parallel_tool_calls, chat_template_kwargs
        )
        request_id = uuid.uuid4().hex if request_id is None else request_id
        active = await self._register(request_id)
        try:
            prepared = await self._requests.prepare(
                request_id,
                source,
                sampling_params,
                streaming_params,
                priority=priority,
                lora_request=lora_request,
            )
            active.outputs = self._requests.start(prepared)
            if active.is_aborted:
                active.outputs.abort()
            async for output in active.outputs:
                yield output
        finally:
            self._abort(active)
            if self._active.get(request_id) is active:
                del self._active[request_id]

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End requests: each reader gets a last output. Ids that are not in use are ignored."""
        for one_id in [request_id] if isinstance(request_id, str) else request_id:
            if active := self._active.get(one_id):
                self._abort(active)

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer of the model."""
        return self._front_end.tokenizer.for_caller

    def get_default_sampling_params(self) -> SamplingParams:
        return self._requests.default_sampling_params()

    async def reset_prefix_cache(self) -> bool:
        """Later requests reuse nothing that is cached now. It always succeeds."""
        self._front_end.reset_prefix_cache()
        return True

    def shutdown(self) -> None:
        """Abort every request and end the engine's process."""
        self._shut_down()

    async def _register(self, request_id: object) -> _ActiveRequest:
        if not isinstance(request_id, str):
            raise validation.invalid_value("request_id", "a string", request_id)
        for _ in range(_TURNS_TO_CLOSE_A_GENERATOR + 1):
            other = self._active.get(request_id)
            if other is None or not other.is_live:
                active = self._active[request_id] = _ActiveRequest()
                return active
            # Its reader may just have left with `break`, and asyncio closes such generators late.
            await asyncio.sleep(0)
        raise InvalidRequestError(f"request_id {request_id!r} is already in use", "request_id")

    def _abort(self, active: _ActiveRequest) -> None:
        active.is_aborted = True
        if active.outputs:
            active.outputs.abort()
