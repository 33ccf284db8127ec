"""How a config.json is refused."""

import math


class UnsupportedError(Exception):
    """A config has something that the engine does not implement, which the message names."""


def positive_number(name: str, value: object) -> float:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{name} must be a positive number, not {value!r}")
    return float(value)
