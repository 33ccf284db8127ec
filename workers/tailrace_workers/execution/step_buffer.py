"""All that the host tells the device about a step, packed for one upload."""

import struct
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from tailrace_kernels.backend import SamplingTensors
from tailrace_workers.execution.transfer import staged, upload
from tailrace_workers.scheduling.plan import SchedulerConfig

_ALIGNMENT = 16  # Triton compiles anew for an address that is not a multiple of this.
_CACHED_BLOCKS = 8192


def bias_capacity(rows: int) -> int:
    """Enough for one long `logit_bias`, and for a few biases or stop tokens in every row."""
    return 1024 + 8 * rows


class Section:
    """An array on the host, and its copy at a fixed address on the device."""

    host: NDArray[Any]
    device: Tensor

    def __init__(self, dtype: DTypeLike, capacity: int, offset: int) -> None:
        self.dtype = np.dtype(dtype)
        self.offset = offset
        self.end = offset + capacity * self.dtype.itemsize
        self.length = 0
        """The elements that await the next upload."""

    def write(self, values: NDArray[Any]) -> None:
        self.length = len(values)
        self.host[: self.length] = values

    def write_list(self, values: list[int]) -> None:
        """Twice as fast as NumPy would convert it."""
        self.length = len(values)
        struct.pack_into(f"{self.length}{self.dtype.char}", self.host.data, 0, *values)

    def append(self, values: NDArray[Any]) -> None:
        start, self.length = self.length, self.length + len(values)
        self.host[start : self.length] = values

    def pad(self, length: int, value: float) -> None:
        if length > self.length:
            self.host[self.length : length] = value
            self.length = length

    def put(self, values: NDArray[Any] | list[int]) -> Tensor:
        """Gives their copy, which holds after the next upload. Too many travel on their own."""
        if len(values) > len(self.host):
            return upload(values, self.dtype, self.device.device)
        if isinstance(values, list):
            self.write_list(values)
        else:
            self.write(values)
        return self.device[: len(values)]


class SamplingSections(NamedTuple):
    """What one call of the backend's sampler needs, by row."""

    req_indices: Section
    temperature: Section
    min_p: Section
    top_k: Section
    top_p: Section
    uniform: Section

    def tensors(self, rows: int) -> SamplingTensors:
        return SamplingTensors(
            temperature=self.temperature.device[:rows],
            min_p=self.min_p.device[:rows],
            top_k=self.top_k.device[:rows],
            top_p=self.top_p.device[:rows],
            uniform=self.uniform.device[:rows],
        )


class StepBuffer:
    """A section keeps its contents until it is written again.

    An upload stops after the last section that was written, so those that few steps use come last.
    """

    def __init__(self, config: SchedulerConfig, device: torch.device) -> None:
        sequences, tokens = config.max_rows, config.token_budget
        self._sections: list[Section] = []
        self.plain_sampling = self._add_sampling(sequences)
        self.query_starts = self._add(np.int32, sequences + 1)
        self.logits_indices = self._add(np.int32, sequences)
        self.token_ids = self._add(np.int32, tokens)
        self.positions = self._add(np.int32, tokens)
        self.table_rows = self._add(np.int32, tokens)
        self.adapter_slots = self._add(np.int32, tokens if config.max_loras else 0)
        new_blocks = len(config.pools) * (sequences + tokens // config.block_size) + _CACHED_BLOCKS
        self.new_blocks = self._add(np.int32, new_blocks)
        self.new_block_indices = self._add(np.int64, new_blocks)
        self.logprob_rows = self._add(np.int64, sequences)
        self.logprob_req_indices = self._add(np.int64, sequences)
        self.adjusted_rows = self._add(np.int64, sequences)
        self.adjusted_sampling = self._add_sampling(sequences)
        self.repetition_penalty = self._add(np.float32, sequences)
        self.frequency_penalty = self._add(np.float32, sequences)
        self.presence_penalty = self._add(np.float32, sequences)
        self.biases = self._add(np.float32, bias_capacity(sequences))
        self.bias_indices = self._add(np.int64, bias_capacity(sequences))

        self._host = np.zeros(self._next_offset(), np.uint8)
        self._device = torch.zeros(len(self._host), dtype=torch.uint8, device=device)
        for section in self._sections:
            own = slice(section.offset, section.end)
            section.host = self._host[own].view(section.dtype)
            section.device = self._device[own].view(getattr(torch, section.dtype.name))

    def upload(self) -> None:
        """From a copy, so that the host may write the next step at once."""
        end = 0
        for section in self._sections:
            if section.length:
                end = section.offset + section.length * section.dtype.itemsize
                section.length = 0
        source = staged(self._host[:end], np.uint8, self._device.device)
        self._device[:end].copy_(source, non_blocking=True)

    def _add(self, dtype: DTypeLike, capacity: int) -> Section:
        self._sections.append(Section(dtype, capacity, self._next_offset()))
        return self._sections[-1]

    def _add_sampling(self, rows: int) -> SamplingSections:
        return SamplingSections(
            req_indices=self._add(np.int64, rows),
            temperature=self._add(np.float32, rows),
            min_p=self._add(np.float32, rows),
            top_k=self._add(np.int32, rows),
            top_p=self._add(np.float32, rows),
            uniform=self._add(np.float32, rows),
        )

    def _next_offset(self) -> int:
        end = self._sections[-1].end if self._sections else 0
        return end + -end % _ALIGNMENT
