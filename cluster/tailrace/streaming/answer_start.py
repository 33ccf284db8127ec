"""Finds where a reply's reasoning ends, since stop strings apply to the answer alone."""

from tailrace.tools.expected_reply import ExpectedReply


class AnswerStart:
    """It holds back text until it is known to be reasoning or not."""

    def __init__(self, expected: ExpectedReply) -> None:
        encode, tags = expected.codes.encode, expected.reasoning_tags
        self._start, self._end = encode(tags.start), encode(tags.end)
        header = expected.call_format.answer_header
        self._header = encode(tags.after + header) if header else ""
        self._state = "reasoning" if expected.thinking == "begun" else "opening"
        self._held = ""

    def split(self, piece: str) -> tuple[str, str]:
        """What precedes the answer, and what belongs to it."""
        if self._state == "answer":
            return "", piece
        text, before = self._held + piece, ""
        self._held = ""
        if self._state == "opening":
            if self._start.startswith(text.lstrip()):
                self._held = text
                return "", ""
            self._state = "reasoning" if text.lstrip().startswith(self._start) else "answer"
        if self._state == "reasoning":
            thought, end, rest = text.partition(self._end)
            if not end:
                cut = next(i for i in range(len(text) + 1) if self._end.startswith(text[i:]))
                self._held = text[cut:]
                return text[:cut], ""
            self._state, before, text = "closing", thought + end, rest
        if self._state == "closing":
            rest = text.lstrip()
            before += text[: len(text) - len(rest)]
            if self._header.startswith(rest):
                self._held = rest
                return before, ""
            self._state, text = "answer", rest.removeprefix(self._header)
            before += rest[: len(rest) - len(text)]
        return before, text

    def flush(self) -> tuple[str, str]:
        held, self._held = self._held, ""
        return ("", held) if self._state == "opening" else (held, "")
