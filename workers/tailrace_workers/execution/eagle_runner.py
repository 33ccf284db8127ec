"""Runs an EAGLE-3 head between the target's steps, outside any graph."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from tailrace_kernels.backend import Backend, SamplingTensors
from tailrace_kernels.cache import KVCache
from tailrace_workers.execution.input_buffers import BatchSize, InputBuffers
from tailrace_workers.execution.sampling_settings import LARGE, is_greedy, random_keys, uniforms
from tailrace_workers.execution.transfer import upload
from tailrace_workers.models.eagle import EagleModel
from tailrace_workers.protocol.messages import Sampling


class DraftStart(NamedTuple):
    req_index: int
    row: int
    """In the last step: that which gave the sequence its last token."""
    position: int
    """Of that token."""
    num_drafts: int
    sampling: Sampling


class EagleRunner:
    """A position's slot in the cache holds its hidden state with the token after it.

    So a cached prefix's last slot may be of another continuation, which only makes drafts worse.
    """

    def __init__(
        self, model: EagleModel, backend: Backend, cache: KVCache, inputs: InputBuffers
    ) -> None:
        self.step_size = BatchSize(0, 0, only_decodes=False)
        """Of the target's last step."""
        self.write_blocks = inputs.write_blocks
        self._model = model
        self._backend = backend
        self._cache = cache
        self._inputs = inputs
        self._hidden_states = torch.empty(0)

    def extend(self, next_ids: list[int]) -> None:
        """Follows the target's last step, given the token after each of its own."""
        tokens = self.step_size.tokens
        padded = self._upload(next_ids + [0] * (tokens - len(next_ids)), np.int32)
        step = self._cache.begin_step(self._inputs.batch(self.step_size))
        states = self._model.combine_target_states(tokens)
        self._hidden_states = self._model.forward(states, padded, step)

    def draft(self, starts: Sequence[DraftStart]) -> list[list[int]]:
        """`starts` are by falling count. Each must have blocks for its drafts."""
        rows = self._upload([each.row for each in starts], np.int64)
        hidden_states = self._hidden_states.index_select(0, rows)
        drafts = rows.new_zeros(len(starts), starts[0].num_drafts)
        for index in range(starts[0].num_drafts):
            live = [each for each in starts if each.num_drafts > index]
            if index:
                last_ids = drafts[: len(live), index - 1].int()
                hidden_states = self._advance(live, index - 1, hidden_states[: len(live)], last_ids)
            ids = self._backend.sample(self._model.logits(hidden_states), self._params(live, index))
            # A head that has met NaN may give any number.
            known = ids.clamp(0, len(self._model.target_ids) - 1)
            drafts[: len(live), index] = self._model.target_ids[known]
        return [row[: each.num_drafts] for row, each in zip(drafts.tolist(), starts, strict=True)]

    def _advance(
        self, live: list[DraftStart], offset: int, hidden_states: Tensor, ids: Tensor
    ) -> Tensor:
        batch = self._inputs.batch(self.step_size)._replace(
            positions=self._upload([each.position + offset for each in live], np.int32),
            table_rows=self._upload([each.req_index for each in live], np.int32),
            query_starts=self._upload(np.arange(len(live) + 1), np.int32),
            only_decodes=True,
        )
        return self._model.forward(hidden_states, ids, self._cache.begin_step(batch))

    def _params(self, live: list[DraftStart], index: int) -> SamplingTensors:
        """The target's settings and draws. The head's tokens are in the target's order."""
        settings, size = [each.sampling for each in live], len(self._model.target_ids)
        seeds = np.array([each.seed for each in settings], np.uint64)
        keys = random_keys(seeds, [each.choice for each in settings])
        draws = uniforms(keys, [each.position + 1 + index for each in live])
        temperatures = [0 if is_greedy(each) else min(each.temperature, LARGE) for each in settings]
        return SamplingTensors(
            temperature=self._upload(temperatures, np.float32),
            min_p=self._upload([each.min_p for each in settings], np.float32),
            top_k=self._upload([min(each.top_k, size) for each in settings], np.int32),
            top_p=self._upload([each.top_p for each in settings], np.float32),
            uniform=self._upload(draws, np.float32),
        )

    def _upload(self, values: ArrayLike, dtype: DTypeLike) -> Tensor:
        return upload(values, dtype, self._backend.device)
