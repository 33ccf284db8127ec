"""What the scheduler asks of the model runner for one step, and what comes back.

A running sequence has a `req_index`: its row in the runner's tables until it ends or is preempted.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from tailrace_workers.protocol.messages import Adapter, Sampling, TokenLogprobs
from tailrace_workers.scheduling.cost import CostModel

ON_DEVICE = -1
"""Stands for a token that a step in flight is sampling, and that the host has not seen."""


@dataclass(frozen=True)
class PoolConfig:
    """The blocks of all layers of one kind: full attention, one window, or recurrent."""

    size: int
    window: int | None = None
    holds_states: bool = False

    def lookback(self, block_size: int) -> int | None:
        """How many blocks before a block boundary a sequence needs to go on. None means all."""
        if self.holds_states:
            return 1
        return self.window and math.ceil(self.window / block_size)

    def blocks_for(self, tokens: int, block_size: int) -> int:
        """The fewest with which a sequence can reach that length."""
        if self.holds_states:
            return 1
        blocks, lookback = math.ceil(tokens / block_size), self.lookback(block_size)
        return min(blocks, lookback + 1) if lookback else blocks


@dataclass(frozen=True)
class SchedulerConfig:
    max_num_seqs: int
    token_budget: int
    """The most tokens in a step."""
    pools: tuple[PoolConfig, ...]
    """The first is of the attention that sees furthest. Only it may be of full attention."""
    block_size: int
    prefix_caching: bool
    background_budget: int
    """The most tokens of a step that background sequences may take."""
    stages: int = 1
    """The pipeline parallel size."""
    cost: CostModel = field(default_factory=CostModel)
    max_loras: int = 0
    draft_rows: int = 0
    """The most drafts in a step."""

    @property
    def max_rows(self) -> int:
        """The most tokens that a step samples. A draft's row has a `req_index` past the others."""
        return self.max_num_seqs + self.draft_rows

    @property
    def cache_tokens(self) -> int:
        return self.pools[0].size * self.block_size

    @cached_property
    def max_running(self) -> int:
        return min([self.max_num_seqs, *(pool.size for pool in self.pools if pool.holds_states)])

    def longest_sequence(self, limit: int) -> int:
        """The most tokens, up to `limit`, that fit every pool."""
        for pool in self.pools:
            if pool.blocks_for(limit, self.block_size) > pool.size:
                limit = pool.size * self.block_size
        return limit


class NewRequest(NamedTuple):
    """A sequence that starts to run, or resumes after preemption."""

    req_index: int
    token_ids: list[int]
    """From the position `start` on."""
    prompt_length: int
    sampling: Sampling
    start: int = 0
    """The prompt's tokens before it are in the KV cache, and no penalty needs them."""
    is_constrained: bool = False
    """`sampling` comes without its constraints."""
    adapter_slot: int | None = None


class AdapterLoad(NamedTuple):
    """For every rank, beside its steps. No plan uses the slot until all have reported."""

    slot: int
    adapter: Adapter


class AdapterReport(NamedTuple):
    slot: int
    error: str | None


@dataclass
class Decodes:
    """Sequences that each compute one token and sample the next.

    They are columns, since an object for each would be most of the host's work in a step.
    """

    req_indices: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    block_starts: list[int] = field(default_factory=list)
    """The indices, into the columns, of the positions that begin a block."""
    new_blocks: list[int] = field(default_factory=list)
    """For each of those in turn, its entry in the table of each pool."""


class Chunk(NamedTuple):
    """The positions `start` to `stop` of one sequence: any work, even a decode."""

    req_index: int
    start: int
    stop: int
    last_token: int
    """The last before any drafts: the only one that earlier plans may not have brought."""
    new_blocks: tuple[tuple[int, ...], ...] = ()
    """For each pool, entries to write to the sequence's table first. The last is for `stop - 1`."""
    samples: bool = True
    """Whether it ends at the sequence's last token, so that the next is sampled."""
    logprobs_start: int = 0
    logprobs_stop: int = 0
    """The logits of these positions give the prompt logprobs of the tokens after them."""
    drafts: tuple[int, ...] = ()
    """Guesses at the tokens from the sampled one on. They take the last positions, and the token
    after each is sampled too."""
    first_draft_index: int = 0
    state_backup: tuple[int, ...] = ()
    """With drafts, a recurrent state and where to copy it first."""

    @property
    def sampled_indices(self) -> list[int]:
        if not self.samples:
            return []
        first = self.first_draft_index
        return [self.req_index, *range(first, first + len(self.drafts))]

    @property
    def num_tokens(self) -> int:
        return self.stop - self.start

    @property
    def has_prompt_logprobs(self) -> bool:
        return self.logprobs_start < self.logprobs_stop


@dataclass
class StepPlan:
    """Only what changed: the runner remembers each sequence's tokens, blocks and settings."""

    new_requests: list[NewRequest] = field(default_factory=list)
    decodes: Decodes = field(default_factory=Decodes)
    chunks: list[Chunk] = field(default_factory=list)
    preemptions: int = 0

    @property
    def num_sequences(self) -> int:
        return len(self.decodes.req_indices) + len(self.chunks)

    @property
    def num_tokens(self) -> int:
        return len(self.decodes.req_indices) + sum(each.stop - each.start for each in self.chunks)

    @property
    def sampled_req_indices(self) -> list[int]:
        """The sequences and drafts that get a token, in the order of the step's logits."""
        return self.decodes.req_indices + [i for each in self.chunks for i in each.sampled_indices]

    def chunk_tokens(self, result: "StepResult") -> Iterator[tuple[Chunk, list[int]]]:
        """Each chunk with its new tokens: the drafts that were sampled too, and one more."""
        first = len(self.decodes.req_indices)
        for chunk in self.chunks:
            sampled = result.tokens[first : first + len(chunk.sampled_indices)]
            first += len(sampled)
            accepted = 0
            while accepted < len(chunk.drafts) and sampled[accepted] == chunk.drafts[accepted]:
                accepted += 1
            yield chunk, sampled[: accepted + 1]


@dataclass
class StepResult:
    """Each mapping is by `req_index`."""

    tokens: list[int] = field(default_factory=list)
    """For the plan's `sampled_req_indices`."""
    logprobs: dict[int, TokenLogprobs] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
    pooled: dict[int, bytes] = field(default_factory=dict)
