"""Drafts with an EAGLE-3 head, which follows the target through every token."""

import math
from collections.abc import Callable, Mapping

from tailrace_workers.execution.eagle_runner import DraftStart, EagleRunner
from tailrace_workers.scheduling.plan import StepPlan, StepResult
from tailrace_workers.scheduling.sequence import Sequence
from tailrace_workers.speculation.drafter import Drafter


class EagleDrafter(Drafter):
    follows_every_step = True

    def __init__(self, runner: EagleRunner, cost: float) -> None:
        self.cost = cost
        self._runner = runner
        self._rows: dict[Sequence, int] = {}  # That which sampled its last token, in the last step.

    def observe(
        self, plan: StepPlan, result: StepResult, sequence_at: Callable[[int], Sequence]
    ) -> None:
        decodes = plan.decodes.req_indices
        next_ids = result.tokens[: len(decodes)]
        self._rows = {sequence_at(req_index): row for row, req_index in enumerate(decodes)}
        for chunk, sampled in plan.chunk_tokens(result):
            sequence, end = sequence_at(chunk.req_index), len(next_ids) + chunk.num_tokens
            known_stop = chunk.stop + 1 - len(chunk.sampled_indices)
            next_ids += sequence.token_ids(chunk.start + 1, known_stop) + sampled
            if sampled:
                self._rows[sequence] = len(next_ids) - 1
            next_ids += [0] * (end - len(next_ids))  # After wrong drafts.
        self._runner.extend(next_ids)

    def propose(self, counts: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        sequences = sorted(counts.keys() & self._rows, key=counts.__getitem__, reverse=True)
        starts = [self._start(sequence, counts[sequence]) for sequence in sequences]
        return dict(zip(sequences, self._runner.draft(starts), strict=True)) if starts else {}

    def _start(self, sequence: Sequence, count: int) -> DraftStart:
        size, position = sequence.prompt.block_size, sequence.num_known - 1
        planned, columns = sequence.num_planned_columns, math.ceil((position + count - 1) / size)
        if columns > planned:
            blocks = sequence.tables[0].plan_columns(planned, columns, is_decode=False)
            self._runner.write_blocks(sequence.req_index, planned, list(blocks))
        row = self._rows[sequence]
        return DraftStart(sequence.req_index, row, position, count, sequence.sampling)
