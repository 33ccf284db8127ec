"""A running sequence's blocks in one pool: of full attention, of a window, or of states.

A column is the index of a block of positions, and a boundary is a count of whole columns.
Checkpoints are the boundaries from which later sequences are expected to start.
"""

import math
import sys
from bisect import bisect_right
from collections.abc import Callable, Sequence

from tailrace_workers.scheduling.blocks import BlockPool
from tailrace_workers.scheduling.plan import SchedulerConfig

BlockHash = Callable[[int], bytes]
"""Gives the hash of a column that is full."""


class BlockTable:
    """For full attention: it holds a block for every known token until the sequence ends."""

    def __init__(
        self, config: SchedulerConfig, pool: BlockPool, boundary: int, cached: list[int]
    ) -> None:
        """`cached` has been acquired from the prefix cache, and ends at `boundary`."""
        self.pool = pool
        self.blocks = cached
        """All that it holds a reference to, in order."""
        self._config = config
        self._first = boundary - len(cached)  # The column of `blocks[0]`.
        self._num_cached = boundary  # These columns came from the cache, or were offered to it.

    @property
    def capacity(self) -> int:
        """The positions below this have a place."""
        return (self._first + len(self.blocks)) * self._config.block_size

    def needed_to_start(self, length: int) -> int:
        """The blocks without which a prefill of `length` tokens might soon be preempted."""
        return self._missing(length)

    def needed_to_advance(self, computed: int) -> int:
        return self._missing(computed + 1)

    def grow(self, computed: int, length: int) -> None:
        """Take what it needs to advance, and as much of a whole chunk as is free."""
        if missing := self._missing(min(length, computed + self._config.token_budget)):
            self.blocks += self.pool.allocate(min(missing, self.pool.free))

    def plan_columns(self, start: int, stop: int, is_decode: bool) -> tuple[int, ...]:
        """The runner's entries for those columns, without any that lie behind all its blocks."""
        return tuple(self.blocks[max(start - self._first, 0) : stop - self._first])

    def plan_decode(self, column: int) -> int | None:
        """The entry for a decode that begins `column`, or None if no block is free."""
        if column == self._first + len(self.blocks):
            if (block := self.pool.allocate_one()) is None:
                return None
            self.blocks.append(block)
        return self.blocks[column - self._first]

    def room_for_drafts(self, computed: int, length: int, count: int, reserved: int) -> int:
        """For up to `count` after `length` tokens. It leaves `reserved` blocks free."""
        if 0 < (missing := self._missing(length + count)) <= self.pool.free - reserved:
            self.blocks += self.pool.allocate(missing)
        return max(min(self.capacity - length, count), 0)

    def commit(self, computed: int, block_hash: BlockHash) -> None:
        """The steps for its first `computed` tokens have ended."""
        column, end = self._num_cached, computed // self._config.block_size
        self._num_cached = end
        while column < end and self._config.prefix_caching:
            self.pool.cache_block(self.blocks[column - self._first], block_hash(column))
            column += 1

    def _missing(self, tokens: int) -> int:
        return max(math.ceil(tokens / self._config.block_size) - self._first - len(self.blocks), 0)


class WindowTable(BlockTable):
    """It holds the window before its last computed boundary, and the blocks from there on."""

    def __init__(
        self,
        config: SchedulerConfig,
        pool: BlockPool,
        boundary: int,
        cached: list[int],
        checkpoints: Sequence[int],
        lookback: int,
    ) -> None:
        """The window before a boundary has `lookback` columns. `checkpoints` ascend."""
        super().__init__(config, pool, boundary, cached)
        self._checkpoints = checkpoints
        self._lookback = lookback

    def needed_to_start(self, length: int) -> int:
        """A window of its own, since leaving a shared block behind frees nothing, and a chunk.

        Once it runs, it preempts only to advance at all, so with less it might go block by block.
        """
        wanted = self._lookback + math.ceil(self._config.token_budget / self._config.block_size)
        return min(self._missing(length), wanted, self.pool.size - len(self.blocks))

    def commit(self, computed: int, block_hash: BlockHash) -> None:
        super().commit(computed, block_hash)
        behind = self._num_cached - self._lookback - self._first
        if behind <= 0:
            return
        for column, block in enumerate(self.blocks[:behind], self._first):
            # Or one long prompt would push the windows of all other prefixes out of the cache.
            self.pool.release((block,), evict_first=not self._serves_checkpoint(column))
        del self.blocks[:behind]
        self._first += behind

    def _serves_checkpoint(self, column: int) -> bool:
        index = bisect_right(self._checkpoints, column)
        return (
            index < len(self._checkpoints) and self._checkpoints[index] <= column + self._lookback
        )


class StateTable:
    """It updates its last state in place. At a boundary, it may move on to a new one instead.

    The state that it leaves is then a snapshot. That takes a free state, and preempts nobody.
    """

    capacity = sys.maxsize

    def __init__(
        self,
        config: SchedulerConfig,
        pool: BlockPool,
        boundary: int,
        cached: list[int],
        checkpoints: Sequence[int],
    ) -> None:
        self.pool = pool
        self.blocks = cached
        """The snapshots that a step has yet to read, and then the state that it updates."""
        self._config = config
        self._checkpoints = checkpoints
        self._boundaries = [boundary] if cached else []  # Of those snapshots.
        self._newest_boundary = boundary
        self._checkpoint_hash = b""  # Of its latest snapshot at a checkpoint,
        self._output_hash = b""  # and of its latest elsewhere.

    def needed_to_start(self, length: int) -> int:
        return 1

    def needed_to_advance(self, computed: int) -> int:
        return 0

    def grow(self, computed: int, length: int) -> None:
        """A state has one size."""

    def plan_columns(self, start: int, stop: int, is_decode: bool) -> tuple[int, ...]:
        entries = []
        if start < self._newest_boundary:  # Its first chunk, after a hit.
            entries, start = [self.blocks[0]], self._newest_boundary
        for column in range(start, stop):
            if column in self._checkpoints:
                self._take_snapshot(column)
            entries.append(self.plan_decode(column) if is_decode else self.blocks[-1])
        return tuple(entries)

    def plan_decode(self, column: int) -> int:
        """Any boundary may be the output's last. In a busy pool, prompts' snapshots matter more."""
        if self._config.prefix_caching and 2 * self.pool.free > self.pool.size:
            self._take_snapshot(column)
        return self.blocks[-1]

    def commit(self, computed: int, block_hash: BlockHash) -> None:
        pool = self.pool
        while self._boundaries and self._boundaries[0] * self._config.block_size < computed:
            boundary, state = self._boundaries.pop(0), self.blocks.pop(0)
            digest = block_hash(boundary - 1)
            pool.cache_block(state, digest)
            pool.release((state,))
            if boundary in self._checkpoints:
                self._checkpoint_hash = digest
            else:
                pool.discard(self._output_hash)
                self._output_hash = digest
        pool.touch(self._checkpoint_hash)  # The next turn cannot come before this one has ended.

    def room_for_drafts(self, computed: int, length: int, count: int, reserved: int) -> int:
        """Drafts stay within a column that has begun, so that they meet no snapshot."""
        left = -computed % self._config.block_size - (length - computed)
        return 0 if self._boundaries else max(min(left, count), 0)

    def back_up(self) -> tuple[int, ...]:
        """Its state, and a free one to copy that to, or nothing. `end_backup` comes next."""
        if (backup := self.pool.allocate_one()) is None:
            return ()
        self.blocks.insert(0, backup)
        return self.blocks[-1], backup

    def end_backup(self, restores: bool, column: int) -> None:
        self.pool.release((self.blocks.pop(1 if restores else 0),))
        self._newest_boundary = column  # It may be planned again, too late for a snapshot.

    def _take_snapshot(self, boundary: int) -> None:
        if boundary > self._newest_boundary and (state := self.pool.allocate_one()) is not None:
            self.blocks.append(state)
            self._boundaries.append(boundary)
            self._newest_boundary = boundary


Table = BlockTable | StateTable
