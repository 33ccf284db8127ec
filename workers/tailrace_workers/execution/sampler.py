"""Turns a batch of logits into tokens: biases, penalties, grammar masks, then sampling."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace_kernels.backend import Backend, LogprobsTensors
from tailrace_workers.execution.graphs import Buckets, Graphs
from tailrace_workers.execution.input_buffers import Ints
from tailrace_workers.execution.penalties import Penalties, row_slices
from tailrace_workers.execution.sampling_metadata import SamplingMetadata
from tailrace_workers.execution.sampling_settings import LARGE, SamplingSettings, has_penalties
from tailrace_workers.execution.step_buffer import SamplingSections, StepBuffer, bias_capacity
from tailrace_workers.execution.transfer import upload
from tailrace_workers.scheduling.plan import Chunk, NewRequest


class GrammarMasks(NamedTuple):
    """The tokens that each constrained sequence may take next."""

    req_indices: list[int]
    bitmask: NDArray[np.int32]
    """[sequences, ceil(vocabulary / 32)]: a bit for each token, lowest first, set if allowed."""


class SamplerOutput(NamedTuple):
    req_indices: Ints
    last_sampled: Tensor
    """The tokens, by `req_index`. The next step overwrites them."""
    num_logprobs: dict[int, int]
    """For each row of `logprobs`: its `req_index`, and how many top tokens it asked for."""
    logprobs: LogprobsTensors | None
    """The model's own, before any setting applies."""


class Sampler:
    """All rows are sampled from the logits as they are. Adjusted rows are then sampled again.

    That second pass works on float32 copies of those rows alone, and all arithmetic outside the
    backend is elementwise. So no row's result depends on the others.
    """

    def __init__(
        self,
        backend: Backend,
        buffer: StepBuffer,
        last_sampled: Tensor,
        graphs: Graphs,
        buckets: Buckets,
        vocab_size: int,
    ) -> None:
        """Tokens go to `last_sampled`, which has a place for each `req_index` and a spare one."""
        max_rows, device = len(last_sampled) - 1, backend.device
        self._backend = backend
        self._buffer = buffer
        self._last_sampled = last_sampled
        self._graphs = graphs
        self._buckets = buckets
        self._vocab_size = vocab_size
        self._settings = SamplingSettings(max_rows, vocab_size)
        self._penalties = Penalties(buffer, max_rows, vocab_size, device)
        self._metadata: SamplingMetadata | None = None
        self._bits = upload(1 << np.arange(8), np.uint8, device)
        size = (max(buckets.rows, default=0), vocab_size)
        self.graph_logits = torch.zeros(size, dtype=backend.activation_dtype, device=device)
        """Where the output head's graphs leave their logits, if `needs_logits`."""

    @property
    def needs_logits(self) -> bool:
        """Whether `finish` will read them in this step."""
        metadata = self._metadata
        return bool(metadata and (metadata.adjusted_rows.size or metadata.num_logprobs))

    def add_request(self, request: NewRequest) -> None:
        self._metadata = None
        self._settings.add(request)
        if has_penalties(request.sampling):
            self._penalties.add_request(request)

    def add_drafts(self, chunk: Chunk) -> None:
        """Each draft's row is sampled as its sequence would be, had it come so far."""
        self._metadata = None
        rows = chunk.sampled_indices
        self._settings.copy(chunk.req_index, rows[1:])
        if self._settings.table[chunk.req_index]["has_penalties"]:
            for before, row, token_id in zip(rows, rows[1:], chunk.drafts, strict=False):
                self._penalties.add_draft(before, row, token_id)

    def count_tokens(self, req_index: int, token_ids: list[int]) -> None:
        """Those that drafts' rows gave a sequence."""
        if self._settings.table[req_index]["has_penalties"]:
            self._penalties.add_tokens(req_index, token_ids)

    def write_step(self, req_indices: list[int], positions: Ints) -> None:
        """Before the step's upload. Each row's token is for that sequence and position."""
        if not (self._metadata and self._metadata.holds_for(req_indices, positions)):
            self._metadata = SamplingMetadata(
                req_indices,
                positions,
                settings=self._settings,
                buffer=self._buffer,
                buckets=self._buckets,
                vocab_size=self._vocab_size,
            )
        self._metadata.write_uniforms(positions)

    def sample_plain(self, logits: Tensor) -> None:
        """[rows, vocabulary], padding included. A graph can hold it."""
        self._sample(logits, self._buffer.plain_sampling)

    def sample_biased(self, rows: int) -> None:
        """What a graph holds for this many adjusted rows of `graph_logits`, with only biases."""
        buffer, count = self._buffer, bias_capacity(rows)
        biases = buffer.bias_indices.device[:count], buffer.biases.device[:count]
        self._sample(self._widen(self.graph_logits, rows, biases), buffer.adjusted_sampling)

    def finish(self, logits: Tensor, masks: GrammarMasks | None) -> SamplerOutput:
        """After `sample_plain` on the same logits: the adjusted rows, and logprobs."""
        metadata = self._metadata
        assert metadata
        if metadata.biased_graph and logits is self.graph_logits:
            self._graphs.run(self.sample_biased, metadata.biased_graph)
        elif metadata.adjusted_rows.size:
            self._sample_adjusted(logits, metadata, masks)
        return SamplerOutput(
            req_indices=metadata.req_indices,
            last_sampled=self._last_sampled,
            num_logprobs=metadata.num_logprobs,
            logprobs=self._logprobs(logits, metadata) if metadata.num_logprobs else None,
        )

    def _sample(self, logits: Tensor, sections: SamplingSections) -> Tensor:
        rows = len(logits)
        token_ids = self._backend.sample(logits, sections.tensors(rows))
        self._last_sampled.index_copy_(0, sections.req_indices.device[:rows], token_ids)
        return token_ids

    def _sample_adjusted(
        self, logits: Tensor, metadata: SamplingMetadata, masks: GrammarMasks | None
    ) -> None:
        adjusted = self._widen(logits, len(metadata.adjusted_rows), metadata.biases)
        if metadata.num_penalised:
            self._penalties.apply(adjusted[: metadata.num_penalised])
        if masks:
            self._apply_masks(adjusted, metadata.req_indices[metadata.adjusted_rows], masks)
        token_ids = self._sample(adjusted, self._buffer.adjusted_sampling)
        if metadata.num_penalised:
            self._penalties.count(token_ids[: metadata.num_penalised])

    def _widen(self, logits: Tensor, rows: int, biases: tuple[Tensor, Tensor] | None) -> Tensor:
        """The adjusted rows in float32, with their biases. In 16 bits those would round."""
        adjusted = logits.index_select(0, self._buffer.adjusted_rows.device[:rows]).float()
        if biases:
            adjusted.view(-1).index_add_(0, *biases)
        return adjusted

    def _apply_masks(self, logits: Tensor, req_indices: Ints, masks: GrammarMasks) -> None:
        row_of = {req_index: row for row, req_index in enumerate(req_indices.tolist())}
        rows = upload([row_of[each] for each in masks.req_indices], np.int64, logits.device)
        packed = upload(masks.bitmask.view(np.uint8), np.uint8, logits.device)
        for part in row_slices(len(rows)):
            allowed = (packed[part, :, None] & self._bits).flatten(1)[:, : self._vocab_size]
            # The grammar wins over `min_tokens`: a token that only it allows stays possible.
            possible = logits.index_select(0, rows[part]).clamp_(min=-LARGE)
            logits.index_copy_(0, rows[part], possible.masked_fill_(allowed == 0, -torch.inf))

    def _logprobs(self, logits: Tensor, metadata: SamplingMetadata) -> LogprobsTensors:
        buffer, rows = self._buffer, len(metadata.num_logprobs)
        return self._backend.compute_logprobs(
            logits.index_select(0, buffer.logprob_rows.device[:rows]),
            self._last_sampled.index_select(0, buffer.logprob_req_indices.device[:rows]),
            max(metadata.num_logprobs.values()),
        )
