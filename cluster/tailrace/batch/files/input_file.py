"""The requests of an input file, in OpenAI's batch format."""

import contextlib
import hashlib
import io
import json
import reprlib
import shutil
import tempfile
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from tailrace import validation
from tailrace.api.bodies import MAX_BODY_DEPTH
from tailrace.api.endpoints import URLS
from tailrace.batch.disk import Incremental
from tailrace.batch.errors import InputError
from tailrace.batch.files.lines import MAX_LINE_LENGTH, read_lines
from tailrace.inputs import json_text

_MAX_ERRORS_KEPT = 100
# The routes refuse far shallower bodies. This leaves room under the recursion limit to send a line.
_MAX_LINE_DEPTH = 900


class RowError(NamedTuple):
    """Why one request failed. The fields are keys of its output row's `error`."""

    code: str
    message: str
    param: str | None = None


_TOO_DEEP = RowError("invalid_json_line", "the line is nested too deeply")


@dataclass(slots=True)
class InputRequest:
    """A line that is not blank. With an `error`, its `url` and `body` are empty."""

    position: int
    """Its index among the file's requests."""
    line: int
    """Its line number, from 1."""
    size: int
    """In characters."""
    key: int
    """A digest of the request, which is the same however the file is saved."""
    custom_id: str | None
    error: RowError | None
    url: str = ""
    body: dict[str, Any] = field(default_factory=dict)


class InputFile:
    """A batch's input. `scan` counts and digests the requests, then `requests` reads them.

    Between the two passes it keeps eight bytes for each request. With `http_limits`, a long line
    has the limits of an HTTP body, and is read without holding up other threads.
    """

    def __init__(
        self,
        path: Path,
        urls: Sequence[str] = URLS,
        max_requests: int | None = None,
        http_limits: bool = False,
    ) -> None:
        self.path = path
        self.keys = array("Q")
        """The key of each request, by position."""
        self.digest = ""
        self.bad_lines = 0
        self.first_errors: list[tuple[int, RowError]] = []
        self._urls = urls
        self._max_requests = max_requests
        self._http_limits = http_limits
        self._first_uses: dict[int, int] = {}
        """For each position that repeats a custom_id, the line that had it first."""
        self._file: IO[bytes] | None = None

    def scan(self) -> Incremental[None]:
        self._open()
        lines_by_id: dict[int, int] = {}
        file_hash = hashlib.sha256()
        for number, text in self._lines():
            yield
            if not text:
                continue
            position = len(self.keys)
            if position == self._max_requests:
                raise InputError(f"has more than {position:,} requests")
            request = self._parse(position, number, text)
            if request.custom_id is not None:
                first = lines_by_id.setdefault(_digest(request.custom_id), number)
                if first != number:
                    self._first_uses[position] = first
                    request = self._parse(position, number, text)
            if request.error:
                self.bad_lines += 1
                if self.bad_lines <= _MAX_ERRORS_KEPT:
                    self.first_errors.append((number, request.error))
            self.keys.append(request.key)
            file_hash.update(request.key.to_bytes(8))
        if not self.keys:
            raise InputError("is empty: it has no requests")
        self.digest = file_hash.hexdigest()[:8]

    def requests(self, done: Sequence[int] = ()) -> Iterator[InputRequest | None]:
        """Yields the requests whose value in `done` is 0 or absent.

        It yields None for each line that it skips, so that the caller can pause there.
        """
        position = 0
        for number, text in self._lines():
            if not text:
                yield None
                continue
            if position < len(done) and done[position]:
                yield None
            else:
                request = self._parse(position, number, text)
                if position < len(self.keys) and request.error is _TOO_DEEP:
                    # Near the recursion limit, the key depends on the depth of the stack.
                    request.key = self.keys[position]
                if position >= len(self.keys) or request.key != self.keys[position]:
                    raise InputError(f"was changed during the run, at line {number}")
                yield request
            position += 1
        if position < len(self.keys):
            raise InputError("was cut short during the run")

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _open(self) -> None:
        try:
            self._file = self.path.open("rb")
        except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
            raise InputError(f"cannot be read: {error.strerror}") from None
        if not self._file.seekable():
            with self._file as pipe:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                shutil.copyfileobj(pipe, self._file)

    def _lines(self) -> Iterator[tuple[int, str]]:
        assert self._file
        return read_lines(self._file)

    def _parse(self, position: int, number: int, text: str) -> InputRequest:
        """Keys are part of the output's row ids, so what they digest must not change."""
        is_limited = self._http_limits and len(text) > json_text.SHORT_LENGTH
        fields = _load_object(text, is_limited)
        custom_id = canonical = None
        error: RowError | None
        if isinstance(fields, RowError):
            error = fields
        else:
            error = self._check_duplicate(position, fields) or _check_envelope(fields, self._urls)
            if is_text(fields.get("custom_id")):
                custom_id = fields["custom_id"]
            content = [position, fields] if error else [custom_id, fields["url"], fields["body"]]
            with contextlib.suppress(RecursionError):
                canonical = _dumps_in_python(content) if is_limited else json.dumps(content)
            if _is_too_deep(text, fields):
                error = _TOO_DEEP
        request = InputRequest(
            position=position,
            line=number,
            size=len(text),
            key=_digest(canonical or f"{position} {text}"),
            custom_id=custom_id,
            error=error,
        )
        if isinstance(fields, dict) and not error:
            request.url = fields["url"]
            request.body = fields["body"]
        return request

    def _check_duplicate(self, position: int, fields: dict[str, Any]) -> RowError | None:
        if first := self._first_uses.get(position):
            custom_id = reprlib.repr(fields.get("custom_id"))
            message = f"the custom_id {custom_id} was already used on line {first}"
            return RowError("duplicate_custom_id", message, "custom_id")
        return None


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:8])


def _dumps_in_python(value: object) -> str:
    """The same as `json.dumps`, whose C encoder holds the GIL to the end."""
    text = io.StringIO()
    json.dump(value, text)
    return text.getvalue()


def is_text(value: object) -> bool:
    """Whether it is a string without unpaired surrogates."""
    if not isinstance(value, str):
        return False
    try:
        value.encode()
    except UnicodeEncodeError:
        return False
    return True


def _load_object(text: str, is_limited: bool) -> dict[str, Any] | RowError:
    if len(text) > MAX_LINE_LENGTH:
        return RowError("line_too_long", f"the line is over {MAX_LINE_LENGTH:,} characters long")
    limit = json_text.MAX_SEPARATORS
    if len(text) > limit and sum(text.count(character) for character in ",[{") > limit:
        message = f"the line has over {limit:,} commas and brackets"
        return RowError("line_too_long", message)
    if not is_text(text):
        message = "the line has bytes that are not valid text; save the file as UTF-8"
        return RowError("invalid_encoding", message)
    try:
        if is_limited:
            json_text.check_size(text)
        fields = json_text.parse(text) if is_limited else json.loads(text)
    except json_text.JsonLimitError as error:
        return RowError("line_too_long", f"the line has {error}")
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        return RowError("invalid_json_line", f"the line is not valid JSON: {cause}")
    except ValueError:
        return RowError("invalid_json_line", "the line has a number that is too long")
    except RecursionError:
        return _TOO_DEEP
    if not isinstance(fields, dict):
        return RowError("invalid_json_line", f"the line is {reprlib.repr(fields)}, not an object")
    if is_limited and validation.exceeds_depth(fields, 1 + MAX_BODY_DEPTH):
        return _TOO_DEEP  # Python's encoder would pass each value up through every level.
    return fields


def _is_too_deep(text: str, fields: dict[str, Any]) -> bool:
    has_enough_brackets = text.count("[") + text.count("{") > _MAX_LINE_DEPTH
    return has_enough_brackets and validation.exceeds_depth(fields, _MAX_LINE_DEPTH)


def _check_envelope(fields: dict[str, Any], urls: Sequence[str]) -> RowError | None:
    for name in ("custom_id", "url", "body"):
        if fields.get(name) is None:
            return RowError("missing_required_parameter", f"{name} is missing", name)

    def wrong(name: str, expected: str) -> RowError:
        message = f"{name} must be {expected}, not {reprlib.repr(fields[name])}"
        return RowError(f"invalid_{name}", message, name)

    if not is_text(fields["custom_id"]):
        return wrong("custom_id", "a string")
    if fields.get("method") not in (None, "POST", "post"):
        return wrong("method", "POST")
    if fields["url"] not in urls:
        return wrong("url", " or ".join(urls))
    if not isinstance(fields["body"], dict):
        return wrong("body", "an object")
    if fields["body"].get("stream"):
        message = "stream must be false or absent: a batch holds whole replies"
        return RowError("streaming_unsupported", message, "stream")
    return None
