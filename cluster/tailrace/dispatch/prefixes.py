"""A guess at what a replica has cached, from the prompts that it was sent."""

from collections import OrderedDict
from itertools import takewhile

_BLOCK_TOKENS = 32


def prefix_keys(token_ids: list[int], salt: str | None, adapter_digest: str | None) -> list[int]:
    """One for each whole block. A collision only costs a cache miss, so Python's hash will do."""
    keys = []
    key = hash((salt, adapter_digest))
    for end in range(_BLOCK_TOKENS, len(token_ids) + 1, _BLOCK_TOKENS):
        key = hash((key, *token_ids[end - _BLOCK_TOKENS : end]))
        keys.append(key)
    return keys


class PrefixIndex:
    """As large as the replica's KV cache, and evicts in the same order."""

    def __init__(self, cache_tokens: int) -> None:
        self._capacity = cache_tokens // _BLOCK_TOKENS
        self._keys: OrderedDict[int, None] = OrderedDict()

    def cached_tokens(self, keys: list[int]) -> int:
        return _BLOCK_TOKENS * len(list(takewhile(self._keys.__contains__, keys)))

    def add(self, keys: list[int]) -> None:
        for key in reversed(keys):
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > self._capacity:
            self._keys.popitem(last=False)
