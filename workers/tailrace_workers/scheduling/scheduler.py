"""Keeps the sequences from their arrival to their end: plans go out, and results come back."""

import itertools
from collections import deque
from typing import NamedTuple

from tailrace_workers.protocol.messages import (
    AddRequest,
    PlainOutputs,
    SchedulerStats,
    SequenceOutput,
)
from tailrace_workers.scheduling.adapter_slots import AdapterSlots
from tailrace_workers.scheduling.blocks import root_hash
from tailrace_workers.scheduling.plan import (
    AdapterLoad,
    AdapterReport,
    Chunk,
    SchedulerConfig,
    StepPlan,
    StepResult,
)
from tailrace_workers.scheduling.planner import StepPlanner
from tailrace_workers.scheduling.pools import CachePools
from tailrace_workers.scheduling.prompt import Prompt
from tailrace_workers.scheduling.running import RunningSequences
from tailrace_workers.scheduling.sequence import PriorityKey, Sequence, finish_reason
from tailrace_workers.scheduling.waiting_queue import WaitingQueue


class _LastPrompt(NamedTuple):
    token_ids: list[int]
    root: bytes
    prompt: Prompt


class Scheduler:
    def __init__(self, config: SchedulerConfig) -> None:
        self._config = config
        self._pools = CachePools(config)
        self._waiting = WaitingQueue()
        self._adapters = AdapterSlots(config.max_loras)
        self._running = RunningSequences(config, self._pools, self._waiting, self._adapters)
        self._unreported_preemptions = 0
        self._in_flight: deque[StepPlan] = deque()
        self._arrivals = itertools.count()
        self._last_prompt: _LastPrompt | None = None
        # A block is complete at its boundary, but a snapshot is read by the token after that.
        self._last_commit_offset = int(any(pool.holds_states for pool in config.pools))

    def __contains__(self, sequence_id: int) -> bool:
        return (
            sequence_id in self._running.by_id
            or sequence_id in self._waiting
            or sequence_id in self._adapters
        )

    @property
    def has_work(self) -> bool:
        return self.has_steps or bool(self._adapters)

    @property
    def has_steps(self) -> bool:
        """Whether it has any work but sequences that wait for their adapters."""
        return bool(self._running.by_req_index or self._waiting)

    @property
    def has_long_prefill(self) -> bool:
        live = (each for each in self._running.ordered if not each.is_background)
        return any(each.remaining > self._config.token_budget for each in live)

    @property
    def stats(self) -> SchedulerStats:
        return SchedulerStats(
            running=len(self._running.ordered),
            waiting=len(self._waiting) + len(self._adapters),
            kv_cache_usage=self._pools.usage,
        )

    @property
    def running(self) -> list[Sequence]:
        return self._running.ordered

    def sequence(self, req_index: int) -> Sequence:
        """For a `req_index` of a plan in flight."""
        return self._running.by_req_index[req_index]

    def sequence_id(self, req_index: int) -> int | None:
        """For a `req_index` of a plan in flight. None if its sequence has ended."""
        sequence = self._running.by_req_index[req_index]
        return None if sequence.has_ended else sequence.id

    def add(self, request: AddRequest) -> None:
        """Choices that come in a row with one list as their prompt share its copy and hashes."""
        prompt_length, sampling = len(request.prompt_token_ids), request.sampling
        max_length = prompt_length + sampling.max_tokens
        if self._config.longest_sequence(max_length) < max_length:
            raise ValueError(f"sequence {request.sequence_id} could never fit in the KV cache")
        length = prompt_length + len(request.output_token_ids)
        sequence = Sequence(
            id=request.sequence_id,
            priority_key=PriorityKey(request.priority, next(self._arrivals)),
            prompt=self._prompt_of(request),
            prompt_length=prompt_length,
            output_token_ids=list(request.output_token_ids),
            sampling=sampling,
            pending_logprobs=range(0 if sampling.prompt_logprobs is None else prompt_length - 1),
            stop_token_ids=sampling.stop_token_ids,
            has_plain_outputs=sampling.logprobs is None and not sampling.is_constrained,
            length=length,
            num_known=length,
            adapter=request.adapter,
        )
        sequence.prompt.has_logprobs |= sampling.prompt_logprobs is not None
        cached_blocks = min(sequence.prompt.cached_on_arrival, sequence.reusable_blocks)
        sequence.computed = cached_blocks * self._config.block_size
        if sequence.adapter:
            self._adapters.hold(sequence)
        else:
            self._waiting.add(sequence)

    def remove(self, sequence_id: int) -> None:
        """End a sequence, whatever its state. An id that has already ended is ignored."""
        if sequence := self._waiting.discard(sequence_id):
            self._adapters.release(sequence)
        self._adapters.discard(sequence_id)
        self._running.end(sequence_id)

    def assign_adapters(self) -> list[AdapterLoad]:
        """With `max_loras`, it comes before each `schedule`. Each load needs a `finish_load`."""
        self._unreported_preemptions += self._running.hold_displaced()
        if not self._adapters.has_changed:
            return []
        assignment = self._adapters.assign()
        for sequence in assignment.ready:
            self._waiting.add(sequence)
        for sequence in assignment.displaced:
            if not sequence.has_ended and self._waiting.discard(sequence.id):
                self._adapters.hold(sequence)
            else:
                self._running.displace(sequence)
        return assignment.loads

    def finish_load(self, report: AdapterReport) -> list[int]:
        """Returns the sequences that cannot run, which the caller must `remove`."""
        return self._adapters.finish_load(report.slot, has_failed=report.error is not None)

    def schedule(self) -> StepPlan:
        """Unless it is empty, a plan is in flight until its `commit`. More may follow meanwhile."""
        plan = StepPlanner(self._config, self._running, self._waiting).plan()
        plan.preemptions += self._unreported_preemptions
        self._unreported_preemptions = 0
        if plan.num_sequences:
            self._in_flight.append(plan)
        return plan

    def commit(self, result: StepResult) -> tuple[PlainOutputs, list[SequenceOutput]]:
        """Take the result of the oldest plan in flight."""
        plan = self._in_flight.popleft()
        by_req_index, block_size = self._running.by_req_index, self._config.block_size
        plain_ids, plain_tokens, full = [], [], []
        last_offset = self._last_commit_offset
        for req_index, token in zip(plan.decodes.req_indices, result.tokens, strict=False):
            sequence = by_req_index[req_index]
            computed = sequence.num_known
            if (
                sequence.has_plain_outputs
                and computed < sequence.decode_until
                and token not in sequence.stop_token_ids
            ):  # A short cut for most tokens.
                if computed % block_size <= last_offset:
                    sequence.commit(computed)
                sequence.output_token_ids.append(token)
                sequence.num_known = computed + 1
                plain_ids.append(sequence.id)
                plain_tokens.append(token)
            else:
                full.append(self._commit_sequence(sequence, computed, token, result))
        for chunk, sampled in plan.chunk_tokens(result):
            sequence = by_req_index[chunk.req_index]
            if chunk.drafts:
                full.append(self._commit_drafts(sequence, chunk, sampled, result))
            else:
                last = sampled[0] if sampled else None
                full.append(self._commit_sequence(sequence, chunk.stop, last, result))
        return PlainOutputs(plain_ids, plain_tokens), [output for output in full if output]

    def _prompt_of(self, request: AddRequest) -> Prompt:
        token_ids, last = request.prompt_token_ids, self._last_prompt
        root = root_hash(request.cache_salt, request.adapter.digest if request.adapter else None)
        if last and last.token_ids is token_ids and last.root == root:
            return last.prompt
        prompt = Prompt(token_ids, root, self._config.block_size)
        # Prompt logprobs need the whole prompt computed, and the other choices wait for them.
        if self._config.prefix_caching and request.sampling.prompt_logprobs is None:
            hit = self._pools.find_cached_prefix(prompt.block_hash, prompt.num_full_blocks)
            prompt.cached_on_arrival = hit.boundary
        self._last_prompt = _LastPrompt(token_ids, root, prompt)
        return prompt

    def _commit_drafts(
        self, sequence: Sequence, chunk: Chunk, token_ids: list[int], result: StepResult
    ) -> SequenceOutput | None:
        """No draft ends an output, so only the last of `token_ids` can."""
        if not sequence.has_ended:
            sequence.accept_drafts(chunk, len(token_ids) - 1)
        output = self._commit_sequence(sequence, sequence.computed, token_ids[-1], result)
        rows = chunk.sampled_indices[: len(token_ids)]
        logprobs = tuple(result.logprobs[row] for row in rows if row in result.logprobs)
        if output is None:
            return None
        return output._replace(token_ids=token_ids, logprobs=logprobs, num_drafts=len(chunk.drafts))

    def _commit_sequence(
        self, sequence: Sequence, computed: int, token: int | None, result: StepResult
    ) -> SequenceOutput | None:
        """The step took it to `computed` tokens, and may have sampled the next."""
        if token is None:
            sequence.unsampled_in_flight -= 1
        elif sequence.has_ended or not sequence.sampling.max_tokens:
            sequence.length -= 1  # The token is dropped.
        if sequence.has_ended:  # By a stop or an abort that came after this step's launch.
            self._running.free_unless_in_flight(sequence)
            return None
        sequence.commit(computed)
        req_index, sampling = sequence.req_index, sequence.sampling
        prompt_logprobs = tuple(result.prompt_logprobs.get(req_index, ()))
        if token is None and not prompt_logprobs:
            return None

        token_ids = [token] if token is not None and sampling.max_tokens else []
        output = sequence.output_token_ids
        output += token_ids
        sequence.num_known += len(token_ids)
        reason = None if token is None else finish_reason(sampling, output)
        if reason:
            self.remove(sequence.id)
        has_logprobs = token_ids and req_index in result.logprobs
        logprobs = (result.logprobs[req_index],) if has_logprobs else ()
        cached_tokens = sequence.cached_tokens or 0
        if pooled := result.pooled.get(req_index):
            return SequenceOutput(sequence.id, [], (), (), cached_tokens, "stop", pooled=pooled)
        return SequenceOutput(
            sequence.id, token_ids, logprobs, prompt_logprobs, cached_tokens, reason
        )
