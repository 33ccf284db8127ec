"""Repetition, frequency and presence penalties, from counts of tokens that stay on the device."""

import numpy as np
import torch
from torch import Tensor

from tailrace_workers.execution.step_buffer import StepBuffer
from tailrace_workers.execution.transfer import upload
from tailrace_workers.scheduling.plan import NewRequest

_SLICE_ROWS = 128


def row_slices(rows: int) -> list[slice]:
    """Temporaries for 1,024 rows of logits at once would take gigabytes from the KV cache."""
    return [slice(start, min(start + _SLICE_ROWS, rows)) for start in range(0, rows, _SLICE_ROWS)]


class Penalties:
    def __init__(
        self, buffer: StepBuffer, max_rows: int, vocab_size: int, device: torch.device
    ) -> None:
        self._buffer = buffer
        self._vocab_size = vocab_size
        # Only the rows of sequences with penalties are written, so on a CPU others take no memory.
        size = (max_rows, vocab_size)
        self._in_prompt = torch.empty(size, dtype=torch.bool, device=device)
        self._output_counts = torch.empty(size, dtype=torch.float32, device=device)

    def add_request(self, request: NewRequest) -> None:
        token_ids = upload(request.token_ids, np.int64, self._in_prompt.device)
        prompt, output = token_ids.tensor_split([request.prompt_length - request.start])
        self._in_prompt[request.req_index].zero_().index_fill_(0, prompt, True)
        _increment(self._output_counts[request.req_index].zero_(), output)

    def add_draft(self, before: int, req_index: int, token_id: int) -> None:
        """A row whose output is that of the row `before`, and one more token."""
        self._in_prompt[req_index] = self._in_prompt[before]
        self._output_counts[req_index] = self._output_counts[before]
        self.add_tokens(req_index, [token_id])

    def add_tokens(self, req_index: int, token_ids: list[int]) -> None:
        counts = self._output_counts[req_index]
        _increment(counts, upload(token_ids, np.int64, counts.device))

    def apply(self, logits: Tensor) -> None:
        """In place, on the leading adjusted rows: float32 [rows with penalties, vocabulary]."""
        for rows in row_slices(len(logits)):
            self._apply_to_slice(logits[rows], rows)

    def count(self, token_ids: Tensor) -> None:
        """The tokens that those rows then sampled."""
        req_indices = self._buffer.adjusted_sampling.req_indices.device[: len(token_ids)]
        _increment(self._output_counts.view(-1), req_indices * self._vocab_size + token_ids)

    def _apply_to_slice(self, logits: Tensor, rows: slice) -> None:
        buffer = self._buffer
        req_indices = buffer.adjusted_sampling.req_indices.device[rows]
        counts = self._output_counts.index_select(0, req_indices)
        in_output = counts > 0
        is_repeat = self._in_prompt.index_select(0, req_indices) | in_output
        divisor = buffer.repetition_penalty.device[rows, None].where(is_repeat, 1)
        torch.where(logits > 0, logits / divisor, logits * divisor, out=logits)
        logits -= buffer.frequency_penalty.device[rows, None] * counts
        logits -= buffer.presence_penalty.device[rows, None] * in_output


def _increment(counts: Tensor, indices: Tensor) -> None:
    """Unlike `bincount`, this does not read its input on the host."""
    counts.index_add_(0, indices, counts.new_ones(len(indices)))
