"""The blocks of one pool: their reference counts, and the prefix cache over them."""

import hashlib
import itertools
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


def root_hash(salt: str | None, adapter_digest: str | None = None) -> bytes:
    """What a sequence's first block is chained to.

    Each part has a hash function of its own, so no salt can pose as a block or as an adapter.
    """
    root = bytes(32) if salt is None else hashlib.sha3_256(salt.encode()).digest()
    if adapter_digest is None:
        return root
    return hashlib.sha256(root + adapter_digest.encode()).digest()


def chain_hash(previous: bytes, token_ids: Sequence[int]) -> bytes:
    """Identifies a full block by its tokens and by everything before them."""
    data = previous + array("i", token_ids).tobytes()
    return hashlib.blake2b(data, digest_size=32).digest()  # SHA-256 takes longer to set up.


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.num_released = 0
        """All references that were ever dropped. Each made room for one block at most."""
        self._ref_counts = [0] * size
        # A stack, so that memory which was never touched stays so for as long as possible.
        self._uncached = list(reversed(range(size)))
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block = [b""] * size  # Empty for those that are not in the prefix cache.

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._block_by_hash

    @property
    def free(self) -> int:
        return len(self._uncached) + len(self._evictable)

    def freed_by(self, tables: Iterable[Sequence[int]]) -> int:
        """How many blocks would be free if these tables were released."""
        held = Counter(itertools.chain.from_iterable(tables))
        return sum(1 for block, count in held.items() if count == self._ref_counts[block])

    def find_cached_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """The block of each leading hash, up to the first that is missing."""
        blocks = []
        for digest in hashes:
            block = self._block_by_hash.get(digest)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def acquire(self, cached_blocks: Iterable[int]) -> None:
        for block in cached_blocks:
            self._evictable.pop(block, None)
            self._ref_counts[block] += 1

    def allocate(self, count: int) -> list[int]:
        """So many must be free."""
        blocks = [block for _ in range(count) if (block := self.allocate_one()) is not None]
        assert len(blocks) == count
        return blocks

    def allocate_one(self) -> int | None:
        if self._uncached:
            block = self._uncached.pop()
        elif self._evictable:
            block, _ = self._evictable.popitem(last=False)
            del self._block_by_hash[self._hash_by_block[block]]
            self._hash_by_block[block] = b""
        else:
            return None
        self._ref_counts[block] = 1
        return block

    def cache_block(self, block: int, digest: bytes) -> None:
        """Put a full, computed block in the prefix cache, unless a copy there is in use."""
        if (copy := self._block_by_hash.setdefault(digest, block)) != block:
            if copy not in self._evictable:
                return
            self.discard(digest)  # It would be evicted before the blocks that follow.
            self._block_by_hash[digest] = block
        self._hash_by_block[block] = digest

    def discard(self, digest: bytes) -> None:
        """Evict that block now, if it is cached and idle."""
        if (block := self._block_by_hash.get(digest, -1)) in self._evictable:
            del self._evictable[block], self._block_by_hash[digest]
            self._hash_by_block[block] = b""
            self._uncached.append(block)

    def touch(self, digest: bytes) -> None:
        """Evict that block last, if it is cached and idle."""
        if (block := self._block_by_hash.get(digest, -1)) in self._evictable:
            self._evictable.move_to_end(block)

    def release(self, blocks: Sequence[int], evict_first: bool = False) -> None:
        self.num_released += len(blocks)
        ref_counts = self._ref_counts
        # Last blocks first: they are evicted first, and are of no use without those before them.
        for block in reversed(blocks):
            ref_counts[block] = count = ref_counts[block] - 1
            if count:
                continue
            if self._hash_by_block[block]:
                self._evictable[block] = None
                if evict_first:
                    self._evictable.move_to_end(block, last=False)
            else:
                self._uncached.append(block)
