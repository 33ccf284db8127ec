"""pydantic types for request values, and their errors as `InvalidRequestError`s."""

import functools
import re
import reprlib
from collections.abc import Callable, Collection, Container, Mapping
from itertools import chain
from numbers import Integral, Real
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    TypeAdapter,
    ValidationError,
    WrapValidator,
    model_validator,
)

from tailrace.errors import InvalidRequestError


def invalid_value(name: str, expected: str, value: object) -> InvalidRequestError:
    return InvalidRequestError(f"{name} must be {expected}, not {_brief(value)}", name)


def validate(name: str, value: object, annotation: object, *, nested_param: bool = False) -> Any:
    """Validates `value` strictly, and returns it converted. For a `Model`, use `from_body`.

    An error's `param` is `name`, or with `nested_param` the whole path, such as `tools[0]`.
    """
    try:
        return _adapter(annotation).validate_python(value)
    except ValidationError as error:
        raise _first_error(error, (name,), nested_param) from None


class Model(BaseModel):
    """A JSON object, or any mapping. Null counts as absent, and unknown keys are ignored."""

    model_config = ConfigDict(strict=True, use_attribute_docstrings=True)

    @classmethod
    def from_body(cls, body: object, *, nested_param: bool = False) -> Self:
        if not isinstance(body, dict):
            raise InvalidRequestError("the request body must be a JSON object")
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            raise _first_error(error, (), nested_param) from None

    @classmethod
    def from_part(cls, path: str, part: Mapping[str, Any]) -> Self:
        """For an object inside a body, at `path`."""
        try:
            return cls.model_validate(part)
        except ValidationError as error:
            raise _first_error(error, (path,), nested_param=True) from None

    @model_validator(mode="before")
    @classmethod
    def _select_fields(cls, given: object) -> dict[str, Any]:
        if not isinstance(given, Mapping):
            raise ValueError("must be an object")
        present = {name: given[name] for name in cls.model_fields if given.get(name) is not None}
        return cls._normalize(present)

    @classmethod
    def _normalize(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Subclasses may change the given fields before these are validated."""
        return fields


def integer(**constraints: Any) -> GetPydanticSchema:
    """Like `Field`, for an `int` that may also come from numpy."""
    return _combine(Field(**constraints), BeforeValidator(_plain_number))


def number(**constraints: Any) -> GetPydanticSchema:
    """Like `Field`, for a finite `float` that may also come from numpy."""
    return _combine(Field(allow_inf_nan=False, **constraints), BeforeValidator(_plain_number))


def collection(max_length: int | None = None, **constraints: Any) -> GetPydanticSchema:
    """Like `Field`, for a `list` or `dict` that may come as any collection or mapping.

    pydantic would validate all items before it looks at their number.
    """

    def plain(value: object) -> object:
        if not isinstance(value, Collection) or isinstance(value, str | bytes):
            return value
        if max_length is not None and len(value) > max_length:
            raise ValueError(f"must have at most {max_length} entries")
        if constraints.get("min_length") and len(value) == 0:
            raise ValueError("must have at least one entry")
        return dict(value) if isinstance(value, Mapping) else list(value)

    return _combine(Field(max_length=max_length, **constraints), BeforeValidator(plain))


def expecting(expected: str, except_in: Container[str] = ()) -> WrapValidator:
    """Reports errors inside a value as one error of the whole value, except in the named fields."""

    def report_as_one(value: object, handler: Callable[[object], object]) -> object:
        try:
            return handler(value)
        except ValidationError as error:
            if any(key in except_in for key in error.errors()[0]["loc"][-1:]):
                raise
            raise ValueError(f"must be {expected}") from None

    return WrapValidator(report_as_one)


def documented_as(annotation: object) -> BeforeValidator:
    """Gives the OpenAPI schema of a field whose content is validated later, or not at all."""
    return BeforeValidator(lambda value: value, json_schema_input_type=annotation)


def token_ids(name: str, values: list[Any], vocab_size: int) -> list[int]:
    # Prompts are long and nearly always valid, and this is several times faster than pydantic.
    if set(map(type, values)) == {int} and min(values) >= 0 and max(values) < vocab_size:
        return values
    for value in values:
        is_integer = type(value) is int or (type(value) is not bool and isinstance(value, Integral))
        if not (is_integer and 0 <= int(value) < vocab_size):
            error = invalid_value(name, f"an integer from 0 to {vocab_size - 1}", value)
            raise InvalidRequestError(f"each token id in {error}", name)
    return list(map(int, values))


def exceeds_depth(parsed: object, max_depth: int) -> bool:
    """For parsed JSON, before anything walks it by recursion."""
    containers = {dict, list}
    level: list[Any] = [[parsed]]
    for _ in range(max_depth + 1):
        values = chain.from_iterable(one.values() if type(one) is dict else one for one in level)
        if not (level := [value for value in values if type(value) in containers]):
            return False
    return True


def exceeds_size(value: object, max_size: int, *, with_text: bool) -> bool:
    """Whether it has more keys and values than that, or `with_text`, more characters as JSON.

    The `json` module holds the GIL for a whole value, so ask this before it writes a caller's.
    A float is slow to write, and counts as eight values. So is a long integer, whose digits count.
    """
    value_size = len(", ") if with_text else 1
    size = 0
    unvisited = [value]
    while unvisited and size <= max_size:
        item = unvisited.pop()
        if isinstance(item, str):
            size += len(item) if with_text else 0
        elif isinstance(item, float):
            size += 7 * value_size
        elif isinstance(item, int) and item.bit_length() > 64:
            size += item.bit_length() * 3 // 10
        elif isinstance(item, dict | list | tuple):
            children = [*item, *item.values()] if isinstance(item, dict) else item
            size += len(children) * value_size
            unvisited += children
    return size > max_size


def _brief(value: object) -> str:
    # reprlib would sort all of a dict's keys to show the first few.
    if isinstance(value, list | dict) and len(value) > 16:
        return f"a {type(value).__name__} of {len(value)}"
    return reprlib.repr(value)


def _plain_number(value: Any) -> Any:
    # Text is left to pydantic: a caller's own model that holds our params may be lax.
    if value is None or type(value) in (int, float, bool, str):
        return value
    if isinstance(value, Integral):
        return int(value)
    # pydantic would take anything that has a `__float__`, such as numpy's booleans.
    if not isinstance(value, Real):
        raise ValueError("must be a number")
    return value


def _combine(*metadata: object) -> GetPydanticSchema:
    """Constraints must precede validators, or pydantic misnames them in JSON Schemas."""
    return GetPydanticSchema(
        lambda source, handler: handler.generate_schema(Annotated[source, *metadata])
    )


@functools.cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation, config=ConfigDict(strict=True))


def _first_error(
    error: ValidationError, prefix: tuple[str, ...], nested_param: bool
) -> InvalidRequestError:
    problem = error.errors(include_url=False)[0]
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, InvalidRequestError):
        return cause
    location: list[str | int] = [*prefix, *problem["loc"]]
    field, *keys = location
    path = str(field) + "".join(f"[{key}]" if type(key) is int else f".{key:.40}" for key in keys)
    if keys[-1:] == ["[key]"]:  # This is how pydantic marks an error in a key.
        path = f"each key of {field}"
    if problem["type"] == "missing":
        message = f"{path} is required"
    else:
        rule = str(cause) if cause else re.sub(r"^\w+ should", "must", problem["msg"])
        message = f"{path} {rule}, not {_brief(problem['input'])}"
    return InvalidRequestError(message, path if nested_param else str(field))


def _encodable(text: str) -> str:
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"must be text without the unpaired surrogate {text[error.start]!a}"
        ) from None
    return text


Text = Annotated[str, AfterValidator(_encodable)]
TokenId = Annotated[int, integer(ge=0)]
