"""Reads lists of objects that a `type` tells apart, with errors that give the whole path.

pydantic's unions would put their tags in that path, and could not pass over a type.
"""

import builtins
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from tailrace import validation
from tailrace.api.generation import Json
from tailrace.errors import InvalidRequestError
from tailrace.validation import Model

ModelT = TypeVar("ModelT", bound=Model)


class Node(NamedTuple):
    path: str
    type: str
    fields: Json

    def read(self, model: builtins.type[ModelT]) -> ModelT:
        return model.from_part(self.path, self.fields)

    def unsupported(self, expected: str) -> InvalidRequestError:
        message = f"{self.path} has the type {self.type!r:.60}, and this server takes {expected}"
        return InvalidRequestError(message, self.path)

    def as_note(self) -> str:
        """For media in a tool's result. An agent could never get past a refusal of that."""
        return f"[{self.type:.60} left out: this model reads only text]"


def node(path: str, value: object, default_type: str | None = None) -> Node:
    if not isinstance(value, dict):
        raise validation.invalid_value(path, "an object", value)
    kind = value.get("type") or default_type
    if not (isinstance(kind, str) and kind.isascii()):
        raise validation.invalid_value(f"{path}.type", "the name of a type", kind)
    return Node(path, kind, value)


def nodes(path: str, values: list[Any], default_type: str | None = None) -> Iterator[Node]:
    for index, value in enumerate(values):
        yield node(f"{path}[{index}]", value, default_type)


def content_nodes(path: str, content: str | list[Any]) -> Iterator[Node]:
    """Text is short for one part of the type `text`."""
    if isinstance(content, str):
        text = validation.validate(path, content, validation.Text)
        return iter([Node(path, "text", {"type": "text", "text": text})])
    return nodes(path, content)
