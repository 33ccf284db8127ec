"""Structured output: which tokens each constrained sequence may take next."""

import math
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tailrace_workers.engine.grammar_compiler import matcher_error

if TYPE_CHECKING:  # `make gpu-check` runs without llguidance.
    from llguidance import LLExecutor, LLMatcher


class GrammarMatchers:
    """Where each constrained sequence stands in its grammar. Its length counts those sequences."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        # Waiting sequences share their grammar's matcher, and copy it at their first step.
        self._shared: dict[int, LLMatcher] = {}
        self._own: dict[int, LLMatcher] = {}
        self.draft_masks: dict[int, list[NDArray[np.int32]]] = {}

    def __len__(self) -> int:
        return len(self._shared) + len(self._own)

    def __contains__(self, sequence_id: int) -> bool:
        return sequence_id in self._own or sequence_id in self._shared

    def add(self, sequence_id: int, compiled: "LLMatcher") -> None:
        self._shared[sequence_id] = compiled

    def advance(self, sequence_id: int, token_ids: list[int]) -> bool:
        """Returns whether the grammar can take no more tokens. Check `error` afterwards."""
        matcher = self._matcher(sequence_id)
        matcher.consume_tokens(token_ids)
        return matcher.is_stopped()

    def bitmask(self, sequence_ids: list[int]) -> NDArray[np.int32]:
        """A row for each sequence, built on several threads. Check `error` afterwards."""
        from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

        bitmask = allocate_token_bitmask(len(sequence_ids), self._vocab_size)
        rows = [(self._matcher(sequence_id), row) for row, sequence_id in enumerate(sequence_ids)]
        fill_next_token_bitmask_par(self._executor, rows, bitmask)
        return bitmask

    def forced_tokens(self, sequence_id: int) -> list[int]:
        return self._matcher(sequence_id).deep_copy().compute_ff_tokens()

    def try_drafts(self, sequence_id: int, drafts: list[int]) -> list[int]:
        """The leading ones after which the grammar goes on. It keeps the mask after each."""
        trial, masks = self._matcher(sequence_id).deep_copy(), []
        for token_id in drafts:
            if not trial.try_consume_tokens([token_id]) or trial.is_stopped():
                break
            mask = np.frombuffer(trial.compute_bitmask(), np.int32)
            if trial.is_error():
                break
            masks.append(mask[: math.ceil(self._vocab_size / 32)])
        self.draft_masks[sequence_id] = masks
        return drafts[: len(masks)]

    def error(self, sequence_id: int) -> str | None:
        return matcher_error(self._matcher(sequence_id))

    def remove(self, sequence_id: int) -> None:
        self._own.pop(sequence_id, None)
        self._shared.pop(sequence_id, None)
        self.draft_masks.pop(sequence_id, None)

    @cached_property
    def _executor(self) -> "LLExecutor":
        from llguidance import LLExecutor

        return LLExecutor()

    def _matcher(self, sequence_id: int) -> "LLMatcher":
        if sequence_id in self._shared:
            self._own[sequence_id] = self._shared.pop(sequence_id).deep_copy()
        return self._own[sequence_id]
