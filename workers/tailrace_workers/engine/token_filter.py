"""`allowed_token_ids` and `bad_words`, as masks like a grammar's."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tailrace_workers.protocol.messages import Sampling


class TokenFilter:
    """It holds no output, so all choices of a request share one."""

    def __init__(self, sampling: Sampling, vocab_size: int) -> None:
        allowed = np.zeros(math.ceil(vocab_size / 32) * 32, bool)
        allowed[list(sampling.allowed_token_ids) or slice(vocab_size)] = True
        self._last_tokens: dict[tuple[int, ...], list[int]] = {}  # By a word's other tokens.
        for word in sampling.bad_words:
            self._last_tokens.setdefault(word[:-1], []).append(word[-1])
        allowed[self._last_tokens.pop((), [])] = False
        self._mask = np.packbits(allowed, bitorder="little").view(np.uint32)
        self._prefix_lengths = {len(prefix) for prefix in self._last_tokens}
        self.lookback = max(self._prefix_lengths, default=0)

    def mask_after(self, output: Sequence[int]) -> NDArray[np.int32]:
        """Only the last `lookback` tokens of `output` count."""
        mask = self._mask.copy()
        for length in self._prefix_lengths:
            for token in self._last_tokens.get(tuple(output[-length:]), ()):
                mask[token // 32] &= ~np.uint32(1 << token % 32)
        return mask.view(np.int32)
