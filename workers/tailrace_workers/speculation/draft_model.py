"""Drafts with a small model, which has an engine of its own in the leader's process.

Each proposal is a short request to it, with the sequence's settings and so with the target's own
draws. Its prefix cache keeps what it has computed, and it does nothing while nobody drafts.
"""

from collections.abc import Mapping
from typing import Protocol

from tailrace_workers.protocol.messages import AddChoices, Choice, EngineCommands, StepOutputs
from tailrace_workers.scheduling.sequence import Sequence
from tailrace_workers.speculation.drafter import Drafter


class DraftEngine(Protocol):
    @property
    def has_work(self) -> bool: ...

    def accept(self, commands: EngineCommands) -> None: ...

    def step(self) -> StepOutputs: ...

    def progress(self) -> int | None: ...


class ModelDrafter(Drafter):
    def __init__(self, engine: DraftEngine, cost: float) -> None:
        self.cost = cost
        self._engine = engine

    def propose(self, counts: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """One that the engine refuses, as too long, gets none."""
        requests = [_request(sequence, count) for sequence, count in counts.items()]
        self._engine.accept(EngineCommands(requests, aborts=[]))
        drafts: dict[int, list[int]] = {sequence.id: [] for sequence in counts}
        # A long prompt is read over several proposals, so that it stalls nobody.
        steps_left = max(counts.values()) + 1
        while self._engine.has_work:
            if not steps_left:
                self._engine.accept(EngineCommands([], aborts=list(drafts)))
            steps_left -= 1
            for output in self._engine.step().outputs:
                drafts[output.sequence_id] += output.token_ids
        return {sequence: drafts[sequence.id] for sequence in counts}

    def progress(self) -> int:
        return self._engine.progress() or 0


def _request(sequence: Sequence, count: int) -> AddChoices:
    output = sequence.output_token_ids
    sampling = sequence.sampling._replace(
        max_tokens=len(output) + count, logprobs=None, prompt_logprobs=None, grammar=None
    )
    return AddChoices(
        choices={sequence.id: Choice(sampling.choice, output)},
        prompt_token_ids=sequence.prompt.token_ids.tolist(),
        sampling=sampling,
        cache_salt=sequence.prompt.block_hash(-1).hex(),  # Tenants stay apart here too.
    )
