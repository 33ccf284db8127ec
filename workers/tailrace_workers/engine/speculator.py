"""Before each step, gives drafts to the running sequences that will gain by them."""

from dataclasses import dataclass, field
from itertools import takewhile
from weakref import WeakKeyDictionary

from tailrace_workers.engine.constraints import Constraints
from tailrace_workers.scheduling.plan import StepPlan, StepResult
from tailrace_workers.scheduling.scheduler import Scheduler
from tailrace_workers.scheduling.sequence import Sequence
from tailrace_workers.speculation.drafter import Drafter
from tailrace_workers.speculation.policy import Acceptance, DraftPolicy

_TRIAL_INTERVAL = 64  # Steps. A drafter that costs time shows only by a trial that it has improved.
_OVERLAP_GAIN = 0.1  # Of a step's time. Drafts for a smaller share of the batch would not repay it.


@dataclass(slots=True)
class _Record:
    acceptance: Acceptance = field(default_factory=Acceptance)
    guess: tuple[int, int] | None = None
    """A position, and the token that a drafter which costs nothing expects there."""
    idle_steps: int = 0
    is_forced: bool = False
    """Its drafts are its grammar's, and say nothing of the drafter."""


class Speculator:
    def __init__(
        self,
        drafter: Drafter,
        policy: DraftPolicy,
        scheduler: Scheduler,
        constraints: Constraints,
        vocab_size: int,
    ) -> None:
        self.drafter = drafter
        self._policy = policy
        self._scheduler = scheduler
        self._constraints = constraints
        self._vocab_size = vocab_size
        self._records: WeakKeyDictionary[Sequence, _Record] = WeakKeyDictionary()

    def needs_last_step(self) -> bool:
        """Whether to wait for the tokens of a launched step, which else overlaps the next."""
        running = self._scheduler.running
        if self.drafter.follows_every_step or any(each.is_verifying for each in running):
            return True
        candidates = self._candidates()
        if any(each.id in self._constraints for each in candidates):
            return True
        return len(self._wanted(candidates)) > _OVERLAP_GAIN * self._load()

    def draft(self) -> None:
        candidates = [each for each in self._candidates() if not each.steps_in_flight]
        reserved = len(self._scheduler.running)
        for sequence in candidates:
            if sequence.id in self._constraints:
                forced = self._constraints.forced_tokens(sequence.id)[: self._policy.max_drafts]
                self._give(sequence, forced[: sequence.room_for_drafts(len(forced), reserved)])
            self._records[sequence].is_forced = bool(sequence.drafts)
        counts = {
            sequence: room
            for sequence, count in self._wanted([c for c in candidates if not c.drafts]).items()
            if (room := sequence.room_for_drafts(count, reserved)) > 0
        }
        for sequence, drafts in (self.drafter.propose(counts) if counts else {}).items():
            self._give(sequence, drafts[: counts[sequence]])

    def observe(self, plan: StepPlan, result: StepResult) -> None:
        """Before the scheduler commits the step."""
        for chunk, token_ids in plan.chunk_tokens(result):
            if chunk.drafts:
                record = self._records[self._scheduler.sequence(chunk.req_index)]
                record.guess, record.idle_steps = None, 0
                if not record.is_forced:
                    record.acceptance.add(len(token_ids) - 1, len(chunk.drafts))
        self.drafter.observe(plan, result, self._scheduler.sequence)

    def _load(self) -> int:
        return len(self._scheduler.running)

    def _candidates(self) -> list[Sequence]:
        """Live ones that have begun their output, and whose next chunk will sample."""
        if not self._policy.may_pay(self._load()):
            return []
        candidates = [
            each
            for each in self._scheduler.running
            if each.computed >= each.prompt_length
            and each.remaining <= each.prompt.block_size
            and each.output_token_ids
            and not (each.drafts or each.is_background)
        ]
        for sequence in candidates:
            if sequence not in self._records:
                self._records[sequence] = _Record()
        return candidates

    def _wanted(self, candidates: list[Sequence]) -> dict[Sequence, int]:
        if not self.drafter.cost:
            candidates = self._with_guesses(candidates)
        elif self._scheduler.has_long_prefill:  # It would leave the drafts no room.
            return {}
        counts = {}
        for sequence in candidates:
            record = self._records[sequence]
            count = self._policy.count(record.acceptance.rate, self._load())
            if not count and self.drafter.cost:
                record.idle_steps += 1
                record.acceptance.forget_some()
                count = int(record.idle_steps >= _TRIAL_INTERVAL)
            if count:
                counts[sequence] = count
        return counts

    def _with_guesses(self, candidates: list[Sequence]) -> list[Sequence]:
        """Scores the last guesses, which no step had to verify, and makes new ones."""
        guesses = self.drafter.propose(dict.fromkeys(candidates, 1))
        for sequence in candidates:
            record = self._records[sequence]
            if record.guess and (position := record.guess[0]) < sequence.num_known:
                is_right = sequence.token_ids(position, position + 1)[0] == record.guess[1]
                record.acceptance.add(int(is_right), 1)
            guess = guesses.get(sequence)
            record.guess = (sequence.num_known, guess[0]) if guess else None
        return [sequence for sequence in candidates if guesses.get(sequence)]

    def _give(self, sequence: Sequence, drafts: list[int]) -> None:
        """Up to the first that would end the output, which the step then samples if it is right."""
        stops, size = sequence.stop_token_ids, self._vocab_size
        drafts = list(takewhile(lambda token: token not in stops and 0 <= token < size, drafts))
        if drafts and sequence.id in self._constraints:
            drafts = self._constraints.try_drafts(sequence.id, drafts)
        sequence.set_drafts(drafts)
