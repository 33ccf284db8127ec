"""Which tokens each constrained sequence may take next, by its grammar and its token filter."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tailrace_workers.engine.grammar_compiler import matcher_error
from tailrace_workers.engine.token_filter import TokenFilter
from tailrace_workers.protocol.messages import Sampling

if TYPE_CHECKING:  # `make gpu-check` runs without llguidance.
    from llguidance import LLExecutor, LLMatcher

Mask = NDArray[np.int32]


@dataclass(slots=True)
class _Constraint:
    compiled: "LLMatcher | None"
    """Waiting sequences share their grammar's, and copy it at their first step."""
    filter: TokenFilter | None
    own_matcher: "LLMatcher | None" = None
    recent: list[int] = field(default_factory=list)
    """As much of the output as the filter reads."""
    is_stuck: bool = False
    draft_masks: list[Mask] = field(default_factory=list)

    @property
    def matcher(self) -> "LLMatcher | None":
        if self.compiled is not None:
            self.own_matcher, self.compiled = self.compiled.deep_copy(), None
        return self.own_matcher


class Constraints:
    """Its length counts the constrained sequences."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._words = math.ceil(vocab_size / 32)
        self._by_id: dict[int, _Constraint] = {}
        self._last_filter: tuple[Sampling, TokenFilter] | None = None

    def __len__(self) -> int:
        return len(self._by_id)

    def __contains__(self, sequence_id: int) -> bool:
        return sequence_id in self._by_id

    def add(self, sequence_id: int, sampling: Sampling, compiled: "LLMatcher | None") -> None:
        self._by_id[sequence_id] = _Constraint(compiled, self._filter_of(sampling))

    def advance(self, sequence_id: int, token_ids: list[int]) -> bool:
        """Returns whether the grammar can take no more tokens. Check `error` afterwards."""
        constraint = self._by_id[sequence_id]
        if constraint.filter and (lookback := constraint.filter.lookback):
            constraint.recent = (constraint.recent + token_ids)[-lookback:]
        if (matcher := constraint.matcher) is None:
            return False
        matcher.consume_tokens(token_ids)
        return matcher.is_stopped()

    def bitmask(self, sequence_ids: list[int]) -> Mask:
        """A row for each sequence, built on several threads. Check `error` afterwards."""
        bitmask = np.full((len(sequence_ids), self._words), -1, np.int32)
        constraints = [self._by_id[sequence_id] for sequence_id in sequence_ids]
        if rows := [(each.matcher, row) for row, each in enumerate(constraints) if each.matcher]:
            from llguidance.numpy import fill_next_token_bitmask_par

            fill_next_token_bitmask_par(self._executor, rows, bitmask)
        for mask, constraint in zip(bitmask, constraints, strict=True):
            if constraint.filter:
                mask &= constraint.filter.mask_after(constraint.recent)
                constraint.is_stuck = not mask.any()
                if constraint.is_stuck:
                    mask.fill(-1)  # The sampler needs a token, though it is dropped.
        return bitmask

    def forced_tokens(self, sequence_id: int) -> list[int]:
        matcher = self._by_id[sequence_id].matcher
        return matcher.deep_copy().compute_ff_tokens() if matcher else []

    def try_drafts(self, sequence_id: int, drafts: list[int]) -> list[int]:
        """The leading ones after which the output can go on. It keeps the mask after each."""
        constraint = self._by_id[sequence_id]
        trial = constraint.matcher.deep_copy() if constraint.matcher else None
        constraint.draft_masks = masks = []
        for count, token_id in enumerate(drafts, 1):
            mask = np.full(self._words, -1, np.int32)
            if trial:
                if not trial.try_consume_tokens([token_id]) or trial.is_stopped():
                    break
                mask &= np.frombuffer(trial.compute_bitmask(), np.int32)[: self._words]
            if constraint.filter:
                mask &= constraint.filter.mask_after(constraint.recent + drafts[:count])
            if (trial and trial.is_error()) or not mask.any():
                break
            masks.append(mask)
        return drafts[: len(masks)]

    def draft_masks(self, sequence_id: int) -> list[Mask]:
        """Empty once the sequence has failed."""
        constraint = self._by_id.get(sequence_id)
        return constraint.draft_masks if constraint else []

    def error(self, sequence_id: int) -> str | None:
        constraint = self._by_id[sequence_id]
        if constraint.matcher and (error := matcher_error(constraint.matcher)):
            return error
        stuck = "allowed_token_ids or bad_words leave no token that could come next"
        return stuck if constraint.is_stuck else None

    def remove(self, sequence_id: int) -> None:
        self._by_id.pop(sequence_id, None)

    @cached_property
    def _executor(self) -> "LLExecutor":
        from llguidance import LLExecutor

        return LLExecutor()

    def _filter_of(self, sampling: Sampling) -> TokenFilter | None:
        """A request's choices come in a row, with the same lists."""
        if not (sampling.allowed_token_ids or sampling.bad_words):
            return None
        if last := self._last_filter:
            is_alike = last[0].allowed_token_ids is sampling.allowed_token_ids
            if is_alike and last[0].bad_words is sampling.bad_words:
                return last[1]
        self._last_filter = sampling, TokenFilter(sampling, self._vocab_size)
        return self._last_filter[1]
