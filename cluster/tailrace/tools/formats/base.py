"""What a call format says about itself. Grammars and the reply parser both follow it."""

import re
from typing import Any

from tailrace.tools.history import Message
from tailrace.tools.reasoning import ReasoningTags
from tailrace.tools.reply import Reply
from tailrace.tools.scanner import Parsing

NAME = re.compile(r"[\w.:/ -]*")


class CallFormat:
    """Some attributes are patterns, from which grammars are built.

    In a pattern, `(`, `|`, `)` and `?` are as in a regex, TEXT is any text up to the marker after
    it, PROSE is text that is no JSON object, and the words in capitals that an attribute names are
    placeholders. The rest is literal.
    """

    signs: tuple[str, ...] = ()
    """Texts that are all in the chat template of a model with this format."""
    markers: tuple[str, ...] = ()
    """Tags that may be single tokens. The parser sees these, also where they are special."""
    skipped_tokens: tuple[str, ...] = ()
    """Special tokens in the patterns that the parser can do without."""
    stop_tokens: tuple[str, ...] = ()
    """They end a reply, whether or not the checkpoint lists them as EOS."""
    reasoning_tags: ReasoningTags | None = None
    """Only if they belong to the format."""
    needs_instructions = False
    """The model's template knows no tools, so `adapt_messages` explains them."""

    marker = ""
    """The tag before the calls, or empty. A pattern needs its own `text_or_calls` and `openers`."""
    calls = "CALL"
    """The pattern after `marker`. CALL is one call, or several with `between` them."""
    call = ""
    """The pattern of one call, with NAME, ARGUMENTS and ID."""
    between: str | None = None
    """A pattern, or None if a reply has room for only one call."""
    lead = ""
    """The pattern of the whitespace with which the model starts every reply."""
    answer_header = ""
    """What the model writes before an answer."""

    def parsed_tokens(self, tags: ReasoningTags) -> tuple[str, ...]:
        """The markers, with those of the model's reasoning."""
        return self.markers if self.reasoning_tags else (*self.markers, tags.start, tags.end)

    def tokens(self, tags: ReasoningTags) -> tuple[str, ...]:
        """All that may be a single token."""
        return (*self.parsed_tokens(tags), *self.skipped_tokens, *self.stop_tokens)

    def answer(self) -> str:
        """The pattern of an ANSWER with its header."""
        return f"{self.answer_header}ANSWER"

    def text_or_calls(self) -> str:
        """The pattern of a reply that is free but for its CALLS."""
        return f"TEXT|TEXT{self.marker}CALLS"

    def call_id(self, digits: str) -> str:
        return f"call_{digits}"

    def adapt_messages(self, messages: list[Message], tools: list[Message]) -> list[Message]:
        """Puts earlier calls and their results as the family's templates want them."""
        return messages

    def adapt_variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        return variables

    def parse(self, reply: Reply) -> Parsing[None]:
        """Reads what follows the opening reasoning. Whatever it leaves is text."""
        text = reply.text
        while reply.tool_choice and (
            marker := (yield from text.before(self.openers(reply), reply.add_text, trim=True))
        ):
            calls_before = reply.num_calls
            passed = (yield from text.whitespace()) + text.take(marker)
            text.mark()
            yield from self.parse_call(reply, marker)
            text.rewind()
            if reply.num_calls == calls_before:
                reply.add_text(passed)
            else:
                yield from text.whitespace()

    def openers(self, reply: Reply) -> tuple[str, ...]:
        return (self.marker,)

    def parse_call(self, reply: Reply, opener: str) -> Parsing[None]:
        """Reads what follows one of the `openers`. Unless it begins a call, that is text."""
        raise NotImplementedError
