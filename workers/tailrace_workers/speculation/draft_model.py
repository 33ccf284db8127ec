"""Drafts with a small model, which has an engine of its own in the leader's process.

Each proposal is a short request to it, with the sequence's settings and so with the target's own
draws. Its prefix cache keeps what it has computed, and it does nothing while nobody drafts.
"""

from collections.abc import Iterable, Mapping
from typing import Protocol

from tailrace_workers.protocol.messages import (
    AddChoices,
    Choice,
    EngineCommands,
    Sampling,
    StepOutputs,
)
from tailrace_workers.scheduling.sequence import Sequence
from tailrace_workers.speculation.drafter import Drafter

_READ_TOKENS = 512  # A long prompt is read over several proposals, so that it stalls nobody.
_FREE_TOKENS = 48  # What a sequence may gain between two proposals.
_MAX_PREFILL_STEPS = 16


class DraftEngine(Protocol):
    cache_tokens: int

    @property
    def has_work(self) -> bool: ...

    def accept(self, commands: EngineCommands) -> None: ...

    def step(self) -> StepOutputs: ...

    def progress(self) -> int | None: ...


class ModelDrafter(Drafter):
    def __init__(self, engine: DraftEngine, cost: float) -> None:
        self.cost = cost
        self._engine = engine
        self._tokens_read: dict[Sequence, int] = {}
        """Of the sequences that it drafts for. More would evict each other from its cache."""

    def propose(self, counts: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """One that the engine refuses, as too long, gets none."""
        self._choose_sequences(counts)
        requests, budget = [], _READ_TOKENS
        for sequence, read in self._tokens_read.items():
            if sequence not in counts:
                continue
            unread = max(sequence.num_known - read - _FREE_TOKENS, 0)
            if unread <= budget:
                requests.append(_drafting_request(sequence, counts[sequence]))
                self._tokens_read[sequence] = sequence.num_known
            elif budget:
                requests.append(_reading_request(sequence, read + budget))
                self._tokens_read[sequence] += budget
            budget = max(budget - unread, 0)
        self._engine.accept(EngineCommands(requests, aborts=[]))
        drafts: dict[int, list[int]] = {sequence.id: [] for sequence in counts}
        steps_left = max(counts.values()) + _MAX_PREFILL_STEPS
        while self._engine.has_work:
            if not steps_left:
                self._engine.accept(EngineCommands([], aborts=list(drafts)))
            steps_left -= 1
            for output in self._engine.step().outputs:
                drafts[output.sequence_id] += output.token_ids
        return {sequence: drafts[sequence.id] for sequence in counts}

    def _choose_sequences(self, wanted: Iterable[Sequence]) -> None:
        """Those that came first stay."""
        known, room = self._tokens_read, self._engine.cache_tokens
        self._tokens_read = {}
        for sequence in dict.fromkeys([*known, *wanted]):
            if not sequence.has_ended and (needed := sequence.num_known + _FREE_TOKENS) <= room:
                self._tokens_read[sequence] = known.get(sequence, 0)
                room -= needed

    def progress(self) -> int:
        return self._engine.progress() or 0


def _reading_request(sequence: Sequence, length: int) -> AddChoices:
    """It ends by itself, so that a recurrent model also keeps its state."""
    return AddChoices(
        choices={sequence.id: Choice(0, [])},
        prompt_token_ids=sequence.token_ids(0, length),
        sampling=Sampling(max_tokens=0),
        cache_salt=_salt(sequence),
    )


def _salt(sequence: Sequence) -> str:
    """Tenants stay apart here too."""
    return sequence.prompt.block_hash(-1).hex()


def _drafting_request(sequence: Sequence, count: int) -> AddChoices:
    output = sequence.output_token_ids
    sampling = sequence.sampling.without_constraints()._replace(
        max_tokens=len(output) + count, logprobs=None, prompt_logprobs=None
    )
    return AddChoices(
        choices={sequence.id: Choice(sampling.choice, output)},
        prompt_token_ids=sequence.prompt.token_ids.tolist(),
        sampling=sampling,
        cache_salt=_salt(sequence),
    )
