"""Validates and tokenises a caller's prompt and settings, for Python, HTTP and batches alike."""

import random
import time
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias

from pydantic import Field

from tailrace import validation
from tailrace.config.checkpoint import Checkpoint
from tailrace.errors import ContextLengthError, InvalidRequestError
from tailrace.grammar import building
from tailrace.grammar.checking import GrammarChecker
from tailrace.inputs.chat import Chat, render_chat
from tailrace.inputs.request import Request
from tailrace.inputs.threads import InputThreads
from tailrace.inputs.tokenizer import GUARD, Tokenizer
from tailrace.params import SamplingParams, StreamingParams, as_structured_outputs, checked_copy
from tailrace.tools.expected_reply import ExpectedReply
from tailrace_workers.protocol.messages import BACKGROUND, Sampling

Prompt: TypeAlias = str | Mapping[str, Any]
Messages: TypeAlias = Sequence[Mapping[str, Any]]

MAX_SALT_LENGTH = 1024

MAX_CHARACTERS_PER_TOKEN = 16
"""Over a whole context. Prose has about 4, but a run of spaces is slow to tokenise and has more."""
_MIN_CHARACTER_LIMIT = 2**16
_MIN_UNCUT_LIMIT = 2**18
_MIN_UNRENDERED_LIMIT = 2**22
"""A template may leave out much of a conversation, such as its earlier reasoning."""

MAX_UNCHECKED_CHOICE_GRAMMAR = 4096
"""Characters. So short a grammar of `choice` texts always compiles, and is often new each time."""

Priority = Annotated[int, validation.integer(ge=-BACKGROUND, lt=BACKGROUND)]
# An empty salt is most likely a variable that was not set, and would isolate nobody.
CacheSalt = Annotated[str | None, Field(min_length=1, max_length=MAX_SALT_LENGTH)]
_UncheckedList = Annotated[list[Any], validation.collection()]


class Encoded(NamedTuple):
    text: str | None
    token_ids: list[Any]
    expected: ExpectedReply


class InputProcessor:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        self.threads = InputThreads()
        self._tokenizer = tokenizer
        self._defaults = checkpoint.defaults
        self._max_output_tokens = checkpoint.max_output_tokens
        self._vocab_size = checkpoint.engine.shape.vocab_size
        self._max_model_len = checkpoint.engine.max_model_len
        self._grammars = GrammarChecker(self._vocab_size)
        self._eos_token_ids = set(checkpoint.engine.eos_token_ids)
        self._seeds = random.Random(checkpoint.seed)
        self._is_pooling = checkpoint.engine.shape.pooling is not None

    async def prepare(
        self,
        request_id: str,
        prompt: Prompt | Chat,
        params: SamplingParams | None,
        streaming: StreamingParams | None,
        *,
        engine_limit: int,
        shorten_output: bool,
        priority: int,
    ) -> Request:
        """With `shorten_output`, a `max_tokens` past the model's length is lowered, not refused."""
        arrival = time.monotonic()
        if self._is_pooling:
            raise InvalidRequestError("this model embeds or scores, and cannot generate", "model")
        params = checked_copy(params)
        if not isinstance(streaming, StreamingParams | None):
            raise validation.invalid_value("streaming_params", "a StreamingParams", streaming)
        priority = validation.validate("priority", priority, Priority)
        salt = validation.validate("cache_salt", _cache_salt(prompt), CacheSalt)
        validation.token_ids("stop_token_ids", params.stop_token_ids or [], self._vocab_size)
        validation.token_ids("logit_bias", list(params.logit_bias or ()), self._vocab_size)
        allowed = params.allowed_token_ids or []
        validation.token_ids("allowed_token_ids", allowed, self._vocab_size)

        field = "messages" if isinstance(prompt, Chat) else "prompt"
        encoded = await self._tokenize(prompt, field, params)
        token_ids = encoded.token_ids
        expected = encoded.expected
        if len(token_ids) + (params.max_tokens != 0) > self._max_model_len:
            raise self._too_long(field, f"the prompt has {len(token_ids)} and leaves no room")
        if not token_ids:
            raise InvalidRequestError("the prompt is empty", field)
        token_ids = validation.token_ids(field, token_ids, self._vocab_size)
        max_tokens = self._max_tokens(field, len(token_ids), params, engine_limit, shorten_output)
        grammar = await self._grammar(params, expected)
        sampling = self._sampling(params, max_tokens, grammar, expected)
        if words := params.bad_words:
            bad_words = await self.threads.run(lambda: self._spellings(words))
            sampling = sampling._replace(bad_words=bad_words)
        return Request(
            request_id=request_id,
            prompt=encoded.text,
            prompt_token_ids=token_ids,
            params=params,
            streaming=streaming or StreamingParams(),
            sampling=sampling,
            arrival=arrival,
            priority=priority,
            cache_salt=salt,
            expected=expected,
        )

    async def _tokenize(self, prompt: object, field: str, params: SamplingParams) -> Encoded:
        limit = self._max_model_len
        if params.truncate_prompt_tokens:
            limit = uncut_limit(limit)
        encoded: Encoded | None
        if isinstance(prompt, Mapping) and "prompt_token_ids" in prompt:
            text = prompt.get("prompt")
            token_ids = validation.validate(field, prompt["prompt_token_ids"], _UncheckedList)
            encoded = Encoded(text if isinstance(text, str) else None, token_ids, ExpectedReply())
        else:
            has_format = params.structured_outputs is not None
            encoded = await self.threads.run(lambda: self.encode(prompt, field, limit, has_format))
        if encoded is None:
            characters = max_characters(limit)
            raise self._too_long(field, f"the prompt has more, or over {characters} characters")
        count = params.truncate_prompt_tokens
        if count == -1:
            count = self._max_model_len - (1 if params.max_tokens is None else params.max_tokens)
            if count < 1:
                raise self._too_long(field, "max_tokens leaves no room for a prompt")
        if count is None or len(encoded.token_ids) <= count:
            return encoded
        kept = self._tokenizer.truncate(encoded.token_ids, count, params.truncation_side)
        return Encoded(None, kept, encoded.expected)

    def _spellings(self, words: list[str]) -> tuple[tuple[int, ...], ...]:
        """Blocks. The tokens of each word at the start of a text, and after a space."""
        stripped = [validation.validate("bad_words", w, validation.Text).lstrip() for w in words]
        texts = [text for word in stripped for text in (word, f" {word}") if word]
        texts += [word for word in words if word.isspace()]
        spellings = {tuple(ids) for ids in self._tokenizer.encode_each(texts) if ids}
        return tuple(ids for ids in sorted(spellings) if max(ids) < self._vocab_size)

    def encode(
        self, prompt: object, field: str, limit: int, has_format: bool = False
    ) -> Encoded | None:
        """Blocks. None as soon as the prompt proves to be far too long for `limit` tokens."""
        expected = ExpectedReply()
        given: Any = prompt if isinstance(prompt, Mapping) else {"prompt": prompt}
        if isinstance(prompt, Chat):
            unrendered = [prompt.messages, prompt.tools, prompt.chat_template_kwargs]
            max_size = max(max_characters(limit), _MIN_UNRENDERED_LIMIT)
            if validation.exceeds_size(unrendered, max_size, with_text=True):
                return None
            text, expected = render_chat(prompt, self._tokenizer, has_format)
            add_special_tokens = prompt.add_special_tokens
        elif isinstance(text := given.get("prompt"), str):
            add_special_tokens = given.get("add_special_tokens", True)
            validation.validate("add_special_tokens", add_special_tokens, bool)
        else:
            kinds = 'text, {"prompt": ...} or {"prompt_token_ids": ...}'
            raise validation.invalid_value(field, kinds, prompt)
        if len(text) > max_characters(limit):
            return None
        validation.validate(field, text, validation.Text)
        ids = self._tokenizer.encode(text, limit, add_special_tokens=add_special_tokens)
        return None if ids is None else Encoded(text.replace(GUARD, ""), ids, expected)

    async def _grammar(self, params: SamplingParams, expected: ExpectedReply) -> str | None:
        """A tool that is not strict is held to its schema only where that can be done."""
        try:
            return await self._checked_grammar(params, expected)
        except InvalidRequestError:
            if (loosened := building.with_free_arguments(expected)) is None:
                raise
        return await self._checked_grammar(params, loosened)

    async def _checked_grammar(self, params: SamplingParams, expected: ExpectedReply) -> str | None:
        output = as_structured_outputs(params.structured_outputs)
        tool_choice = expected.tool_choice
        if output is None and tool_choice is None:
            return None
        is_for_tools = tool_choice and (tool_choice.is_required or not output)
        field = "tools" if is_for_tools else "structured_outputs"
        markers = self._tokenizer.marker_ids
        grammar = await self.threads.run(lambda: building.build(output, expected, markers))
        is_choice = output and output.choice and not tool_choice
        if grammar and not (is_choice and len(grammar) <= MAX_UNCHECKED_CHOICE_GRAMMAR):
            await self._grammars.check(field, grammar)
        return grammar

    def _max_tokens(
        self, field: str, prompt_len: int, params: SamplingParams, engine_limit: int, shorten: bool
    ) -> int:
        room = self._max_model_len - prompt_len
        wanted = params.max_tokens
        if wanted is None:
            wanted = min(self._defaults.max_tokens or room, room, engine_limit - prompt_len)
            wanted = max(wanted, params.min_tokens, 1)
        elif shorten:
            wanted = max(min(wanted, room), params.min_tokens)
        wanted = min(wanted, self._max_output_tokens or wanted)
        asked = f"the request needs {prompt_len} for the prompt and {wanted} for the output"
        if wanted > room:
            raise self._too_long(field, f"{asked}; shorten the prompt or lower max_tokens")
        if prompt_len + wanted > engine_limit:
            raise ContextLengthError(
                f"the KV cache holds {engine_limit} tokens, but {asked}; "
                "shorten the prompt, lower max_tokens or raise kv_cache_memory_bytes",
                field,
            )
        return wanted

    def _too_long(self, field: str, detail: str) -> ContextLengthError:
        limit = f"this model's maximum context length is {self._max_model_len} tokens"
        return ContextLengthError(f"{limit}, but {detail}", field)

    def _sampling(
        self, params: SamplingParams, max_tokens: int, grammar: str | None, expected: ExpectedReply
    ) -> Sampling:
        """Copies each setting that `Sampling` has by name, and converts those that differ."""
        settings: dict[str, Any] = {}
        for source in (self._defaults, params):
            for name in Sampling._fields:
                if (value := getattr(source, name, None)) is not None:
                    settings[name] = value
        ends = map(self._tokenizer.marker_ids.get, expected.call_format.stop_tokens)
        reply_ends = {id_ for id_ in ends if id_ is not None and id_ < self._vocab_size}
        eos = () if params.ignore_eos else self._eos_token_ids | reply_ends
        settings.update(
            max_tokens=max_tokens,
            stop_token_ids=tuple({*eos, *(params.stop_token_ids or ())}),
            top_k=settings["top_k"] if 0 < settings["top_k"] < self._vocab_size else 0,
            seed=self._seeds.getrandbits(64) if params.seed in (None, -1) else params.seed % 2**64,
            allowed_token_ids=tuple(params.allowed_token_ids or ()),
            bad_words=(),
            logit_bias=tuple((params.logit_bias or {}).items()),
            grammar=grammar,
        )
        return Sampling(**settings)


def uncut_limit(max_model_len: int) -> int:
    """The most tokens in a text that is to be counted or cut."""
    return max(_MIN_UNCUT_LIMIT, 2 * max_model_len)


def max_characters(max_tokens: int) -> int:
    return max(MAX_CHARACTERS_PER_TOKEN * max_tokens, _MIN_CHARACTER_LIMIT)


def _cache_salt(prompt: object) -> object:
    if isinstance(prompt, Mapping):
        return prompt.get("cache_salt")
    return prompt.cache_salt if isinstance(prompt, Chat) else None
