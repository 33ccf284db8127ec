"""The logprobs of a prompt or of a choice, position after position."""

from array import array

from tailrace.inputs.tokenizer import Tokenizer
from tailrace.outputs import Logprob
from tailrace_workers.protocol.messages import TokenLogprobs

Ranked = dict[int, tuple[float, int]]
"""At one position, the logprob and rank by token id: of its token, then of the likeliest ones."""


class LogprobsLog:
    """Packed in arrays: millions of objects would be slow to make, to collect and to free."""

    def __init__(self) -> None:
        self._token_ids = array("i")
        self._logprobs = array("d")
        self._ranks = array("i")
        self._top_ids = array("i")
        self._top_logprobs = array("d")
        self._top_bounds = array("q", [0])
        self.unpacked: list[dict[int, Logprob]] = []
        """As the Python API gives them, for as many positions as `unpack` has reached."""

    def __len__(self) -> int:
        return len(self._token_ids)

    def append(self, token_id: int, logprobs: TokenLogprobs) -> None:
        self._token_ids.append(token_id)
        self._logprobs.append(logprobs.logprob)
        self._ranks.append(logprobs.rank)
        self._top_ids.fromlist(logprobs.top_ids)
        self._top_logprobs.fromlist(logprobs.top_logprobs)
        self._top_bounds.append(len(self._top_ids))

    def token_id(self, position: int) -> int:
        return self._token_ids[position]

    def entry(self, position: int) -> TokenLogprobs:
        """As it was appended."""
        top = slice(self._top_bounds[position], self._top_bounds[position + 1])
        top_ids, top_logprobs = self._top_ids[top].tolist(), self._top_logprobs[top].tolist()
        return TokenLogprobs(self._logprobs[position], self._ranks[position], top_ids, top_logprobs)

    def ranked(self, position: int) -> Ranked:
        ranked = {self._token_ids[position]: (self._logprobs[position], self._ranks[position])}
        top = slice(self._top_bounds[position], self._top_bounds[position + 1])
        pairs = zip(self._top_ids[top], self._top_logprobs[top], strict=True)
        for rank, (top_id, logprob) in enumerate(pairs, 1):
            ranked.setdefault(top_id, (logprob, rank))
        return ranked

    def unpack(self, tokenizer: Tokenizer, max_positions: int) -> int:
        """Adds the next positions to `unpacked`, and returns how many."""
        positions = range(len(self.unpacked), len(self))[:max_positions]
        self.unpacked += [
            {
                id_: Logprob(logprob, rank, tokenizer.token_text(id_))
                for id_, (logprob, rank) in self.ranked(position).items()
            }
            for position in positions
        ]
        return len(positions)
