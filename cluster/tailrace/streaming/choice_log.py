"""The append-only record of one choice."""

from tailrace.inputs.request import Request
from tailrace.inputs.tokenizer import Tokenizer
from tailrace.streaming.answer_start import AnswerStart
from tailrace.streaming.detokenizer import Detokenizer
from tailrace.streaming.logprobs_log import LogprobsLog
from tailrace.streaming.stops import StopMatcher
from tailrace_workers.protocol.messages import SequenceOutput

# All choices of a request may end in one step, so none may leave much to decode for the end.
MAX_UNDECODED_TOKENS = 32


class ChoiceLog:
    def __init__(self, tokenizer: Tokenizer, request: Request) -> None:
        params = request.params
        self.token_ids: list[int] = []
        self.pieces: list[str] = []
        """In a chat, they have `MarkerCodes` in them."""
        self._decoded = 0
        self.logprobs = LogprobsLog()
        self.cumulative_logprob = 0.0
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self._tokenizer = tokenizer
        self._params = params
        # A grammar also stops an output, on a token that belongs to its text.
        self._stop_token_ids = request.sampling.stop_token_ids
        codes = self._codes = request.expected.codes
        self._decoder = Detokenizer(tokenizer, params.skip_special_tokens, codes.by_token_id)
        stops = {form for stop in params.stop or () for form in (stop, codes.encode(stop))}
        self._stops = StopMatcher(stops, params.include_stop_str_in_output)
        self._answer_start = None
        # Whoever names the tag that ends reasoning means to stop there.
        end_tag = request.expected.reasoning_tags.end
        if stops and request.expected.is_chat and not any(end_tag in stop for stop in stops):
            self._answer_start = AnswerStart(request.expected)
        self.is_plain = not params.stop and params.logprobs is None
        """Its tokens need no look until they are read."""
        self.check_at = 0
        """For its collector: the length below which a new token changes nothing."""

    def decode_all(self) -> None:
        """Bring `pieces` up to date. Only a search for stop strings needs that at every token."""
        if self._decoded < len(self.token_ids):
            token_ids = self.token_ids[self._decoded :]
            self._decoded = len(self.token_ids)
            self.pieces.append("".join(map(self._decoder.push, token_ids)))

    def decode_if_behind(self) -> None:
        if len(self.token_ids) - self._decoded >= MAX_UNDECODED_TOKENS:
            self.decode_all()

    def extend(self, output: SequenceOutput) -> None:
        """Take an output's tokens, up to the one that completes a stop string."""
        if self.is_plain and output.finish_reason is None:
            self.token_ids += output.token_ids
            self.decode_if_behind()
            return
        self.decode_all()
        for index, token_id in enumerate(output.token_ids):
            self.token_ids.append(token_id)
            self._decoded += 1
            if output.logprobs:
                self.logprobs.append(token_id, output.logprobs[index])
                self.cumulative_logprob += output.logprobs[index].logprob
            if output.finish_reason == "stop" and index == len(output.token_ids) - 1:
                if token_id in (self._params.stop_token_ids or ()):
                    self.stop_reason = token_id
                if token_id in self._stop_token_ids and not self._params.include_stop_str_in_output:
                    break
            self._add_text(self._decoder.push(token_id))
            if self.finish_reason:
                return
        if output.finish_reason:
            self.close(output.finish_reason)

    def close(self, reason: str) -> None:
        """Release whatever was held back."""
        self.decode_all()
        self._add_text(self._decoder.flush())
        if self._answer_start and self.finish_reason is None:
            self._add_split_text(*self._answer_start.flush())
        if self.finish_reason is None:
            self.pieces.append(self._stops.flush())
            self.finish_reason = reason

    def _add_text(self, piece: str) -> None:
        before, answer = self._answer_start.split(piece) if self._answer_start else ("", piece)
        self._add_split_text(before, answer)

    def _add_split_text(self, before: str, answer: str) -> None:
        may_stop = len(self.token_ids) > self._params.min_tokens
        text, stop = self._stops.push(answer, may_stop=may_stop)
        self.pieces.append(before + text)
        if stop is not None:
            self.finish_reason, self.stop_reason = "stop", self._codes.spell(stop)
