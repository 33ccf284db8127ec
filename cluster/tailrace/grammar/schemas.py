"""Prepares a caller's JSON Schema for llguidance."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote

from tailrace import validation
from tailrace.errors import InvalidRequestError

MAX_SCHEMA_DEPTH = 100
BOUNDED_WHITESPACE = r" |\n[ \t]{0,24}"
"""Room for indented JSON. Given any amount, a small model may write nothing else."""

_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_FORMATS = (
    "date-time",
    "date",
    "time",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uri",
    "uuid",
)
_ON_OTHER_KEYS = ("additionalProperties", "patternProperties", "minProperties")
_URI_PUNCTUATION = "#%/:?@!$&'()*+,;="
_LOOK_AROUND = re.compile(r"\(\?<?[=!]|\\[1-9bB]")
_LARGEST_BOUND = 2**53


def prepare(
    field: str,
    schema: object,
    *,
    whitespace: str | None = BOUNDED_WHITESPACE,
    is_strict: bool = True,
    always_close: bool = False,
) -> dict[str, Any]:
    """A copy. Unless `is_strict`, keywords that cannot be enforced are passed over."""
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema)
        copy = json.loads(text.removeprefix("\ufeff"))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"the schema in {field} is not JSON: {error}", field) from None
    if not isinstance(copy, dict):
        raise validation.invalid_value(field, "a JSON Schema, which is an object", copy)
    if validation.exceeds_depth(copy, MAX_SCHEMA_DEPTH):
        message = f"the schema in {field} is nested more than {MAX_SCHEMA_DEPTH} levels deep"
        raise InvalidRequestError(message, field)
    subschemas = list(_subschemas(copy))
    for subschema in subschemas:
        _drop_no_op_keywords(subschema)
        _limit_bounds(subschema)
        if isinstance(reference := subschema.get("$ref"), str):
            # Generators write names such as `Page[Item]` as they are, and llguidance wants a URI.
            subschema["$ref"] = quote(reference, _URI_PUNCTUATION, errors="replace")
        if not is_strict and _LOOK_AROUND.search(str(subschema.get("pattern", ""))):
            del subschema["pattern"]
    # A small model would invent keys without end. Where one object is described in several
    # places, though, closing each would forbid the keys of the others.
    if always_close or not any(map(_is_composed, subschemas)):
        for subschema in filter(_lists_its_keys, subschemas):
            subschema["additionalProperties"] = False
    options: dict[str, Any] = {"lenient": not is_strict, "coerce_one_of": not is_strict}
    if whitespace:
        options["whitespace_pattern"] = whitespace
    else:
        options |= {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    return copy | {"x-guidance": options}


def extract(part: dict[str, Any], resolve: Callable[[str], object]) -> dict[str, Any]:
    """A copy of a part of a schema that stands alone, with all that it refers to in `$defs`."""
    extracted: dict[str, Any] = json.loads(json.dumps(part))
    names: dict[str, str] = {}
    definitions = {}
    unvisited = [extracted]
    while unvisited:
        for subschema in _subschemas(unvisited.pop()):
            for key in ("$defs", "definitions", "$id", "x-guidance"):
                subschema.pop(key, None)
            if isinstance(reference := subschema.get("$ref"), str):
                if reference not in names:
                    name = names[reference] = f"part{len(names)}"
                    definitions[name] = json.loads(json.dumps(resolve(reference)))
                    unvisited.append(definitions[name])
                subschema["$ref"] = f"#/$defs/{names[reference]}"
    return extracted | {"$defs": definitions} if definitions else extracted


def _subschemas(schema: object) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for item in schema:
            yield from _subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in _SCHEMAS:
                yield from _subschemas(value)
            elif key in _MAPS_OF_SCHEMAS and isinstance(value, dict):
                yield from _subschemas(list(value.values()))


def _drop_no_op_keywords(schema: dict[str, Any]) -> None:
    """Generators of schemas write these, and llguidance would refuse them."""
    if isinstance(schema.get("format"), str) and schema["format"] not in _FORMATS:
        del schema["format"]
    if schema.get("propertyNames") == {"type": "string"}:
        del schema["propertyNames"]
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]


def _limit_bounds(schema: dict[str, Any]) -> None:
    """llguidance overflows on those of 64-bit integers. A tighter bound still holds."""
    upper, lower = (
        {key: schema[key] for key in keys if isinstance(schema.get(key), int | float)}
        for keys in (("maximum", "exclusiveMaximum"), ("minimum", "exclusiveMinimum"))
    )
    if all(bound < _LARGEST_BOUND - 1 for bound in lower.values()):
        schema.update({key: min(bound, _LARGEST_BOUND) for key, bound in upper.items()})
    if all(bound > 1 - _LARGEST_BOUND for bound in upper.values()):
        schema.update({key: max(bound, -_LARGEST_BOUND) for key, bound in lower.items()})


def _is_composed(schema: dict[str, Any]) -> bool:
    """Whether more than one part of the schema describes the same value."""
    sources = len(schema.keys() & {"anyOf", "oneOf", "$ref"})
    if schema.keys() & {"properties", "required", "minProperties"}:
        sources += 1
    if isinstance(schema.get("allOf"), list):
        sources += len(schema["allOf"])
    return sources > 1


def _lists_its_keys(schema: dict[str, Any]) -> bool:
    listed = schema.get("properties")
    required = schema.get("required", [])
    return (
        isinstance(listed, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in listed for key in required)
        and not any(key in schema for key in _ON_OTHER_KEYS)
    )
