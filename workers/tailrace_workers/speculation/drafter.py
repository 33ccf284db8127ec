"""What every source of drafts offers."""

from collections.abc import Callable, Mapping

from tailrace_workers.scheduling.plan import StepPlan, StepResult
from tailrace_workers.scheduling.sequence import Sequence


class Drafter:
    cost = 0.0
    """Of one more draft for each sequence, as a share of a step. 0 if drafts are only looked up."""
    follows_every_step = False
    """Whether it needs `observe` for each step before the next one is launched."""

    def propose(self, counts: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """Up to so many tokens after each sequence's known ones."""
        raise NotImplementedError

    def observe(
        self, plan: StepPlan, result: StepResult, sequence_at: Callable[[int], Sequence]
    ) -> None:
        """Before the scheduler commits the step. `sequence_at` takes a `req_index`."""

    def progress(self) -> int:
        """A count that grows while it computes. Safe from any thread."""
        return 0
