"""An encoder's engine. It needs no KV cache, since each input runs whole in one step."""

import heapq
import itertools
import time

from tailrace_workers.distributed.parallel_state import ParallelState
from tailrace_workers.engine.validation import validation_error
from tailrace_workers.protocol.config import DEFAULT_MAX_NUM_SEQS, EngineConfig
from tailrace_workers.protocol.messages import (
    AddChoices,
    EngineCommands,
    SchedulerStats,
    SequenceOutput,
    StepOutputs,
)
from tailrace_workers.protocol.start_progress import StartProgress
from tailrace_workers.startup import hardware
from tailrace_workers.startup.encoder import start_encoder


class EncoderEngine:
    cache_tokens = 0

    def __init__(
        self, config: EngineConfig, parallel: ParallelState, progress: StartProgress
    ) -> None:
        self._runner = start_encoder(config, parallel, progress)
        self._vocab_size = config.shape.vocab_size
        self._token_budget = hardware.largest_token_budget(config, parallel.device)
        self._waiting: dict[int, AddChoices] = {}
        self._order: list[tuple[int, int, int]] = []
        """A heap of priority, arrival and sequence id. It may also hold those that have left."""
        self._arrivals = itertools.count()
        self._failures: list[SequenceOutput] = []
        self.max_length = config.max_model_len
        self.max_num_seqs = config.max_num_seqs or DEFAULT_MAX_NUM_SEQS
        self.backend = self._runner.backend.name
        self.arithmetic = self._runner.backend.arithmetic
        self.device = str(parallel.device)

    @property
    def has_work(self) -> bool:
        return bool(self._order or self._failures)

    @property
    def stats(self) -> SchedulerStats:
        return SchedulerStats(waiting=len(self._waiting))

    def progress(self) -> int:
        return self._runner.progress()

    def accept(self, commands: EngineCommands) -> None:
        for request in commands.add_requests:
            error = validation_error(request, self._vocab_size, self.max_length, has_lora=False)
            for sequence_id in request.choices:
                if error:
                    self.fail(sequence_id, error)
                else:
                    self._waiting[sequence_id] = request
                    heapq.heappush(
                        self._order, (request.priority, next(self._arrivals), sequence_id)
                    )
        for sequence_id in commands.aborts:
            self._waiting.pop(sequence_id, None)

    def fail(self, sequence_id: int, cause: str) -> None:
        self._failures.append(SequenceOutput(sequence_id, token_ids=[], failure=cause))

    def step(self) -> StepOutputs:
        start = time.perf_counter()
        batch = self._schedule()
        outputs, self._failures = self._failures, []
        vectors = self._runner.run(list(batch.values())) if batch else []
        for sequence_id, vector in zip(batch, vectors, strict=True):
            outputs.append(SequenceOutput(sequence_id, [], finish_reason="stop", pooled=vector))
        return StepOutputs(
            full_outputs=outputs,
            stats=self.stats,
            admitted=tuple(batch),
            seconds=time.perf_counter() - start,
            computed_tokens=sum(len(request.prompt_token_ids) for request in batch.values()),
        )

    def _schedule(self) -> dict[int, AddChoices]:
        """The first always runs, even if it is longer than the budget."""
        batch: dict[int, AddChoices] = {}
        tokens_left = self._token_budget
        while self._order and len(batch) < self.max_num_seqs:
            sequence_id = self._order[0][-1]
            if request := self._waiting.get(sequence_id):
                tokens_left -= len(request.prompt_token_ids)
                if batch and tokens_left < 0:
                    break
                batch[sequence_id] = self._waiting.pop(sequence_id)
            heapq.heappop(self._order)
        return batch
