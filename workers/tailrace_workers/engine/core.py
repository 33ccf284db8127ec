"""One model with its scheduler: requests go in, and each step gives outputs for all of them."""

import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

import numpy as np

from tailrace_workers.distributed.parallel_state import ParallelState
from tailrace_workers.engine.adapter_reports import AdapterReports
from tailrace_workers.engine.constraints import Constraints
from tailrace_workers.engine.grammar_compiler import GrammarCompiler, load_vocabulary
from tailrace_workers.engine.speculator import Speculator
from tailrace_workers.engine.validation import validation_error
from tailrace_workers.execution.launched_step import LaunchedStep
from tailrace_workers.execution.sampler import GrammarMasks
from tailrace_workers.protocol.config import EngineConfig
from tailrace_workers.protocol.messages import (
    AddRequest,
    EngineCommands,
    PlainOutputs,
    SchedulerStats,
    SequenceOutput,
    StepOutputs,
)
from tailrace_workers.protocol.start_progress import StartProgress
from tailrace_workers.scheduling.plan import AdapterLoad, AdapterReport, StepPlan
from tailrace_workers.scheduling.scheduler import Scheduler
from tailrace_workers.scheduling.sequence import finish_reason
from tailrace_workers.speculation.choice import make_drafter
from tailrace_workers.speculation.policy import DraftPolicy
from tailrace_workers.startup.decoder import start_runner

if TYPE_CHECKING:
    from llguidance import LLMatcher

_POLL_SECONDS = 0.002  # While all work waits for a grammar or an adapter.


class Followers(Protocol):
    """The other ranks of a group, as its leader sees them."""

    def broadcast(self, plan: StepPlan) -> None: ...

    def load_adapter(self, load: AdapterLoad, report: Callable[[AdapterReport], None]) -> None:
        """`report` is called once for each of them, on any thread."""

    def progress(self) -> int | None:
        """A count that grows while any of them computes, or None if one does not answer."""


class Engine:
    def __init__(
        self,
        config: EngineConfig,
        parallel: ParallelState | None = None,
        followers: Followers | None = None,
        progress: StartProgress | None = None,
        is_draft: bool = False,
    ) -> None:
        parallel = parallel or ParallelState(config)
        self._vocab_size = config.shape.vocab_size
        writes_text = not (is_draft or config.shape.pooling)
        vocabulary = load_vocabulary(config) if writes_text else "this model writes no text"
        self._compiler = GrammarCompiler(vocabulary)
        self._constraints = Constraints(self._vocab_size)
        # The draft model comes first, so that the target's cache takes what memory is left.
        draft_config = config.speculation.draft_model if config.speculation else None
        draft_engine = None
        if draft_config:
            alone = parallel.alone(draft_config)
            draft_engine = Engine(draft_config, alone, progress=progress, is_draft=True)
        self._runner = start_runner(config, parallel, progress)
        self._scheduler = Scheduler(self._runner.config)
        self._speculator = None
        if config.speculation:
            drafter = make_drafter(config, draft_engine, self._runner.eagle)
            max_drafts, arithmetic = config.speculation.max_drafts, self._runner.arithmetic
            policy = DraftPolicy(max_drafts, drafter.cost, config.shape, arithmetic)
            self._speculator = Speculator(
                drafter, policy, self._scheduler, self._constraints, self._vocab_size
            )
        self._followers = followers
        self._has_lora = config.max_loras > 0
        self._adapter_reports = AdapterReports(config.ranks)
        # Followers get a plan first, so that earlier stages start on it before it runs here.
        self._scheduled: deque[StepPlan] = deque()
        self._launched: tuple[StepPlan, LaunchedStep] | None = None
        self._outputs: list[SequenceOutput] = []
        self._plain_outputs = PlainOutputs([], [])
        self._steps = 0
        self.cache_tokens = self._runner.config.cache_tokens
        self.max_length = self._runner.config.longest_sequence(config.max_model_len)
        self.max_num_seqs = self._runner.config.max_running
        self.backend = self._runner.backend.name
        self.arithmetic = self._runner.arithmetic
        self.device = str(parallel.device)

    @property
    def has_work(self) -> bool:
        return self._scheduler.has_work or bool(self._outputs or self._compiler)

    @property
    def stats(self) -> SchedulerStats:
        """Safe from any thread, as is `progress`."""
        stats = self._scheduler.stats
        return stats._replace(waiting=stats.waiting + len(self._compiler))

    def progress(self) -> int | None:
        """A count that grows while any rank works, or None if one does not answer."""
        others = self._followers.progress() if self._followers else 0
        drafting = self._speculator.drafter.progress() if self._speculator else 0
        return None if others is None else others + self._runner.progress() + drafting + self._steps

    def accept(self, commands: EngineCommands) -> None:
        for choices in commands.add_requests:
            error = validation_error(choices, self._vocab_size, self.max_length, self._has_lora)
            for request in choices.split():
                sequence_id = request.sequence_id
                if sequence_id in self._scheduler or sequence_id in self._compiler:
                    self.fail(sequence_id, "the sequence was added twice")
                elif error:
                    self.fail(sequence_id, error)
                elif request.sampling.grammar is not None:
                    self._compiler.add(request, request.sampling.grammar)
                else:
                    self._enqueue(request, grammar=None)
        for sequence_id in commands.aborts:
            self._remove(sequence_id)

    def fail(self, sequence_id: int, cause: str) -> None:
        self._remove(sequence_id)
        self._outputs.append(SequenceOutput(sequence_id, token_ids=[], failure=cause))

    def step(self) -> StepOutputs:
        """Launch the next step, and only then wait for the one before it."""
        self._enqueue_compiled()
        if self._has_lora:
            self._load_adapters()
        start = time.perf_counter()
        if self._speculator:
            if self._launched and self._speculator.needs_last_step():
                self._commit()
            self._speculator.draft()
        plans = self._schedule()
        new_ids = [
            self._scheduler.sequence_id(request.req_index)
            for plan in plans
            for request in plan.new_requests
        ]
        if self._scheduled:
            self._launch(self._scheduled.popleft())
            if not self._runner.can_run_ahead:
                self._commit()
        else:
            self._commit()
        self._steps += 1
        outputs, self._outputs = self._outputs, []
        plain_outputs, self._plain_outputs = self._plain_outputs, PlainOutputs([], [])
        return StepOutputs(
            full_outputs=outputs,
            plain_outputs=plain_outputs,
            stats=self.stats,
            preemptions=sum(plan.preemptions for plan in plans),
            admitted=tuple(sequence_id for sequence_id in new_ids if sequence_id is not None),
            seconds=time.perf_counter() - start,
            computed_tokens=sum(plan.num_tokens for plan in plans),
        )

    def _schedule(self) -> list[StepPlan]:
        """Give each pipeline stage a plan. Returns the new ones, of which the last may be empty."""
        plans = []
        while len(self._scheduled) < self._runner.config.stages:
            plan = self._scheduler.schedule()
            plans.append(plan)
            if not plan.num_sequences:
                break
            self._scheduled.append(plan)
            if self._followers:
                self._followers.broadcast(plan)
        return plans

    def _launch(self, plan: StepPlan) -> None:
        output = self._runner.forward(plan, next_plan=next(iter(self._scheduled), None))
        launched = self._runner.sample(output, self._grammar_masks(plan))
        self._commit()
        self._launched = plan, launched

    def _enqueue_compiled(self) -> None:
        if self._compiler and not self._scheduler.has_work:
            self._compiler.wait(_POLL_SECONDS)
        for request, matcher in self._compiler.take_finished():
            if error := matcher.exception():
                self.fail(request.sequence_id, str(error))
            else:
                self._enqueue(request, matcher.result())

    def _load_adapters(self) -> None:
        """Takes note of the loads that have ended, and starts those that are due."""
        self._start_loads()
        wait_seconds = 0 if self._scheduler.has_steps or self._outputs else _POLL_SECONDS
        for report in self._adapter_reports.take_finished(wait_seconds):
            for sequence_id in self._scheduler.finish_load(report):
                self.fail(sequence_id, f"the adapter could not be loaded: {report.error}")
            self._start_loads()

    def _start_loads(self) -> None:
        assert self._runner.adapter_loader
        for load in self._scheduler.assign_adapters():
            self._runner.adapter_loader.start(load, self._adapter_reports.add)
            if self._followers:
                self._followers.load_adapter(load, self._adapter_reports.add)

    def _enqueue(self, request: AddRequest, grammar: "LLMatcher | None") -> None:
        """A resumed sequence may turn out to be complete already."""
        if request.sampling.is_constrained:
            self._constraints.add(request.sequence_id, request.sampling, grammar)
        if token_ids := request.output_token_ids:
            reason = finish_reason(request.sampling, token_ids)
            so_far = SequenceOutput(request.sequence_id, token_ids, finish_reason=reason)
            so_far = self._advance_constraint(so_far)
            if so_far.finish_reason or so_far.failure:
                self._outputs.append(so_far._replace(token_ids=[]))
                return
        self._scheduler.add(request)

    def _commit(self) -> None:
        """Wait for the launched step, if there is one. Each `step` finds one at most."""
        launched, self._launched = self._launched, None
        if launched:
            plan, result = launched[0], launched[1].result()
            if self._speculator:
                self._speculator.observe(plan, result)
                for chunk, token_ids in plan.chunk_tokens(result):
                    if token_ids[1:]:
                        self._runner.note_accepted(chunk.req_index, token_ids[1:])
            self._plain_outputs, outputs = self._scheduler.commit(result)
            self._outputs += (
                map(self._advance_constraint, outputs) if self._constraints else outputs
            )

    def _advance_constraint(self, output: SequenceOutput) -> SequenceOutput:
        """Feed an output's tokens to its sequence's constraint, if any, which may end it."""
        sequence_id = output.sequence_id
        if sequence_id not in self._constraints:
            return output
        if output.token_ids:
            is_complete = self._constraints.advance(sequence_id, output.token_ids)
            if error := self._constraints.error(sequence_id):
                output = SequenceOutput(sequence_id, token_ids=[], failure=error)
            elif is_complete:
                output = output._replace(finish_reason="stop")
        if output.finish_reason or output.failure:
            self._remove(sequence_id)
        return output

    def _grammar_masks(self, plan: StepPlan) -> GrammarMasks | None:
        if not self._constraints or not self._constrained(plan):
            return None
        # Masks need the last step's tokens, which arrive while this step's forward pass runs.
        self._commit()
        constrained = self._constrained(plan)  # Those tokens may have ended some.
        if not constrained:
            return None
        bitmask = self._constraints.bitmask(list(constrained.values()))
        for sequence_id in constrained.values():
            if error := self._constraints.error(sequence_id):
                self.fail(sequence_id, error)
        rows, masks = list(constrained), [bitmask]
        for chunk in plan.chunks:
            # One that has just failed has no masks, and its tokens are dropped.
            kept = self._constraints.draft_masks(constrained.get(chunk.req_index, -1))
            if chunk.drafts and kept:
                rows += chunk.sampled_indices[1:]
                masks.append(np.stack(kept[: len(chunk.drafts)]))
        return GrammarMasks(rows, np.concatenate(masks) if masks[1:] else bitmask)

    def _constrained(self, plan: StepPlan) -> dict[int, int]:
        """The ids of the sampled sequences that are constrained, by `req_index`."""
        sampled = plan.decodes.req_indices + [
            each.req_index for each in plan.chunks if each.samples
        ]
        ids = {each: self._scheduler.sequence_id(each) for each in sampled}
        return {
            req_index: sequence_id
            for req_index, sequence_id in ids.items()
            if sequence_id is not None and sequence_id in self._constraints
        }

    def _remove(self, sequence_id: int) -> None:
        self._scheduler.remove(sequence_id)
        self._compiler.remove(sequence_id)
        self._constraints.remove(sequence_id)
