"""A guess at what each replica has cached, from the prompts that any router sent to it."""

import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tailrace.dispatch.peers import Peers

_BLOCK_TOKENS = 32
_ROWS = 2**16
_ENTRY = np.dtype([("tag", np.uint32), ("time", np.uint32)])


class PrefixKeys:
    """A hash for each whole block. A collision only costs a cache miss, so Python's will do."""

    def __init__(self, token_ids: list[int], salt: str | None, adapter_digest: str | None) -> None:
        hashes = []
        key = zlib.crc32(ascii((salt, adapter_digest)).encode())  # A text's hash varies by process.
        for end in range(_BLOCK_TOKENS, len(token_ids) + 1, _BLOCK_TOKENS):
            key = hash((key, *token_ids[end - _BLOCK_TOKENS : end]))
            hashes.append(key)
        keys = np.array(hashes, np.int64).view(np.uint64)
        self.rows = (keys % _ROWS).astype(np.intp)
        self.tags = (keys >> 32).astype(np.uint32) | np.uint32(1)


class PrefixIndex:
    """A table of hashes with a column for each replica, in memory that routers share.

    A replica's clock counts the blocks that were new to it. An entry expires once as many have
    followed as its KV cache holds. Nothing is locked, since a lost update only costs a cache miss.
    """

    def __init__(self, peers: Peers, replicas: int) -> None:
        memory = peers.memory(f"prefixes-{replicas}", (_ROWS + 1) * replicas * _ENTRY.itemsize)
        entries = np.frombuffer(memory, _ENTRY).reshape(_ROWS + 1, replicas)
        self._table = entries[:_ROWS]
        self._owners, self._clocks = entries[_ROWS]["tag"], entries[_ROWS]["time"]
        self._capacities = np.zeros(replicas, np.uint32)

    def join(self, index: int, cache_tokens: int, engine_id: int) -> None:
        """What another engine had under this index expires."""
        column = self._column(index)
        self._capacities[column] = capacity = min(cache_tokens // _BLOCK_TOKENS, 2**24)
        if self._owners[column] != engine_id % 2**32:
            self._owners[column] = engine_id % 2**32
            self._advance(column, capacity + 1)

    def cached_tokens(self, keys: PrefixKeys, indices: Sequence[int]) -> list[int]:
        """For each of those replicas, up to its last fresh block: others may be overwritten."""
        if not len(keys.rows):
            return [0] * len(indices)
        columns = [self._column(index) for index in indices]
        entries = self._table[keys.rows]
        is_fresh = self._is_fresh(entries, keys.tags[:, None], slice(None))[:, columns]
        depths = np.arange(_BLOCK_TOKENS, _BLOCK_TOKENS * len(is_fresh) + 1, _BLOCK_TOKENS)
        tokens: list[int] = (is_fresh * depths[:, None]).max(0).tolist()
        return tokens

    def add(self, keys: PrefixKeys, index: int) -> None:
        """A prompt's end expires first, as in the cache."""
        column = self._column(index)
        count = min(len(keys.rows), int(self._capacities[column]))
        rows, tags = keys.rows[:count], keys.tags[:count]
        is_fresh = self._is_fresh(self._table[rows, column], tags, column)
        self._advance(column, count - int(is_fresh.sum()))
        self._table["tag"][rows, column] = tags
        self._table["time"][rows, column] = self._clocks[column] - np.arange(count, dtype=np.uint32)

    def _is_fresh(
        self, entries: NDArray[np.void], tags: NDArray[np.uint32], columns: int | slice
    ) -> NDArray[np.bool_]:
        ages = self._clocks[columns] - entries["time"]
        is_fresh: NDArray[np.bool_] = (entries["tag"] == tags) & (ages < self._capacities[columns])
        return is_fresh

    def _advance(self, column: int, blocks: int) -> None:
        self._clocks[column] = (int(self._clocks[column]) + blocks) % 2**32

    def _column(self, index: int) -> int:
        return index % len(self._clocks)
