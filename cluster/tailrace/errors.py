"""The errors that callers see."""

from tailrace_workers.protocol.config import StartupError

__all__ = [
    "ContextLengthError",
    "EngineDeadError",
    "InvalidRequestError",
    "OverloadedError",
    "StartupError",
    "UnknownModelError",
]


class InvalidRequestError(ValueError):
    """The request cannot be served as it is. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextLengthError(InvalidRequestError):
    """The request needs more tokens than the model or the KV cache can hold."""


class UnknownModelError(InvalidRequestError):
    """The name is neither the served model's nor an adapter's."""


class OverloadedError(RuntimeError):
    """The queue is full, or the request has waited too long in it."""

    retry_after_seconds = 1


class EngineDeadError(RuntimeError):
    """The engine has died or was shut down."""
