"""Drafts what followed an earlier occurrence of a sequence's last tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from tailrace_workers.scheduling.prompt import Prompt
from tailrace_workers.scheduling.sequence import Sequence
from tailrace_workers.speculation.drafter import Drafter

_TOKENS_PER_STEP = 1024  # Long prompts are indexed over several steps, so that none stalls.


@dataclass(slots=True)
class _Index:
    stop: int
    """The next position to add."""
    positions: dict[int, int] = field(default_factory=dict)
    """By the hash of some tokens, the latest position that they precede."""


@dataclass(slots=True)
class _Lookup:
    prompt: _Index
    output: _Index
    source: int = 0
    target: int = 0
    """The last proposal copied from the position `source` to this one."""


class NgramDrafter(Drafter):
    def __init__(self, sizes: tuple[int, ...]) -> None:
        self._sizes = sizes
        self._prompts: WeakKeyDictionary[Prompt, _Index] = WeakKeyDictionary()
        self._lookups: WeakKeyDictionary[Sequence, _Lookup] = WeakKeyDictionary()

    def propose(self, counts: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        proposals, budget = {}, _TOKENS_PER_STEP
        for sequence, count in counts.items():
            if (lookup := self._lookups.get(sequence)) is None:
                shared = self._prompts.setdefault(sequence.prompt, _Index(stop=0))
                lookup = self._lookups[sequence] = _Lookup(shared, _Index(sequence.prompt_length))
            budget -= self._extend(lookup.output, sequence, sequence.num_known, budget)
            budget -= self._extend(lookup.prompt, sequence, sequence.prompt_length, budget)
            lookup.source, lookup.target = self._find(lookup, sequence), sequence.num_known
            if lookup.source:
                found = sequence.token_ids(lookup.source, lookup.source + count)
                # What reaches the end of the sequence is a period of it.
                proposals[sequence] = (found * count)[:count]
        return proposals

    def _extend(self, index: _Index, sequence: Sequence, stop: int, budget: int) -> int:
        """Returns how many positions it added."""
        start, stop = index.stop, min(stop, index.stop + budget)
        if start == stop:
            return 0
        first = max(start - self._sizes[0], 0)
        tokens = tuple(sequence.token_ids(first, stop))
        for size in self._sizes:
            for end in range(max(start - first, size), stop - first):
                index.positions[hash(tokens[end - size : end])] = first + end
        index.stop = stop
        return stop - start

    def _find(self, lookup: _Lookup, sequence: Sequence) -> int:
        """The position to copy from, or 0. A copy that has gone well so far goes on."""
        length = sequence.num_known
        last = tuple(sequence.token_ids(max(length - self._sizes[0], 0), length))
        onward = lookup.source + length - lookup.target
        is_copying = lookup.source and onward >= len(last)
        if is_copying and tuple(sequence.token_ids(onward - len(last), onward)) == last:
            return onward
        for size in self._sizes:
            key = hash(last[-size:])
            if found := lookup.output.positions.get(key) or lookup.prompt.positions.get(key):
                return found
        return 0
