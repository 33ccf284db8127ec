"""Validates and tokenises what is to be embedded or scored, for Python, HTTP and batches alike."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from tailrace import validation
from tailrace.config.checkpoint import Checkpoint
from tailrace.config.lora_modules import NamedAdapter
from tailrace.errors import ContextLengthError, InvalidRequestError
from tailrace.inputs.processor import CacheSalt, Priority, max_characters, uncut_limit
from tailrace.inputs.request import Request
from tailrace.inputs.threads import InputThreads
from tailrace.inputs.tokenizer import Tokenizer
from tailrace.params import PoolingParams, RequestOutputKind, SamplingParams, StreamingParams
from tailrace_workers.protocol.messages import Sampling

_INPUTS_AT_ONCE = 16


class Pair(NamedTuple):
    """Two texts that a cross-encoder reads together."""

    query: str
    document: str


PoolingInput = str | list[Any] | Pair


class PoolingSettings(NamedTuple):
    params: PoolingParams
    field: str = "input"
    """The name under which the caller gave the inputs."""
    priority: int = 0
    cache_salt: str | None = None
    add_special_tokens: bool = True
    adapter: NamedAdapter | None = None


class PoolingProcessor:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, threads: InputThreads) -> None:
        self._shape = checkpoint.engine.shape
        self._max_length = checkpoint.engine.max_model_len
        self._tokenizer = tokenizer
        self._threads = threads

    async def embedding_requests(
        self, request_id: str, inputs: Sequence[PoolingInput], settings: PoolingSettings
    ) -> list[Request]:
        if self._is_scorer():
            raise InvalidRequestError("this model scores pairs, and makes no embeddings", "model")
        dimensions, size = settings.params.dimensions, self._shape.pooled_size
        if dimensions and dimensions > size:
            raise validation.invalid_value("dimensions", f"at most {size}", dimensions)
        return await self._requests(request_id, inputs, settings)

    async def scoring_requests(
        self, request_id: str, queries: list[str], documents: list[str], settings: PoolingSettings
    ) -> list[Request]:
        """One for each pair. An embedding model gets one for each query, and then each document."""
        if not documents or len(queries) not in (1, len(documents)):
            message = "give one query, or one for each document, and at least one document"
            raise InvalidRequestError(message, settings.field)
        if not self._is_scorer():
            return await self._requests(request_id, [*queries, *documents], settings)
        repeated = queries * (len(documents) // len(queries))
        return await self._requests(request_id, list(map(Pair, repeated, documents)), settings)

    def _is_scorer(self) -> bool:
        if self._shape.pooling is None:
            message = "this model generates text; to embed with it, start it with runner pooling"
            raise InvalidRequestError(message, "model")
        return self._shape.pooling.is_score

    async def _requests(
        self, request_id: str, inputs: Sequence[PoolingInput], settings: PoolingSettings
    ) -> list[Request]:
        arrival = time.monotonic()
        priority = validation.validate("priority", settings.priority, Priority)
        salt = validation.validate("cache_salt", settings.cache_salt, CacheSalt)
        if (settings.params.truncate_prompt_tokens or 0) > self._max_length:
            expected, given = f"at most {self._max_length}", settings.params.truncate_prompt_tokens
            raise validation.invalid_value("truncate_prompt_tokens", expected, given)
        params = SamplingParams(max_tokens=0, output_kind=RequestOutputKind.FINAL_ONLY)
        streaming, sampling = StreamingParams(), Sampling(max_tokens=0)

        def build(index: int) -> Request:
            name = f"{settings.field}[{index}]" if len(inputs) > 1 else settings.field
            token_ids, second_segment = self._encode(inputs[index], name, settings)
            if not token_ids:
                raise InvalidRequestError(f"{name} is empty", settings.field)
            return Request(
                request_id=request_id,
                prompt=None,
                prompt_token_ids=validation.token_ids(
                    settings.field, token_ids, self._shape.vocab_size
                ),
                params=params,
                streaming=streaming,
                sampling=sampling,
                arrival=arrival,
                priority=priority,
                cache_salt=salt,
                adapter=settings.adapter,
                second_segment=second_segment,
            )

        requests: list[Request] = []
        # In parts, so that other callers' prompts get a thread between them.
        for start in range(0, len(inputs), _INPUTS_AT_ONCE):
            part = range(len(inputs))[start : start + _INPUTS_AT_ONCE]
            requests += await self._threads.run(partial(list, map(build, part)))
        return requests

    def _encode(
        self, given: PoolingInput, name: str, settings: PoolingSettings
    ) -> tuple[list[Any], int | None]:
        """Blocks."""
        cut = settings.params.truncate_prompt_tokens
        cut = self._max_length if cut == -1 else cut
        limit = uncut_limit(self._max_length) if cut else self._max_length
        token_ids: list[Any] | None
        second_segment = None
        if isinstance(given, Pair):
            query, document = (self._text(text, name, settings, cut) for text in given)
            if self._shape.encoder:
                token_ids, second_segment = self._tokenizer.encode_pair(query, document, cut)
            else:
                token_ids = self._tokenizer.encode(query + document, limit, add_special_tokens=True)
        elif isinstance(given, list):
            token_ids = given
        else:
            text, adds = self._text(given, name, settings, cut), settings.add_special_tokens
            token_ids = self._tokenizer.encode(text, limit, add_special_tokens=adds)
        if token_ids is not None and cut and len(token_ids) > cut:
            token_ids = self._tokenizer.truncate(token_ids, cut, "right")
        if token_ids is None or len(token_ids) > self._max_length:
            raise self._too_long(name, settings, len(token_ids) if token_ids else "more")
        return token_ids, second_segment

    def _text(self, given: object, name: str, settings: PoolingSettings, cut: int | None) -> str:
        characters = max_characters(self._max_length)
        if isinstance(given, str) and len(given) > characters:
            if not cut:
                raise self._too_long(name, settings, f"over {characters} characters")
            given = given[:characters]
        text: str = validation.validate(name, given, validation.Text)
        return text.lower() if self._shape.pooling and self._shape.pooling.lowercases else text

    def _too_long(self, name: str, settings: PoolingSettings, count: object) -> ContextLengthError:
        return ContextLengthError(
            f"this model's maximum context length is {self._max_length} tokens, but {name} has "
            f"{count}; shorten it, or set truncate_prompt_tokens to -1",
            settings.field,
        )
