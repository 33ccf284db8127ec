"""`/v1/completions`"""

import dataclasses
import time
from functools import cached_property
from typing import Any, NamedTuple

from tailrace import validation
from tailrace.api.generation import Generation, Json, RequestBuilder
from tailrace.api.openai import reply_size
from tailrace.api.openai.choices import ChoicesReply, ChunkTemplate
from tailrace.api.openai.logprobs import Columns, CompletionLogprobs, for_prompt
from tailrace.api.openai.schemas import MAX_CHOICES_PER_REQUEST, PROMPT_KINDS, CompletionBody
from tailrace.api.pacing import Pacer
from tailrace.errors import InvalidRequestError
from tailrace.frontend.served_models import ServedModel
from tailrace.inputs.processor import Prompt
from tailrace.inputs.request import Request
from tailrace.inputs.tokenizer import Tokenizer
from tailrace.outputs import CompletionOutput, RequestOutput
from tailrace.params import SamplingParams
from tailrace.streaming.collector import Collector

_SLICE_TOKENS = 512


async def prepare(
    builder: RequestBuilder, body: CompletionBody, model: ServedModel, request_id: str
) -> Generation:
    params = body.sampling_params()
    streaming = body.streaming_params()
    prompts = _prompts(body, params.n)
    if body.echo and params.logprobs is not None and params.prompt_logprobs is None:
        params = dataclasses.replace(params, prompt_logprobs=params.logprobs)
    reply_id = f"cmpl-{request_id}"
    shorten = "max_tokens" not in body.model_fields_set
    requests: list[Request] = []
    pacer = Pacer()
    for prompt in prompts:
        request = await builder.prepare(
            reply_id,
            prompt,
            params,
            streaming,
            shorten_output=shorten,
            priority=body.priority,
            adapter=model.adapter,
        )
        if requests:
            sampling = request.sampling._replace(grammar=requests[0].sampling.grammar)
            request = dataclasses.replace(request, params=requests[0].params, sampling=sampling)
        elif params.structured_outputs:  # All prompts share the first one's grammar.
            params = dataclasses.replace(params, structured_outputs=None)
        requests.append(request)
        await pacer.pause_if_due()
    requests = await reply_size.fit(requests, _prompt_entries(body, params), builder.tokenizer)
    header = {"id": reply_id, "object": "text_completion", "created": int(time.time())}
    header["model"] = model.name
    formatter = _CompletionFormatter(header, body, params, builder.tokenizer)
    return Generation(requests, ChoicesReply(body, formatter))


def _prompts(body: CompletionBody, n: int) -> list[Prompt]:
    listed: list[Any] = [body.prompt]
    if isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list):
        listed = body.prompt
    if len(listed) * n > MAX_CHOICES_PER_REQUEST:
        message = f"{len(listed)} prompts with n={n} are over {MAX_CHOICES_PER_REQUEST} choices"
        raise InvalidRequestError(message, "prompt")
    if not all(isinstance(prompt, str | list) for prompt in listed):
        raise validation.invalid_value("prompt", PROMPT_KINDS, body.prompt)
    settings = {"cache_salt": body.cache_salt, "add_special_tokens": body.add_special_tokens}
    return [
        {"prompt" if isinstance(one, str) else "prompt_token_ids": one, **settings}
        for one in listed
    ]


def _prompt_entries(body: CompletionBody, params: SamplingParams) -> int:
    """Every choice repeats what the reply says of its prompt."""
    logprobs = reply_size.logprobs_per_token(params.prompt_logprobs)
    entries = 1 if body.return_token_ids else 0
    if body.echo:
        entries += 1 if params.logprobs is None else logprobs
    if "prompt_logprobs" in body.model_fields_set:
        entries += logprobs
    return params.n * entries


class _ChoicePrefix(NamedTuple):
    """What all choices of a prompt begin with: its ids, logprobs or echo, as asked for."""

    fields: Json
    text: str
    logprobs: Columns


_NO_PREFIX = _ChoicePrefix(fields={}, text="", logprobs={})


class _CompletionFormatter:
    def __init__(
        self, header: Json, body: CompletionBody, params: SamplingParams, tokenizer: Tokenizer
    ) -> None:
        self.header = header
        self._body = body
        self._params = params
        self._tokenizer = tokenizer
        # A prompt's choices may begin at different times.
        self._prefixes: dict[int, _ChoicePrefix] = {}
        self._begun: set[int] = set()
        self._logprobs: dict[int, CompletionLogprobs] = {}
        self._pacer = Pacer()
        self.has_only_text = params.n == 1 and params.logprobs is None and not body.return_token_ids

    @cached_property
    def _template(self) -> ChunkTemplate:
        output = CompletionOutput(0, ChunkTemplate.PLACE, [], None, None, None, None)
        return ChunkTemplate(self._body, self.header, self._choice(0, output, _NO_PREFIX))

    def text_chunk(self, text: str) -> bytes:
        return self._template.with_text(text)

    async def parts(
        self, prompt_index: int, output: RequestOutput, collector: Collector
    ) -> list[Json]:
        parts = []
        for completion in output.outputs:
            index = prompt_index * self._params.n + completion.index
            prefix = _NO_PREFIX
            if index not in self._begun:
                prefix = await self._begin(index, prompt_index, collector)
            choice = self._choice(index, completion, prefix)
            if self._logprobs:
                log = collector.logs[completion.index].logprobs
                count = len(completion.token_ids)
                logprobs = self._logprobs[index]
                choice["logprobs"] = await logprobs.format(log, count, prefix.logprobs)
            parts.append({"choices": [choice]})
        return parts

    def _choice(self, index: int, output: CompletionOutput, prefix: _ChoicePrefix) -> Json:
        choice: Json = {
            "index": index,
            "text": prefix.text + output.text,
            "logprobs": None,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
            **prefix.fields,
        }
        if self._body.return_token_ids:
            choice["token_ids"] = output.token_ids
        return choice

    async def _begin(self, index: int, prompt_index: int, collector: Collector) -> _ChoicePrefix:
        if prompt_index not in self._prefixes:
            self._prefixes[prompt_index] = await self._prefix(collector)
        prefix = self._prefixes[prompt_index]
        self._begun.add(index)
        if self._params.logprobs is not None:
            skips = self._params.skip_special_tokens
            self._logprobs[index] = self._new_logprobs(skips, offset=len(prefix.text))
        return prefix

    def _new_logprobs(self, skip_special_tokens: bool, offset: int) -> CompletionLogprobs:
        as_ids = self._body.return_tokens_as_token_ids
        return CompletionLogprobs(self._tokenizer, self._pacer, skip_special_tokens, offset, as_ids)

    async def _prefix(self, collector: Collector) -> _ChoicePrefix:
        token_ids = collector.request.prompt_token_ids
        log = collector.prompt_logprobs
        fields: Json = {"prompt_token_ids": token_ids} if self._body.return_token_ids else {}
        if "prompt_logprobs" in self._body.model_fields_set:
            fields["prompt_logprobs"] = await for_prompt(self._tokenizer, log, self._pacer)
        if not self._body.echo:
            return _ChoicePrefix(fields, text="", logprobs={})
        text = collector.request.prompt
        if text is None:
            text = await self._decode(token_ids)
        if self._params.logprobs is None:
            return _ChoicePrefix(fields, text, logprobs={})
        has_added_bos = not text.encode().startswith(self._tokenizer.token_bytes(token_ids[0]))
        logprobs = self._new_logprobs(skip_special_tokens=has_added_bos, offset=0)
        return _ChoicePrefix(fields, text, await logprobs.format_prompt(token_ids[0], log))

    async def _decode(self, token_ids: list[int]) -> str:
        content = bytearray()
        for start in range(0, len(token_ids), _SLICE_TOKENS):
            some = token_ids[start : start + _SLICE_TOKENS]
            content += b"".join(map(self._tokenizer.token_bytes, some))
            await self._pacer.pause_if_due()
        return content.decode(errors="replace")
