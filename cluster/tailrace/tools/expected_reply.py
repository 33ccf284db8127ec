"""What a chat's reply may hold beside plain text. Grammars and the reply parser both follow it."""

from typing import NamedTuple

from tailrace.tools.formats.base import CallFormat
from tailrace.tools.formats.generic import GENERIC
from tailrace.tools.marker_codes import MarkerCodes
from tailrace.tools.reasoning import THINK, ReasoningTags, Thinking
from tailrace.tools.tool_choice import ToolChoice


class ExpectedReply(NamedTuple):
    tool_choice: ToolChoice | None = None
    call_format: CallFormat = GENERIC
    thinking: Thinking = "never"
    reasoning_tags: ReasoningTags = THINK
    is_answer_open: bool = False
    """The prompt ends inside the answer, past whatever the model writes before one."""
    codes: MarkerCodes = MarkerCodes()
    is_chat: bool = False
