"""The rows of an output file. Their ids are all that ties the file to its input and model."""

import hashlib
import re
import uuid
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from tailrace.api.streaming import escape_line_breaks
from tailrace.batch.files.input_file import InputRequest, RowError

VERSION = 1
ROW_START = b'{"id":"batch_req_'

_VERSIONED_ID = re.compile(r"batch_req_v(?P<version>\d{1,9})_")
_ID = re.compile(
    r"batch_req_v1_(?P<model>[0-9a-f]{8})_(?P<input>[0-9a-f]{8})_(?P<request>[0-9a-f]{16})"
)


class ApiResponse(NamedTuple):
    """An HTTP reply, with its decoded JSON body."""

    status: int
    body: Any
    request_id: str | None = None


class RowId(NamedTuple):
    """A row's id: digests of the model, the input file and the request that it came from."""

    model: str
    input: str
    request: int

    def __str__(self) -> str:
        return f"batch_req_v{VERSION}_{self.model}_{self.input}_{self.request:016x}"


def model_digest(model: str) -> str:
    return hashlib.sha256(model.encode(errors="surrogatepass")).hexdigest()[:8]


def version_of(row_id: str) -> int | None:
    found = _VERSIONED_ID.match(row_id)
    return int(found["version"]) if found else None


def parse_id(row_id: str) -> RowId | None:
    if found := _ID.fullmatch(row_id):
        return RowId(model=found["model"], input=found["input"], request=int(found["request"], 16))
    return None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int = 0


class _Usage(msgspec.Struct):
    """A response has the last three in place of the others."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _PromptDetails | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    input_tokens_details: _PromptDetails | None = None


class _Body(msgspec.Struct):
    model: str | None = None
    usage: _Usage | None = None


class _Response(msgspec.Struct):
    body: _Body


class ParsedRow(msgspec.Struct):
    """The fields of a row that a run reads back. Skipping the rest is much faster."""

    id: str
    response: _Response | None = None
    error: dict[str, Any] | None = None

    @property
    def has_failed(self) -> bool:
        return self.error is not None


_DECODER = msgspec.json.Decoder(ParsedRow)
_WHOLE_CHARACTERS = re.compile(rb".{1,1000000}[\x80-\xbf]*", re.DOTALL)


def parse(row: bytes) -> ParsedRow | None:
    try:
        return _DECODER.decode(row)
    except (ValueError, RecursionError):
        return None


def is_body(body: object) -> bool:
    """Whether a row with this body could be read back."""
    try:
        msgspec.convert(body, _Body)
    except msgspec.ValidationError:
        return False
    return True


def encode(row_id: RowId, request: InputRequest, outcome: ApiResponse | RowError) -> bytes:
    """A row, which `as_line` makes fit for the output file."""
    response = error_object = None
    if isinstance(outcome, ApiResponse):
        response = {
            "status_code": outcome.status,
            "request_id": outcome.request_id or uuid.uuid4().hex,
            "body": outcome.body,
        }
    if error := error_of(outcome):
        message = f"line {request.line}: {error.message}"
        error_object = error._asdict() | {"message": message, "line": request.line}
    row = {
        "id": str(row_id),
        "custom_id": request.custom_id,
        "response": response,
        "error": error_object,
    }
    return msgspec.json.encode(row)


def as_line(row: bytes) -> bytes:
    """Without its newline. A row may be long, so other threads get the GIL between its slices."""
    return b"".join(escape_line_breaks(match[0]) for match in _WHOLE_CHARACTERS.finditer(row))


def error_of(outcome: ApiResponse | RowError) -> RowError | None:
    """Why the request failed, or None if it succeeded."""
    if isinstance(outcome, RowError):
        return outcome
    if outcome.status == 200:
        return None
    error = outcome.body.get("error")
    if not isinstance(error, dict):
        error = {"message": error}
    kind = "invalid_request" if outcome.status < 500 else "server_error"
    message = error.get("message") or f"the server answered {outcome.status}"
    return RowError(
        code=str(error.get("code") or kind), message=str(message), param=error.get("param")
    )


@dataclass
class Progress:
    """Counts of a run's requests, and of the tokens of those that succeeded."""

    total: int = 0
    completed: int = 0
    failed: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0

    @property
    def done(self) -> int:
        return self.completed + self.failed

    @property
    def pending(self) -> int:
        return self.total - self.done

    def add(self, row: ParsedRow) -> None:
        if row.has_failed:
            self.failed += 1
            return
        self.completed += 1
        if usage := row.response and row.response.body.usage:
            self.input_tokens += usage.prompt_tokens or usage.input_tokens
            self.output_tokens += usage.completion_tokens or usage.output_tokens
            if details := usage.prompt_tokens_details or usage.input_tokens_details:
                self.cached_tokens += details.cached_tokens
