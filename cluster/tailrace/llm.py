"""Generation for programs without asyncio."""

import asyncio
import itertools
import os
import time
import traceback
import weakref
from collections.abc import Awaitable, Callable, Generator, Iterable, Mapping, Sequence
from functools import partial, wraps
from typing import Any, ParamSpec, Self, TypeVar

from tqdm.auto import tqdm

from tailrace import validation
from tailrace.config.engine_args import AsyncEngineArgs
from tailrace.errors import InvalidRequestError
from tailrace.frontend import embedded
from tailrace.frontend.loop_thread import LoopThread
from tailrace.frontend.python_outputs import PythonOutputs
from tailrace.frontend.python_pooling import PythonPooling
from tailrace.frontend.python_requests import PreparedRequest, PythonRequests, prompt_or_chat
from tailrace.inputs.chat import Chat
from tailrace.inputs.processor import Messages, Prompt
from tailrace.lora_request import LoRARequest
from tailrace.outputs import EmbeddingRequestOutput, RequestOutput, ScoringRequestOutput
from tailrace.params import (
    PoolingParams,
    RequestOutputKind,
    SamplingParams,
    StreamingParams,
    checked_copy,
)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
UseTqdm = bool | Callable[..., Any]
"""Or what makes the bar, in place of `tqdm`."""
LoRARequests = LoRARequest | str | Sequence[LoRARequest | str | None] | None


def _kept_out_of_tracebacks(method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A notebook keeps its last traceback, whose frames would keep the engine running."""

    @wraps(method)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            del args
            raise

    return call


class LLM:
    """An engine in a child process. Its methods block, and may be called from several threads.

    The keyword arguments are those of `AsyncEngineArgs`.
    """

    def __init__(self, model: str | os.PathLike[str], **engine_args: Any) -> None:
        self._front_end = embedded.start(AsyncEngineArgs(model, **engine_args))
        self._requests = PythonRequests(self._front_end)
        self._request_ids = map(str, itertools.count())
        self._pooling = PythonPooling(self._front_end, self._requests.adapters, self._request_ids)
        self._thread = LoopThread(self._front_end)
        weakref.finalize(self, self._thread.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    @_kept_out_of_tracebacks
    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: LoRARequests = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """One finished output for each prompt, in order. Settings are for all, or one each."""
        is_single = isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable)
        listed: list[Any] = [prompts] if is_single else list(prompts)
        return self._generate(listed, sampling_params, use_tqdm, lora_request, priority)

    @_kept_out_of_tracebacks
    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: LoRARequests = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Like `generate`, for one conversation or a list of them. Each choice has a `message`."""
        is_batch = isinstance(messages, Sequence) and messages and _is_list(messages[0])
        chat = partial(
            Chat,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            chat_template_kwargs=chat_template_kwargs,
        )
        chats = [chat(one) for one in messages] if is_batch else [chat(messages)]
        return self._generate(chats, sampling_params, use_tqdm, lora_request)

    def stream(
        self,
        prompt: Prompt | Messages,
        sampling_params: SamplingParams | None = None,
        *,
        streaming_params: StreamingParams | None = None,
        lora_request: LoRARequest | str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[RequestOutput, None, None]:
        """Yield the deltas of a prompt or a conversation. Leaving the loop aborts the request."""
        try:
            source = prompt_or_chat(
                prompt, tools, tool_choice, parallel_tool_calls, chat_template_kwargs
            )
            params = checked_copy(sampling_params, output_kind=RequestOutputKind.DELTA)
            yield from self._stream(source, params, streaming_params, lora_request)
        except BaseException as error:  # As in `_kept_out_of_tracebacks`.
            traceback.clear_frames(error.__traceback__)
            del self
            raise

    @_kept_out_of_tracebacks
    def embed(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: UseTqdm = True,
        lora_request: LoRARequest | str | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """An embedding for each prompt, in order."""
        pooling, wait = self._pooling, self._thread.wait
        settings = wait(
            pooling.settings("prompts", pooling_params, truncate_prompt_tokens, lora_request)
        )
        return wait(pooling.embed(prompts, settings, partial(_make_bar, use_tqdm)))

    @_kept_out_of_tracebacks
    def score(
        self,
        data_1: str | Iterable[str],
        data_2: str | Iterable[str],
        /,
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: UseTqdm = True,
        lora_request: LoRARequest | str | None = None,
    ) -> list[ScoringRequestOutput]:
        """A score for each document in `data_2`, against one query or its own."""
        pooling, wait = self._pooling, self._thread.wait
        settings = wait(
            pooling.settings("data_2", pooling_params, truncate_prompt_tokens, lora_request)
        )
        return wait(pooling.score(data_1, data_2, settings, partial(_make_bar, use_tqdm)))

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer of the model."""
        return self._front_end.tokenizer.for_caller

    def get_default_sampling_params(self) -> SamplingParams:
        return self._requests.default_sampling_params()

    def reset_prefix_cache(self) -> bool:
        """Later requests reuse nothing that is cached now. It always succeeds."""
        self._front_end.reset_prefix_cache()
        return True

    def shutdown(self) -> None:
        """Abort every request and end the engine's process."""
        self._thread.stop()

    def _stream(
        self,
        source: Prompt | Chat,
        params: SamplingParams,
        streaming: StreamingParams | None,
        lora_request: object,
    ) -> Generator[RequestOutput, None, None]:
        requests, request_id = self._requests, next(self._request_ids)
        prepare = requests.prepare(request_id, source, params, streaming, lora_request=lora_request)
        prepared = self._thread.wait(prepare)
        started: list[PythonOutputs] = []

        async def next_output() -> RequestOutput | None:
            if not started:
                started.append(requests.start(prepared))
            return await anext(started[0], None)

        def abort() -> None:
            for outputs in started:
                outputs.abort()

        try:
            while output := self._thread.wait(next_output()):
                yield output
                if output.finished:
                    return
        finally:
            self._thread.call_soon(abort)

    def _generate(
        self,
        sources: Sequence[Prompt | Chat],
        params: object,
        use_tqdm: UseTqdm,
        lora_request: object,
        priority: object = None,
    ) -> list[RequestOutput]:
        requests, request_ids, count = self._requests, self._request_ids, len(sources)
        each_params = _one_each("sampling_params", "SamplingParams", params, count)
        adapters = _one_each("lora_request", "LoRARequest", lora_request, count)
        priorities = _one_each("priority", "integer", priority or 0, count)

        async def prepare(index: int) -> PreparedRequest:
            return await requests.prepare(
                next(request_ids),
                sources[index],
                checked_copy(each_params[index], output_kind=RequestOutputKind.FINAL_ONLY),
                priority=priorities[index],
                lora_request=adapters[index],
            )

        # One bad prompt should be found before any work is spent on the others.
        prepared = self._thread.wait(_prepare_all(prepare, count))
        with _make_bar(use_tqdm, count) as bar:
            return self._thread.wait(_finish_all(requests, prepared, bar))


def _make_bar(use_tqdm: UseTqdm, total: int) -> Any:
    make = use_tqdm if callable(use_tqdm) else partial(tqdm, disable=not use_tqdm)
    return make(total=total, desc="Processed prompts")


def _one_each(name: str, kind: str, given: object, count: int) -> Sequence[Any]:
    each = given if isinstance(given, list | tuple) else [given] * count
    if len(each) != count:
        expected = f"one {kind}, or a list of {count} (one for each prompt)"
        raise validation.invalid_value(name, expected, len(each))
    return each


async def _prepare_all(prepare: Callable[[int], Awaitable[Result]], count: int) -> list[Result]:
    prepared = []
    for index in range(count):
        try:
            prepared.append(await prepare(index))
        except InvalidRequestError as error:
            if count > 1:
                error.args = (f"prompt {index}: {error}",)
            raise
    return prepared


async def _finish_all(
    requests: PythonRequests, prepared: list[PreparedRequest], bar: Any
) -> list[RequestOutput]:
    began = time.monotonic()
    read = written = 0

    async def finish(one: PreparedRequest) -> RequestOutput:
        nonlocal read, written
        outputs = requests.start(one)
        try:
            output = await anext(outputs)
        finally:
            outputs.abort()
        read += len(one.request.prompt_token_ids)
        written += sum(len(choice.token_ids) for choice in output.outputs)
        seconds = time.monotonic() - began
        rates = f"{read / seconds:.0f} tokens/s in, {written / seconds:.0f} out"
        bar.set_postfix_str(rates, refresh=False)
        bar.update()
        return output

    tasks = [asyncio.create_task(finish(one)) for one in prepared]
    try:
        return await asyncio.gather(*tasks)
    finally:
        # After one failure `gather` leaves the rest running, with nobody to read them.
        for task in tasks:
            task.cancel()


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple)
