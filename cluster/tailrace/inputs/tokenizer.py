"""A checkpoint's tokenizer: text to ids, ids to bytes, and the chat template."""

import codecs
import copy
import inspect
import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from tailrace.config.chat_settings import NO_CHAT_SETTINGS, ChatSettings
from tailrace.config.checkpoint import Checkpoint
from tailrace.config.tokenizer_files import read_tokenizer
from tailrace.errors import InvalidRequestError, StartupError
from tailrace.inputs.reshaping import Reshaper
from tailrace.inputs.template_traits import probe
from tailrace.tools import formats, reasoning
from tailrace.tools.history import Message
from tailrace.tools.marker_codes import MarkerCodes
from tailrace_workers.protocol.checkpoint_files import fetch_optional

GUARD = "\ufdd0\ufdd1"
"""Two noncharacters. Within a special token's spelling, they keep it ordinary text."""

_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_CHARACTERS_PER_TOKEN = 6  # More than ordinary text has, so that it is tokenised only once.
_TRUNCATION_MARGIN = 64  # Cutting a text changes only its last few tokens.


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the rest from U+0100 upwards."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {
        chr(0x100 + index): byte for index, byte in enumerate(others)
    }


@contextmanager
def _in_plain_utf8(model: str) -> Iterator[str]:
    """Windows editors add byte order marks, which transformers refuses or copies into prompts."""
    files = list(Path(model).iterdir()) if Path(model).is_dir() else []
    texts = {path: path.read_bytes() for path in files if path.suffix in (".json", ".jinja")}
    marked = {path: text for path, text in texts.items() if text.startswith(_BYTE_ORDER_MARKS)}
    if not marked:
        yield model
        return
    with tempfile.TemporaryDirectory() as folder:
        for path in files:
            if text := marked.get(path):
                Path(folder, path.name).write_bytes(
                    text.decode(json.detect_encoding(text)).encode()
                )
            else:
                Path(folder, path.name).symlink_to(path.resolve())
        yield folder


def _remove_guards_after_special_tokens(backend: Any) -> None:
    """A tokenizer looks for its special tokens first, and then normalises the rest."""
    from tokenizers import normalizers

    steps = [normalizers.Replace(GUARD, ""), backend.normalizer]
    backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])


def _processor_template(model: str, revision: str | None) -> str | None:
    """Multimodal checkpoints may have theirs only in a file that tokenizers do not read."""
    path = fetch_optional(model, revision, "chat_template.json", is_usual=False)
    if path is None:
        return None
    try:
        template = json.loads(path.read_bytes())["chat_template"]
    except (ValueError, LookupError, TypeError):
        template = None
    if not isinstance(template, str):
        raise StartupError(f'{path} must be JSON of the form {{"chat_template": "..."}}')
    return template


class Tokenizer:
    def __init__(self, pretrained: Any, settings: ChatSettings = NO_CHAT_SETTINGS) -> None:
        if settings.template:
            pretrained.chat_template = settings.template
        self.default_variables = dict(settings.variables)
        self._pretrained = pretrained
        self._backend = pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self.eos_token_id: int | None = pretrained.eos_token_id
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(id_ for id_, token in added.items() if token.special)
        templates = pretrained.chat_template or ""
        # Some models have a second template, for tools.
        self.template_source = (
            templates if isinstance(templates, str) else "".join(templates.values())
        )
        ids = {token.content: id_ for id_, token in added.items()}
        self.call_format = call_format = formats.format_of(
            self.template_source, ids, settings.parser
        )
        tags = call_format.reasoning_tags or reasoning.tags_of(self.template_source, ids)
        self.reasoning_tags = tags
        self.marker_ids = {text: ids[text] for text in call_format.tokens(tags) if text in ids}
        """Those markers of reasoning and tool calls that are single tokens."""
        special = {text: id_ for text, id_ in self.marker_ids.items() if id_ in self.special_ids}
        parsed = call_format.parsed_tokens(tags)
        self.marker_codes = MarkerCodes({text: special[text] for text in parsed if text in special})
        self._guarded = list(special)
        self.has_special_markers = bool(special)
        if special:
            _remove_guards_after_special_tokens(self._backend)
        # Under these names, a variable would steer transformers: above all, replace the template.
        parameters = inspect.signature(pretrained.apply_chat_template).parameters
        self._reserved_names = {*parameters, "self", "messages", "conversations"} - {"documents"}
        decoder = self._backend.decoder
        layout = decoder.__getstate__() if decoder else b""
        self._alphabet = _byte_alphabet() if b'"ByteLevel"' in layout else None
        self._has_byte_tokens = b'"ByteFallback"' in layout
        # SentencePiece's ordinary added tokens, such as runs of spaces, go through its decoder.
        self._bytes: dict[int, bytes] = {
            id_: token.content.encode()
            for id_, token in added.items()
            if token.special or self._alphabet or "\u2581" not in token.content
        }
        framed = self._backend.encode("a")
        self._opening = list(takewhile(lambda id_: id_ in self.special_ids, framed.ids))
        self._closing = framed.ids[
            len(framed) - sum(framed.special_tokens_mask[len(self._opening) :]) :
        ]
        self._prefix_ids: list[int] = self._backend.encode("a", add_special_tokens=False).ids

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Tokenizer":
        """Raises StartupError."""
        tokenizer = cls.load(*checkpoint.engine.tokenizer_source, checkpoint.chat)
        if reserved := sorted(tokenizer.default_variables.keys() & tokenizer._reserved_names):
            raise StartupError(f"default_chat_template_kwargs cannot have {reserved[0]!r}")
        if checkpoint.chat.template:
            try:
                tokenizer.render_chat([{"role": "user", "content": "a"}], {})
            except InvalidRequestError as error:
                if isinstance(cause := error.__context__, TemplateSyntaxError):
                    raise StartupError(
                        f"chat_template, line {cause.lineno}: {cause.message}"
                    ) from None
        return tokenizer

    @classmethod
    def load(
        cls, model: str, revision: str | None, settings: ChatSettings = NO_CHAT_SETTINGS
    ) -> "Tokenizer":
        from transformers import AutoTokenizer  # Slow to import, and few processes need it.

        def read(location: str) -> "Tokenizer":
            with _in_plain_utf8(location) as source:
                # Where mistral-common is installed, Mistral's models would get another class.
                pretrained = AutoTokenizer.from_pretrained(
                    source, revision=revision, trust_remote_code=False, mistral_format=False
                )
            return cls(pretrained, settings)

        tokenizer = read_tokenizer(read, model, revision)
        pretrained = tokenizer._pretrained
        # Without its files, transformers makes a tokenizer that has only special tokens.
        if len(pretrained) <= len(tokenizer.special_ids):
            raise StartupError(f"{model} has no tokenizer files, such as tokenizer.json")
        if not tokenizer.template_source and (template := _processor_template(model, revision)):
            pretrained.chat_template = template
            return cls(pretrained, settings)
        return tokenizer

    @cached_property
    def reshaper(self) -> Reshaper:
        def render(
            messages: list[Message], tools: list[Message] | None, opens: bool = False
        ) -> str:
            return self.render_chat(messages, {}, tools=tools, add_generation_prompt=opens)

        return Reshaper(render, probe(render), self.call_format)

    @cached_property
    def for_caller(self) -> Any:
        """A copy of transformers' tokenizer, since its calls change the backend's truncation."""
        return copy.deepcopy(self._pretrained)

    def guard(self, value: object) -> object:
        """A copy of text or JSON in which `encode` takes no marker for its special token."""
        if isinstance(value, str):
            for marker in self._guarded:
                value = value.replace(marker, f"{marker[0]}{GUARD}{marker[1:]}")
        elif isinstance(value, list):
            return [self.guard(item) for item in value]
        elif isinstance(value, dict):
            return {self.guard(key): self.guard(item) for key, item in value.items()}
        return value

    def encode(self, text: str, limit: int, *, add_special_tokens: bool) -> list[int] | None:
        """The ids, or None as soon as a part of the text alone is well over `limit` tokens."""
        end = _CHARACTERS_PER_TOKEN * (limit + _TRUNCATION_MARGIN)
        while True:
            # Unlike `encode`, the batch form releases the GIL.
            (encoding,) = self._backend.encode_batch_fast(
                [text[:end]], add_special_tokens=add_special_tokens
            )
            if end >= len(text):
                ids: list[int] = encoding.ids
                return ids
            if len(encoding) > limit + _TRUNCATION_MARGIN:
                return None
            end *= 2

    def encode_each(self, texts: list[str]) -> list[list[int]]:
        """Without special tokens."""
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def encode_pair(
        self, first: str, second: str, limit: int | None
    ) -> tuple[list[int], int | None]:
        """The ids, and where the second segment starts if the model tells the two apart.

        Over `limit`, the longer text loses its end, or both do.
        """
        one, other = self._backend.encode_batch_fast([first, second], add_special_tokens=False)
        if limit is not None:
            room = max(limit - self._backend.num_special_tokens_to_add(True), 0)
            shorter, longer = sorted((one, other), key=len)
            _cut(shorter, min(len(shorter), room // 2))
            _cut(longer, room - len(shorter))
        joined = self._backend.post_process(one, other)
        return joined.ids, joined.type_ids.index(1) if 1 in joined.type_ids else None

    def truncate(self, token_ids: list[int], count: int, side: str) -> list[int]:
        """The special tokens that the tokenizer puts around every text stay."""
        if side == "left":
            kept = (
                self._opening[: count - 1]
                if token_ids[: len(self._opening)] == self._opening
                else []
            )
            return kept + token_ids[len(kept) - count :]
        kept = (
            self._closing[: count - 1] if token_ids[-len(self._closing) :] == self._closing else []
        )
        return token_ids[: count - len(kept)] + kept

    def decode(self, token_ids: list[int]) -> str:
        """As a whole text, with its special tokens."""
        text: str = self._backend.decode_batch([token_ids], skip_special_tokens=False)[0]
        return text

    def token_names(self, token_ids: list[int]) -> list[str]:
        return [self._backend.id_to_token(token_id) for token_id in token_ids]

    def render_chat(
        self, messages: list[dict[str, Any]], variables: dict[str, Any], **settings: Any
    ) -> str:
        """`variables` are the caller's, for the template. `settings` are ours, for transformers."""
        if not self.template_source:
            raise InvalidRequestError(
                "this model has no chat template, so it takes prompts and no messages", "messages"
            )
        if reserved := sorted(variables.keys() & self._reserved_names):
            message = f"chat_template_kwargs.{reserved[0]} is not supported"
            raise InvalidRequestError(message, "chat_template_kwargs")
        try:
            text: str = self._pretrained.apply_chat_template(
                messages, tokenize=False, **settings, **variables
            )
        except Exception as error:  # A template raises whatever it likes.
            message = f"the model's chat template refused these messages: {error!s:.500}"
            raise InvalidRequestError(message, "messages") from None
        return text

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to the text before it. This may be a part of a character."""
        if token_id not in self._bytes:
            self._bytes[token_id] = self._decode_token(token_id)
        return self._bytes[token_id]

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")

    def _decode_token(self, token_id: int) -> bytes:
        token = self._backend.id_to_token(token_id)
        if token is None:  # A model may have more embeddings than its tokenizer has tokens.
            return b""
        if self._alphabet and all(character in self._alphabet for character in token):
            return bytes(self._alphabet[character] for character in token)
        if self._has_byte_tokens and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        # SentencePiece drops the space that starts a text, so decode after another token.
        before: str = self._backend.decode(self._prefix_ids, skip_special_tokens=False)
        both: str = self._backend.decode([*self._prefix_ids, token_id], skip_special_tokens=False)
        return both[len(before) :].encode()


def _cut(encoding: Any, length: int) -> None:
    """In two steps: the parts that the last cut removes are kept, and a pair multiplies them."""
    encoding.truncate(length + 1)
    encoding.truncate(length)
