"""Carries out step plans: `forward`, then `sample`. Neither waits for the device."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from tailrace_kernels.backend import Backend, Recorder
from tailrace_kernels.cache import KVCache
from tailrace_workers.distributed.parallel_state import ParallelState
from tailrace_workers.execution.adapter_loader import AdapterLoader
from tailrace_workers.execution.eagle_runner import EagleRunner
from tailrace_workers.execution.forward import ForwardPass
from tailrace_workers.execution.graphs import Buckets, Graphs, fitting
from tailrace_workers.execution.input_buffers import BatchSize, InputBuffers
from tailrace_workers.execution.launched_step import LaunchedStep, Pooled, PromptLogprobs
from tailrace_workers.execution.sampler import GrammarMasks, Sampler
from tailrace_workers.execution.step_buffer import StepBuffer
from tailrace_workers.execution.transfer import upload
from tailrace_workers.models.decoder import Decoder
from tailrace_workers.models.eagle import EagleModel
from tailrace_workers.models.pooling_head import PoolingHead
from tailrace_workers.scheduling.plan import Chunk, SchedulerConfig, StepPlan

_PROMPT_LOGITS_ROWS = 128  # Prompt logprobs take logits for this many positions at a time.


class PlanQueue(Protocol):
    def get(self) -> StepPlan | None: ...

    def empty(self) -> bool: ...


class ForwardOutput(NamedTuple):
    """What `forward` leaves for `sample`, which must come before the next `forward`."""

    logits: Tensor | None
    """[at least the sampled rows, vocabulary], or None if this rank has nothing to sample."""
    prompt_logprobs: PromptLogprobs
    pooled: Pooled | None = None


class ModelRunner:
    """One rank's part of every step. Only the leader has a sampler, and results.

    With graphs, a step replays one for the layers, by its tokens, and one for the output head and
    sampling, by its sampled rows. One graph for both would be needed for every pair of sizes.
    """

    def __init__(
        self,
        model: Decoder,
        backend: Backend,
        parallel: ParallelState,
        cache: KVCache,
        config: SchedulerConfig,
        max_length: int,
        uses_graphs: bool,
        eagle: EagleModel | None = None,
        pooling_head: PoolingHead | None = None,
    ) -> None:
        """`cache` needs one more block in each of `config.pools`, for padding rows to write to."""
        self.config = config
        self.backend = backend
        self.arithmetic = backend.arithmetic
        """That of each rank, if they differ."""
        self.can_run_ahead = backend.is_asynchronous and config.stages == 1
        """Whether a step may be launched before the tokens of the last have reached the host."""
        self.graphs = Graphs(backend.device)
        self.adapter_loader = AdapterLoader(model.adapters) if model.adapters else None
        self._buckets = Buckets.of(config) if uses_graphs else Buckets([], [], [])
        self._model = model
        self._cache = cache
        self._parallel = parallel
        buffer = StepBuffer(config, backend.device)
        share_tokens = parallel.broadcast_from_leader if self.can_run_ahead else None
        self._inputs = InputBuffers(config, max_length, buffer, backend.device, share_tokens)
        self._sampler: Sampler | None = None
        self._is_pooling = model.shape.pooling is not None
        self._pooling_head = pooling_head
        if parallel.is_leader and not self._is_pooling:
            self._sampler = Sampler(
                backend,
                buffer,
                last_sampled=self._inputs.last_sampled,
                graphs=self.graphs,
                buckets=self._buckets,
                vocab_size=model.shape.vocab_size,
            )
        self._num_prompt_logprobs = [0] * config.max_num_seqs
        self._incoming = None
        if not parallel.is_first_stage:
            self._incoming = self._buffer(config.token_budget, model.input_width)
        self._pass = ForwardPass(model, cache, self._inputs, self._incoming)
        self.eagle = EagleRunner(eagle, backend, cache, self._inputs) if eagle else None
        self._recorder: Recorder | None = None
        output_sizes = self._buckets.rows if parallel.is_last_stage else self._buckets.tokens
        self._graph_output = self._buffer(max(output_sizes, default=0), model.output_width)
        # Ranks that gather logits must replay graphs that they captured together, and followers
        # do not know when the logits will be needed.
        self._always_keeps_logits = len(parallel.shard.vocabulary) < model.shape.vocab_size

    def progress(self) -> int:
        """A count that grows during a step. Safe from any thread."""
        in_backend = self._recorder.progress() if self._recorder else 0
        return self._model.progress + in_backend

    def record_forward(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._pass.record(recorder, self.config.token_budget)

    def graph_captures(self, warm_up: bool) -> list[Callable[[], None]]:
        """Each captures one graph. A stage's ranks call them in order, before any step."""
        capture = partial(self.graphs.capture, warm_up=warm_up)

        def capture_layers(size: BatchSize) -> None:
            self._inputs.load_idle_step(size)
            capture(self._layers_graph, size)

        captures: list[Callable[[], None]] = []
        for size in reversed(self._buckets.step_sizes()):
            captures.append(partial(capture_layers, size))
        if self._parallel.is_last_stage and not self._is_pooling:
            for rows in reversed(self._buckets.rows):
                captures.append(partial(capture, self._head_keeping_logits, rows))
                if not self._always_keeps_logits:
                    captures.append(partial(capture, self._head_dropping_logits, rows))
        if self._sampler:
            for rows in reversed(self._buckets.biased_rows):
                captures.append(partial(capture, self._sampler.sample_biased, rows))
        return captures

    def follow(self, plans: PlanQueue) -> None:
        """Run whole steps until None comes. For followers, which sample nothing."""
        plan = plans.get()
        while plan:
            has_next = not plans.empty()
            next_plan = plans.get() if has_next else None
            self.forward(plan, next_plan)
            plan = next_plan if has_next else plans.get()

    def forward(self, plan: StepPlan, next_plan: StepPlan | None = None) -> ForwardOutput:
        """All of a step that needs no grammar masks.

        The previous stage's output for `next_plan` can arrive while `plan` runs.
        """
        req_indices, num_tokens = plan.sampled_req_indices, plan.num_tokens
        has_prompt_logprobs = any(chunk.has_prompt_logprobs for chunk in plan.chunks)
        has_prompt_logprobs &= not self._is_pooling
        rows, sequences = len(req_indices), plan.num_sequences
        only_decodes = num_tokens == rows == sequences
        graph = None if has_prompt_logprobs else self._buckets.step_size(num_tokens, only_decodes)
        size = graph or BatchSize(num_tokens, sequences, only_decodes=num_tokens == sequences)
        self._load_inputs(plan, size, req_indices)
        for chunk in plan.chunks:
            if chunk.state_backup:
                self._cache.copy_state(*chunk.state_backup)
        if self.eagle:
            self.eagle.step_size = size
        if self._incoming is not None:
            next_like = self._incoming[: next_plan.num_tokens] if next_plan else None
            self._parallel.recv_prev_stage(self._incoming[:num_tokens], next_like)
        if graph:
            self.graphs.run(self._layers_graph, size)
        if not self._parallel.is_last_stage:
            hidden_states = self._graph_output[:num_tokens] if graph else self._pass.run(size)
            self._parallel.send_next_stage(hidden_states)
            return ForwardOutput(logits=None, prompt_logprobs=[])
        if graph and self._is_pooling:
            return self._pool(self._graph_output[:rows], req_indices)
        if graph:
            return ForwardOutput(self._replay_head(rows), prompt_logprobs=[])

        prompt_logprobs = []
        if has_prompt_logprobs:
            hidden_states = self._pass.run(size)
            prompt_logprobs = self._prompt_logprobs(plan, hidden_states)
            hidden_states = hidden_states.index_select(0, self._inputs.logits_indices(rows))
        elif rows == num_tokens:
            hidden_states = self._pass.run(size)
        else:
            # With nothing to sample, one row spares the kernels an empty input.
            hidden_states = self._pass.run(size, self._inputs.logits_indices(max(rows, 1)))
        if self._is_pooling:
            return self._pool(hidden_states, req_indices)
        return ForwardOutput(self._run_head(hidden_states) if rows else None, prompt_logprobs)

    def sample(self, output: ForwardOutput, masks: GrammarMasks | None) -> LaunchedStep:
        """The rest of the leader's step."""
        sampled = None
        if self._sampler and output.logits is not None:
            sampled = self._sampler.finish(output.logits, masks)
        return LaunchedStep(self.backend.device, sampled, output.prompt_logprobs, output.pooled)

    def note_accepted(self, req_index: int, token_ids: list[int]) -> None:
        """The tokens after the first, of a chunk with drafts. Penalties count them."""
        assert self._sampler
        self._sampler.count_tokens(req_index, token_ids)

    def _pool(self, hidden_states: Tensor, req_indices: list[int]) -> ForwardOutput:
        """A decoder pools its last token, whose row would otherwise be sampled from."""
        if not (self._pooling_head and req_indices):
            return ForwardOutput(logits=None, prompt_logprobs=[])
        return ForwardOutput(None, [], Pooled(req_indices, self._pooling_head(hidden_states)))

    def _load_inputs(self, plan: StepPlan, size: BatchSize, sampled_req_indices: list[int]) -> None:
        positions = self._inputs.write_step(plan, size)
        if self._sampler:
            for request in plan.new_requests:
                self._sampler.add_request(request)
                self._num_prompt_logprobs[request.req_index] = request.sampling.prompt_logprobs or 0
            for chunk in plan.chunks:
                if chunk.drafts:
                    self._sampler.add_drafts(chunk)
            if sampled_req_indices:
                self._sampler.write_step(sampled_req_indices, positions)
        self._inputs.upload()

    def _layers_graph(self, size: BatchSize) -> None:
        """The last stage leaves the rows to sample first in its output, and others all rows."""
        drops_rows = self._parallel.is_last_stage and not size.only_decodes
        logits_indices = self._inputs.logits_indices(size.sequences) if drops_rows else None
        hidden_states = self._pass.run(size, logits_indices)
        self._graph_output[: len(hidden_states)] = hidden_states

    def _head_dropping_logits(self, rows: int) -> None:
        """Most steps need only the tokens, and can spare a copy of all logits."""
        self._run_head(self._graph_output[:rows])

    def _head_keeping_logits(self, rows: int) -> None:
        logits = self._run_head(self._graph_output[:rows])
        if self._sampler:
            self._sampler.graph_logits[:rows] = logits

    def _replay_head(self, rows: int) -> Tensor | None:
        if not rows or not (padded := fitting(self._buckets.rows, rows)):
            return None
        sampler = self._sampler
        if self._always_keeps_logits or (sampler and sampler.needs_logits):
            self.graphs.run(self._head_keeping_logits, padded)
        else:
            self.graphs.run(self._head_dropping_logits, padded)
        return sampler.graph_logits if sampler else None

    def _run_head(self, hidden_states: Tensor) -> Tensor:
        logits = self._model.logits(hidden_states)
        if self._sampler:
            self._sampler.sample_plain(logits)
        return logits

    def _prompt_logprobs(self, plan: StepPlan, hidden_states: Tensor) -> PromptLogprobs:
        """`hidden_states` is [the step's tokens, hidden]."""
        logprobs, first = [], len(plan.decodes.req_indices)
        for chunk in plan.chunks:
            logprobs += self._chunk_logprobs(chunk, hidden_states[first : first + chunk.num_tokens])
            first += chunk.num_tokens
        return logprobs

    def _chunk_logprobs(self, chunk: Chunk, hidden_states: Tensor) -> PromptLogprobs:
        count = min(self._num_prompt_logprobs[chunk.req_index], self._model.shape.vocab_size)
        runs = []
        for start in range(chunk.logprobs_start, chunk.logprobs_stop, _PROMPT_LOGITS_ROWS):
            stop = min(start + _PROMPT_LOGITS_ROWS, chunk.logprobs_stop)
            logits = self._model.logits(hidden_states[start - chunk.start : stop - chunk.start])
            if self._sampler:
                next_tokens = self._inputs.prompt_tokens(chunk.req_index, start + 1, stop + 1)
                ids = upload(next_tokens, np.int64, self.backend.device)
                runs.append((chunk.req_index, self.backend.compute_logprobs(logits, ids, count)))
        return runs

    def _buffer(self, rows: int, width: int) -> Tensor:
        size = (rows, width)
        return torch.zeros(size, dtype=self.backend.activation_dtype, device=self.backend.device)
