"""What the operator changes about a model's chats."""

from pathlib import Path
from typing import Any, NamedTuple, Self

from tailrace.config.engine_args import AsyncEngineArgs
from tailrace.errors import StartupError


class ChatSettings(NamedTuple):
    template: str | None = None
    variables: tuple[tuple[str, Any], ...] = ()
    """For the template. A request's own take precedence."""
    parser: str | None = None
    """vLLM's name for the format of tool calls."""

    @classmethod
    def of(cls, args: AsyncEngineArgs) -> Self:
        variables = tuple((args.default_chat_template_kwargs or {}).items())
        template = args.chat_template and _read_template(args.chat_template)
        return cls(template, variables, args.tool_call_parser)


NO_CHAT_SETTINGS = ChatSettings()


def _read_template(given: str) -> str:
    if "{{" in given or "{%" in given:
        return given
    try:
        template = Path(given).expanduser().read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(f"chat_template is neither Jinja nor a file in UTF-8: {error}") from None
    if not template.strip():
        raise StartupError(f"the chat_template {given} is empty")
    return template
