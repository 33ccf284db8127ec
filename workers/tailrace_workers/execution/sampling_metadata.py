"""Which rows of a step's logits need what from the sampler, written to the step's buffer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tailrace_workers.execution.graphs import Buckets, fitting
from tailrace_workers.execution.input_buffers import Ints
from tailrace_workers.execution.sampling_settings import (
    NO_LOGPROBS,
    SamplingSettings,
    random_keys,
    uniforms,
)
from tailrace_workers.execution.step_buffer import SamplingSections, StepBuffer, bias_capacity


class SamplingMetadata:
    """Most steps have the batch of the one before. They keep this, and write only random numbers.

    A row is adjusted if biases, `min_tokens`, penalties or a grammar change its logits.
    """

    def __init__(
        self,
        req_indices: list[int],
        positions: Ints,
        settings: SamplingSettings,
        buffer: StepBuffer,
        buckets: Buckets,
        vocab_size: int,
    ) -> None:
        self._buffer = buffer
        self._spare_req_index = len(settings.table)
        self._req_index_list = req_indices
        self.req_indices = np.fromiter(req_indices, np.int64, len(req_indices))
        self._rows = rows = settings.table.take(self.req_indices)
        self._keys = None
        if rows["temperature"].any():
            self._keys = random_keys(rows["seed"], rows["choice"])

        is_short = rows["min_length"] > positions
        (self._short_rows,) = is_short.nonzero()
        is_adjusted = is_short | rows["has_logit_bias"] | rows["is_constrained"]
        (penalised,) = rows["has_penalties"].nonzero()
        (others,) = (is_adjusted & ~rows["has_penalties"]).nonzero()
        self.num_penalised = len(penalised)
        self.adjusted_rows = np.concatenate([penalised, others])
        """Those with penalties come first."""
        self.biases: tuple[Tensor, Tensor] | None = None
        """Indices into the adjusted rows' flattened logits, and what to add there."""
        self.biased_graph: int | None = None
        """Its size, if a graph can do all that the adjusted rows need."""

        padded_rows = fitting(buckets.rows, len(rows))
        self._write_sampling(buffer.plain_sampling, self.req_indices, rows, padded_rows)
        if self.adjusted_rows.size:
            # Their plain tokens are replaced, and greedy ones cost least.
            buffer.plain_sampling.temperature.host[self.adjusted_rows] = 0
            self._write_adjusted(settings, is_short, buckets, vocab_size)
        self.num_logprobs = self._write_logprobs()
        """For each row with logprobs: its `req_index`, and how many top tokens it asked for."""

    def holds_for(self, req_indices: list[int], positions: Ints) -> bool:
        if req_indices != self._req_index_list:
            return False
        short = self._short_rows
        return not short.size or bool((self._rows["min_length"] > positions)[short].all())

    def write_uniforms(self, positions: Ints) -> None:
        if self._keys is not None:
            values = uniforms(self._keys, positions)
            self._buffer.plain_sampling.uniform.write(values)
            self._buffer.adjusted_sampling.uniform.write(values[self.adjusted_rows])

    def _write_sampling(
        self, sections: SamplingSections, req_indices: Ints, rows: NDArray[Any], size: int | None
    ) -> None:
        """Rows that pad them to `size` are greedy, and leave their token at the spare index."""
        sections.req_indices.write(req_indices)
        sections.temperature.write(rows["temperature"])
        sections.min_p.write(rows["min_p"])
        sections.top_k.write(rows["top_k"])
        sections.top_p.write(rows["top_p"])
        if size:
            sections.req_indices.pad(size, self._spare_req_index)
            sections.temperature.pad(size, 0)

    def _write_adjusted(
        self, settings: SamplingSettings, is_short: NDArray[np.bool], buckets: Buckets, width: int
    ) -> None:
        buffer, rows = self._buffer, self._rows.take(self.adjusted_rows)
        req_indices, is_short = self.req_indices[self.adjusted_rows], is_short[self.adjusted_rows]
        size = fitting(buckets.biased_rows, len(rows))
        self._write_sampling(buffer.adjusted_sampling, req_indices, rows, size)
        buffer.adjusted_rows.write(self.adjusted_rows)
        buffer.adjusted_rows.pad(size or 0, 0)
        buffer.repetition_penalty.write(rows["repetition_penalty"])
        buffer.frequency_penalty.write(rows["frequency_penalty"])
        buffer.presence_penalty.write(rows["presence_penalty"])

        biased = np.flatnonzero(rows["has_logit_bias"] | is_short)
        if not biased.size:
            return
        by_row = []
        for row in biased:
            biases = settings.biases[req_indices[row]]
            by_row.append(biases.until_min_tokens if is_short[row] else biases.always)
        token_ids, values = np.concatenate(by_row).T
        indices = biased.repeat([len(each) for each in by_row]) * width + token_ids.astype(np.int64)
        self.biases = buffer.bias_indices.put(indices), buffer.biases.put(values)
        has_only_biases = not self.num_penalised and not rows["is_constrained"].any()
        if size and has_only_biases and len(values) <= bias_capacity(size):
            self.biased_graph = size
            buffer.bias_indices.pad(bias_capacity(size), 0)
            buffer.biases.pad(bias_capacity(size), -0.0)  # Adding this changes no bit.

    def _write_logprobs(self) -> dict[int, int]:
        (rows,) = (self._rows["logprobs"] != NO_LOGPROBS).nonzero()
        req_indices, counts = self.req_indices[rows], self._rows["logprobs"][rows]
        self._buffer.logprob_rows.write(rows)
        self._buffer.logprob_req_indices.write(req_indices)
        return dict(zip(req_indices.tolist(), counts.tolist(), strict=True))
