"""A reply while it is parsed: the text that a call format reads, and the events that it writes."""

import json
from collections.abc import Callable

from tailrace.tools.events import Arguments, CallStart, Event, Reasoning, Text
from tailrace.tools.marker_codes import MarkerCodes
from tailrace.tools.scanner import Scanner
from tailrace.tools.tool_choice import ToolChoice


class Reply:
    def __init__(
        self,
        tool_choice: ToolChoice | None,
        codes: MarkerCodes,
        new_id: Callable[[int], str],
        skip_special_tokens: bool,
    ) -> None:
        self.text = Scanner(codes)
        self.tool_choice = tool_choice
        self.schemas = tool_choice.schemas if tool_choice else {}
        """By the name of each function that may be called."""
        self.num_calls = 0
        self.has_reasoning = False
        self.has_text = False
        self.spell = codes.spell
        self._clean = codes.drop if skip_special_tokens else codes.spell
        self._new_id = new_id
        self._events: list[Event] = []

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def add_reasoning(self, piece: str) -> None:
        if piece := self._clean(piece):
            self.has_reasoning = True
            self._add(Reasoning(piece))

    def add_text(self, piece: str) -> None:
        # Where calls are required, anything else is the start of one that was cut short.
        is_wanted = not (self.tool_choice and self.tool_choice.is_required)
        if is_wanted and (piece := self._clean(piece)):
            self.has_text = True
            self._add(Text(piece))

    def begin_call(self, name: str) -> None:
        """From here on, what was read cannot turn out to be text."""
        self.text.commit()
        self.num_calls += 1
        if self._is_call_wanted():
            index = self.num_calls - 1
            self._events.append(CallStart(index, self._new_id(index), self.spell(name)))

    def add_arguments(self, piece: str) -> None:
        """More JSON."""
        if piece and self._is_call_wanted():
            self._add(Arguments(self.num_calls - 1, self.spell(piece)))

    def add_to_string(self, piece: str) -> None:
        """More of a string in the arguments, as it is before JSON's escapes."""
        self.add_arguments(self.quoted(piece)[1:-1])

    def quoted(self, text: str) -> str:
        return json.dumps(self.spell(text), ensure_ascii=False)

    def _is_call_wanted(self) -> bool:
        choice = self.tool_choice
        return self.num_calls == 1 or (choice is not None and choice.allows_parallel_calls)

    def _add(self, event: Reasoning | Text | Arguments) -> None:
        last = self._events[-1] if self._events else None
        if isinstance(last, type(event)):
            last.text += event.text
        else:
            self._events.append(event)
