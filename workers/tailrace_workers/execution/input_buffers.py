"""The model's inputs, from a plan to tensors that stay at one address on the device."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace_kernels.cache import AttentionBatch
from tailrace_kernels.lora import NO_SLOT
from tailrace_workers.execution.step_buffer import StepBuffer
from tailrace_workers.execution.transfer import upload
from tailrace_workers.scheduling.plan import ON_DEVICE, Chunk, Decodes, SchedulerConfig, StepPlan

Ints = NDArray[np.integer]


class BatchSize(NamedTuple):
    """The size of a step's inputs, padding included. Nothing else decides what a step launches."""

    tokens: int
    sequences: int
    only_decodes: bool


class InputBuffers:
    """A step's tokens are those of its decodes, then those of its chunks, then padding.

    Padding has a spare `req_index`, whose only block follows the scheduler's last in each pool. It
    is idle decodes in a step of only decodes, and else empty sequences and tokens of no sequence.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        max_length: int,
        buffer: StepBuffer,
        device: torch.device,
        share_tokens: Callable[[Tensor], None] | None,
    ) -> None:
        """Only with `share_tokens` may a plan have `ON_DEVICE` tokens.

        It gives the leader's tensor to the other ranks, since only the leader samples.
        """
        self._buffer = buffer
        self._share_tokens = share_tokens
        self._block_size = config.block_size
        self._spare_req_index = config.max_rows
        rows = config.max_rows + 1
        self.last_sampled = torch.zeros(rows, dtype=torch.int64, device=device)
        """Each sequence's newest token, by `req_index`. The sampler writes it."""
        # The tokens that each sequence came with. Later ones arrive one by one, in plans.
        self._host_tokens = np.zeros((rows, max_length + 1), np.int32)
        self._table_width = math.ceil(max_length / config.block_size)
        size = (len(config.pools), rows, self._table_width)
        self._block_tables = torch.zeros(size, dtype=torch.int32, device=device)
        for tables, pool in zip(self._block_tables, config.pools, strict=True):
            tables[self._spare_req_index].fill_(pool.size)
        self._pool_offsets = [pool * rows * self._table_width for pool in range(len(config.pools))]
        self._flat_tables = self._block_tables.view(-1)
        self._table_update: tuple[Tensor, Tensor] | None = None
        self._counting = np.arange(rows, dtype=np.int32)
        self._adapter_slots = np.full(rows, NO_SLOT, np.int32) if config.max_loras else None
        self._last_size: BatchSize | None = None
        self._last_batch: AttentionBatch | None = None

    def write_step(self, plan: StepPlan, size: BatchSize) -> Ints:
        """Returns the positions of the tokens that the step samples. `upload` comes next."""
        for request in plan.new_requests:
            stop = request.start + len(request.token_ids)
            self._host_tokens[request.req_index, request.start : stop] = request.token_ids
            if self._adapter_slots is not None:
                slot = request.adapter_slot
                self._adapter_slots[request.req_index] = NO_SLOT if slot is None else slot
        self._write_decodes(plan.decodes)
        if plan.chunks:
            self._append_chunks(plan.chunks)
        self._write_new_blocks(plan)
        buffer = self._buffer
        logits_indices = buffer.logits_indices.host[: buffer.logits_indices.length]
        sampled_positions: Ints = buffer.positions.host.take(logits_indices) + 1
        self._pad(size)
        return sampled_positions

    def upload(self) -> None:
        """With all else that has been written to the step's buffer."""
        self._buffer.upload()
        if self._table_update:
            self._flat_tables.index_copy_(0, *self._table_update)
            self._table_update = None

    def load_idle_step(self, size: BatchSize) -> None:
        """One that touches nothing of any sequence."""
        self._write_decodes(Decodes([self._spare_req_index], positions=[0], token_ids=[0]))
        self._pad(size)
        self.upload()

    def token_ids(self, size: BatchSize) -> Tensor:
        """[tokens]. Like `batch`, it works on the device alone, so a CUDA graph can hold it."""
        token_ids = self._buffer.token_ids.device[: size.tokens]
        if not self._share_tokens:
            return token_ids
        sampled = self.last_sampled.index_select(0, self.batch(size).table_rows).int()
        token_ids = torch.where(token_ids == ON_DEVICE, sampled, token_ids)
        self._share_tokens(token_ids)
        return token_ids

    def batch(self, size: BatchSize) -> AttentionBatch:
        """Views, which are kept because most steps have the size of the one before."""
        if self._last_batch is None or self._last_size != size:
            self._last_size = size
            self._last_batch = AttentionBatch(
                positions=self._buffer.positions.device[: size.tokens],
                table_rows=self._buffer.table_rows.device[: size.tokens],
                query_starts=self._buffer.query_starts.device[: size.sequences + 1],
                block_tables=self._block_tables,
                only_decodes=size.only_decodes,
            )
        return self._last_batch

    def adapter_slots(self, size: BatchSize) -> Tensor:
        """[tokens], with `max_loras`. Every step writes them anew, so a pass may overwrite them."""
        return self._buffer.adapter_slots.device[: size.tokens]

    def logits_indices(self, rows: int) -> Tensor:
        """The tokens whose logits are sampled, and then token 0."""
        return self._buffer.logits_indices.device[:rows]

    def write_blocks(self, req_index: int, first_column: int, blocks: list[int]) -> None:
        """In the first pool, ahead of the plan that will bring them."""
        entries = upload(blocks, np.int32, self._block_tables.device)
        self._block_tables[0, req_index, first_column : first_column + len(blocks)] = entries

    def prompt_tokens(self, req_index: int, start: int, stop: int) -> NDArray[np.int32]:
        return self._host_tokens[req_index, start:stop]

    def _write_decodes(self, decodes: Decodes) -> None:
        buffer, count = self._buffer, len(decodes.req_indices)
        buffer.token_ids.write_list(decodes.token_ids)
        buffer.positions.write_list(decodes.positions)
        buffer.table_rows.write_list(decodes.req_indices)
        buffer.query_starts.write(self._counting[: count + 1])
        buffer.logits_indices.write(self._counting[:count])

    def _append_chunks(self, chunks: list[Chunk]) -> None:
        columns = [(each.req_index, each.num_tokens, each.stop, each.last_token) for each in chunks]
        req_indices, lengths, stops, last_tokens = np.array(columns).T
        ends = lengths.cumsum()
        table_rows = req_indices.repeat(lengths)
        positions = np.arange(ends[-1]) + (stops - ends).repeat(lengths)
        verifying = [index for index, each in enumerate(chunks) if each.drafts]
        for each in (chunks[index] for index in verifying):
            # They stay, for a recurrent model that must compute the right ones again.
            tail = each.last_token, *each.drafts
            self._host_tokens[each.req_index, each.stop - len(tail) : each.stop] = tail
        last_tokens[verifying] = [chunks[index].drafts[-1] for index in verifying]
        token_ids = self._host_tokens[table_rows, positions]
        token_ids[ends - 1] = last_tokens

        buffer = self._buffer
        ends += buffer.token_ids.length
        buffer.token_ids.append(token_ids)
        buffer.positions.append(positions)
        buffer.table_rows.append(table_rows)
        buffer.query_starts.append(ends)
        sampled = np.array([each.samples + len(each.drafts) for each in chunks])
        buffer.logits_indices.append(
            np.arange(sampled.sum()) + (ends - sampled.cumsum()).repeat(sampled)
        )

    def _write_new_blocks(self, plan: StepPlan) -> None:
        decodes, width, block_size = plan.decodes, self._table_width, self._block_size
        blocks, offsets = decodes.new_blocks.copy(), self._pool_offsets
        req_indices, positions = decodes.req_indices, decodes.positions
        indices = [  # Into the flattened tables.
            offset + req_indices[index] * width + positions[index] // block_size
            for index in decodes.block_starts
            for offset in offsets
        ]
        for chunk in plan.chunks:
            end = chunk.req_index * width + math.ceil(chunk.stop / block_size)
            for offset, entries in zip(offsets, chunk.new_blocks, strict=False):
                indices += range(offset + end - len(entries), offset + end)
                blocks += entries
        if blocks:
            buffer = self._buffer
            self._table_update = (
                buffer.new_block_indices.put(indices),
                buffer.new_blocks.put(blocks),
            )

    def _pad(self, size: BatchSize) -> None:
        buffer = self._buffer
        if size.only_decodes:
            buffer.query_starts.write(self._counting[: size.sequences + 1])
        else:
            buffer.query_starts.pad(size.sequences + 1, buffer.token_ids.length)
        buffer.logits_indices.pad(size.sequences, 0)
        buffer.token_ids.pad(size.tokens, 0)
        buffer.positions.pad(size.tokens, 0)
        buffer.table_rows.pad(size.tokens, self._spare_req_index)
        if self._adapter_slots is not None:
            buffer.adapter_slots.write(self._adapter_slots[buffer.table_rows.host[: size.tokens]])
