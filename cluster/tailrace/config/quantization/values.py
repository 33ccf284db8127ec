"""Checks of the numbers that every method states."""

from typing import Any

from tailrace.config.refusals import UnsupportedError
from tailrace_workers.protocol.quantization import GROUP_MULTIPLE, Encoding


def integer_encoding(method: str, bits: object) -> Encoding:
    if type(bits) is not int:
        raise ValueError(f"weights quantised by {method} need a number of bits, not {bits!r}")
    if bits not in (4, 8):
        raise UnsupportedError(f"{method} weights of {bits} bits")
    return "int4" if bits == 4 else "int8"


def group_size(size: object) -> int | None:
    """-1 stands for whole rows."""
    if type(size) is not int or not (size > 0 or size == -1):
        raise ValueError(f"group_size must be a positive integer or -1, not {size!r}")
    if size == -1:
        return None
    if size % GROUP_MULTIPLE:
        raise UnsupportedError(
            f"weights quantised in groups of {size}, rather than of a multiple of {GROUP_MULTIPLE}"
        )
    return size


def block_size(key: str, size: object) -> tuple[int, int | None]:
    """Its rows, and its group of inputs."""
    match size:
        case [int(rows), int(inputs)] if min(rows, inputs) > 0:
            return rows, group_size(inputs)
    raise ValueError(f"{key} must be two positive integers, not {size!r}")


def flag(settings: dict[str, Any], key: str, default: bool) -> bool:
    value = settings.get(key)
    if value is not None and not isinstance(value, bool):
        raise ValueError(f"{key} must be true or false, not {value!r}")
    return default if value is None else value


def mapping(key: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{key} must be an object, not {value!r}")
    return value
