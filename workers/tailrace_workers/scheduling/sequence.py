"""The scheduler's record of a sequence."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tailrace_workers.protocol.messages import BACKGROUND, Adapter, Sampling
from tailrace_workers.scheduling.blocks import BlockPool, chain_hash
from tailrace_workers.scheduling.plan import ON_DEVICE, Chunk, Decodes, NewRequest
from tailrace_workers.scheduling.prompt import Prompt
from tailrace_workers.scheduling.tables import StateTable, Table


class PriorityKey(NamedTuple):
    """Sequences are served in this order, lowest first."""

    priority: int
    arrival: int


@dataclass(slots=True, eq=False, weakref_slot=True)
class Sequence:
    id: int
    priority_key: PriorityKey
    prompt: Prompt
    prompt_length: int
    output_token_ids: list[int]
    """Those that have reached the host."""
    sampling: Sampling
    pending_logprobs: range
    """The positions whose logits are still needed for prompt logprobs."""
    stop_token_ids: tuple[int, ...]
    """Those of `sampling`, which every token is checked against. A slot is quicker to read."""
    has_plain_outputs: bool
    """Its tokens come without logprobs, and need no masks."""
    num_known: int
    """Tokens of the prompt and of `output_token_ids`."""
    length: int
    """Tokens that are known, or that a step in flight is sampling."""
    computed: int = 0
    """Tokens that are in the KV cache, or that a step in flight is computing.

    While the sequence waits: those that the prefix cache held when it joined the queue.
    """
    committed: int = 0
    """Computed tokens whose steps have ended. In decodes it lags, by less than a block."""
    decode_until: int = 0
    """Its positions below this are live decodes. 0 until a step samples for it, and once ended."""
    unsampled_in_flight: int = 0
    """Its chunks in flight that sample nothing."""
    has_ended: bool = False
    req_index: int = -1
    cached_tokens: int | None = None
    """The prompt tokens that were found in the prefix cache when it first ran."""
    retry_at: dict[PriorityKey, tuple[BlockPool, int]] = field(default_factory=dict)
    """A pool's `num_released` before which it cannot fit, if it may preempt those after a key."""
    tables: list[Table] = field(default_factory=list)
    """One for each pool, while it runs."""
    capacity: int = 0
    """It has blocks for at least so many tokens."""
    num_planned_columns: int = 0
    """The leading columns of its tables that plans have told the runner of."""
    output_hashes: list[bytes] = field(default_factory=list)
    """Of the blocks after the prompt's full ones."""
    adapter: Adapter | None = None
    adapter_slot: int | None = None
    """Where its adapter is, while it is a user of that slot."""
    drafts: list[int] = field(default_factory=list)
    """For its next chunk that samples. It has room for them."""
    is_verifying: bool = False
    """A step in flight has drafts of it, so its next position is not known."""

    @property
    def priority(self) -> int:
        return self.priority_key.priority

    @property
    def size_key(self) -> tuple[int, int, int]:
        """The order in which prefills share a long one's step."""
        return self.priority, self.remaining, self.priority_key.arrival

    @property
    def remaining(self) -> int:
        return self.length - self.computed

    @property
    def steps_in_flight(self) -> int:
        return self.length - self.num_known + self.unsampled_in_flight

    @property
    def is_background(self) -> bool:
        return self.priority_key.priority >= BACKGROUND

    @property
    def is_decoding(self) -> bool:
        return self.computed >= max(self.length - 1, self.prompt_length)

    @property
    def is_at_max_tokens(self) -> bool:
        return self.length - self.prompt_length >= self.sampling.max_tokens

    @property
    def reusable_blocks(self) -> int:
        """The leading blocks that may come from the prefix cache: those that need no logits."""
        pending = self.pending_logprobs
        first_logits = pending.start if pending else self.length - 1
        return first_logits // self.prompt.block_size

    def token_ids(self, start: int, stop: int) -> list[int]:
        """The known ones at those positions."""
        first_output = self.prompt_length
        if start >= first_output:
            return self.output_token_ids[start - first_output : stop - first_output]
        outputs = self.output_token_ids[: max(stop - first_output, 0)]
        return self.prompt.token_ids[start:stop].tolist() + outputs

    def block_hash(self, index: int) -> bytes:
        prompt, hashes = self.prompt, self.output_hashes
        first, size = prompt.num_full_blocks, prompt.block_size
        if index < first:
            return prompt.block_hash(index)
        while first + len(hashes) <= index:
            start = (first + len(hashes)) * size
            previous = hashes[-1] if hashes else prompt.block_hash(first - 1)
            hashes.append(chain_hash(previous, self.token_ids(start, start + size)))
        return hashes[index - first]

    def start(self, req_index: int, tables: list[Table], cached_blocks: int) -> None:
        self.req_index = req_index
        self.decode_until = 0
        self.drafts = []
        self.tables = tables
        self.update_capacity()
        self.num_planned_columns = 0
        self.computed = self.committed = cached_blocks * self.prompt.block_size
        if self.cached_tokens is None:
            self.cached_tokens = min(self.computed, self.prompt_length)

    def update_capacity(self) -> None:
        self.capacity = min([table.capacity for table in self.tables])

    def as_new_request(self) -> NewRequest:
        """Without what the runner has no use for, since it is sent to every rank."""
        needs_prompt = self.sampling.repetition_penalty != 1
        start = 0 if needs_prompt else min(self.computed, self.prompt_length)
        is_constrained = self.sampling.is_constrained
        return NewRequest(
            req_index=self.req_index,
            token_ids=self.token_ids(start, self.length),
            prompt_length=self.prompt_length,
            sampling=self.sampling.without_constraints() if is_constrained else self.sampling,
            start=start,
            is_constrained=is_constrained,
            adapter_slot=self.adapter_slot,
        )

    def room_for_drafts(self, count: int, reserved: int) -> int:
        """Takes blocks for up to so many, but leaves `reserved` ones in each pool."""
        count = min(count, self.prompt_length + self.sampling.max_tokens - self.length - 1)
        for table in self.tables:
            count = table.room_for_drafts(self.computed, self.length, count, reserved)
        self.update_capacity()
        return count

    def set_drafts(self, drafts: list[int]) -> None:
        if drafts:
            self.drafts, self.decode_until = drafts, 0

    def take_chunk(self, tokens: int, draft_indices: range = range(0)) -> Chunk:
        """Count the next `tokens` as in flight, and after its last a draft for each index."""
        stop, pending = self.computed + tokens, self.pending_logprobs
        logprobs = range(pending.start, min(pending.stop, stop))
        drafts, backup = self._take_drafts(len(draft_indices)) if stop == self.length else ((), ())
        planned = self.num_planned_columns
        columns = math.ceil((stop + len(drafts)) / self.prompt.block_size)
        is_decode = self.is_decoding
        new_blocks = [table.plan_columns(planned, columns, is_decode) for table in self.tables]
        chunk = Chunk(
            req_index=self.req_index,
            start=self.computed,
            stop=stop + len(drafts),
            last_token=self.token_ids(stop - 1, stop)[0] if stop <= self.num_known else ON_DEVICE,
            new_blocks=tuple(new_blocks),
            samples=stop == self.length,
            logprobs_start=logprobs.start,
            logprobs_stop=logprobs.stop,
            drafts=drafts,
            first_draft_index=draft_indices.start,
            state_backup=backup,
        )
        self.computed = stop
        self.num_planned_columns = columns
        self.pending_logprobs = pending[len(logprobs) :]
        if chunk.samples:
            self.length += 1
            self.is_verifying = bool(drafts)
            self._allow_decodes()
        else:
            self.unsampled_in_flight += 1
        return chunk

    def accept_drafts(self, chunk: Chunk, count: int) -> None:
        """The first `count` were right. A recurrent state that saw wrong ones goes back."""
        self.output_token_ids += chunk.drafts[:count]
        self.num_known += count
        self.length += count
        self.computed += count
        self.is_verifying = False
        size = self.prompt.block_size
        self.num_planned_columns = math.ceil(self.computed / size)
        if states := self._states():
            restores = count < len(chunk.drafts)
            states.end_backup(restores, column=chunk.start // size)
            if restores:
                self.computed = chunk.start
                self.num_planned_columns = chunk.start // size
                return
        self._allow_decodes()

    def _take_drafts(self, count: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """With the backup of its state. Without one, it cannot take them."""
        if not self.drafts:
            return (), ()
        drafts, self.drafts = tuple(self.drafts[:count]), []
        if drafts and (states := self._states()):
            backup = states.back_up()
            return drafts if backup else (), backup
        return drafts, ()

    def _states(self) -> StateTable | None:
        return last if isinstance(last := self.tables[-1], StateTable) else None

    def _allow_decodes(self) -> None:
        # The last token is sampled, but never computed.
        if not (self.is_background or self.is_verifying):
            self.decode_until = self.prompt_length + self.sampling.max_tokens - 1

    def plan_next_block(self, decodes: Decodes) -> bool:
        """For the next decode, which begins a block. False if only preemption could find it one."""
        for table in self.tables:
            if (entry := table.plan_decode(self.num_planned_columns)) is None:
                del decodes.new_blocks[len(decodes.block_starts) * len(self.tables) :]
                return False
            decodes.new_blocks.append(entry)
        decodes.block_starts.append(len(decodes.req_indices))
        self.num_planned_columns += 1
        return True

    def commit(self, computed: int) -> None:
        """Offer what is complete to the prefix cache, and release what it has left behind."""
        self.committed = computed
        for table in self.tables:
            table.commit(computed, self.block_hash)


def finish_reason(sampling: Sampling, output: list[int]) -> Literal["stop", "length"] | None:
    if output and output[-1] in sampling.stop_token_ids:
        return "stop"
    return "length" if len(output) >= sampling.max_tokens else None
