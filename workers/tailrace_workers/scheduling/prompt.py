"""A prompt's tokens and block hashes, which all choices of a request share."""

from array import array

from tailrace_workers.scheduling.blocks import chain_hash


class Prompt:
    def __init__(self, token_ids: list[int], root: bytes, block_size: int) -> None:
        """`root` is a `root_hash`."""
        # An array, since the garbage collector would visit every element of a list.
        self.token_ids = array("i", token_ids)
        self.block_size = block_size
        self.num_full_blocks = len(token_ids) // block_size
        self.cached_on_arrival = 0
        """Its leading blocks that the prefix cache held then."""
        self.num_waiting = 0
        """Its choices that are in the waiting queue."""
        self.has_logprobs = False
        """Whether any of its choices asked for prompt logprobs."""
        self._hashes = [root]

    def block_hash(self, index: int) -> bytes:
        """Of a full block. Index -1 gives what the first is chained to."""
        hashes, size = self._hashes, self.block_size
        while len(hashes) <= index + 1:
            start = (len(hashes) - 1) * size
            hashes.append(chain_hash(hashes[-1], self.token_ids[start : start + size]))
        return hashes[index + 1]
