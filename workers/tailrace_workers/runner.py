"""Carries out step plans. Launching a step only queues work, and never waits for the device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from tailrace_kernels.backend import Backend, KVCache, Recorder, Scores
from tailrace_workers.graphs import DecodeGraphs
from tailrace_workers.inputs import InputBuffers, Layout
from tailrace_workers.messages import TokenScore
from tailrace_workers.models.llama import Llama
from tailrace_workers.parallel import Group
from tailrace_workers.plan import Chunk, Limits, StepPlan, StepResult
from tailrace_workers.sampler import Masks, Sampler
from tailrace_workers.transfer import Downloads, upload

_SCORED_ROWS = 128  # Prompt logprobs take logits for this many positions at a time.


@dataclass
class LaunchedStep:
    """A step's results, which are on the host once `downloads` has been waited for."""

    downloads: Downloads
    seats: list[int] = field(default_factory=list)
    tokens: Tensor | None = None
    scored_seats: dict[int, int] = field(default_factory=dict)
    """How many of the likeliest tokens each row of `scores` is to keep, by seat."""
    scores: Scores | None = None
    prompt_scores: list[tuple[int, Scores]] = field(default_factory=list)

    def result(self) -> StepResult:
        self.downloads.wait()
        result = StepResult()
        if self.tokens is not None:
            result.tokens = dict(zip(self.seats, self.tokens.tolist(), strict=True))
        if self.scores is not None:
            for (seat, count), row in zip(
                self.scored_seats.items(), _rows(self.scores), strict=True
            ):
                top_ids, top_logprobs = row.top_ids[:count], row.top_logprobs[:count]
                result.scores[seat] = TokenScore(row.logprob, row.rank, top_ids, top_logprobs)
        for seat, scores in self.prompt_scores:
            result.prompt_scores.setdefault(seat, []).extend(_rows(scores))
        return result

    def download(self, scores: Scores) -> Scores:
        return Scores(*map(self.downloads.add, scores))


def _rows(scores: Scores) -> list[TokenScore]:
    return [TokenScore(*row) for row in zip(*(part.tolist() for part in scores), strict=True)]


class Runner:
    """One rank's part of every step. Only the leader has a sampler, and results."""

    def __init__(
        self,
        model: Llama,
        backend: Backend,
        group: Group,
        cache: KVCache,
        limits: Limits,
        max_length: int,
        graph_sizes: list[int],
    ) -> None:
        """`cache` needs one block more than `limits.blocks`, for padding rows to write to."""
        self._model = model
        self._backend = backend
        self._group = group
        self._keeps_sampled = backend.is_asynchronous and limits.stages == 1
        self._inputs = InputBuffers(limits, max_length, backend.device, self._keeps_sampled)
        vocab_size = model.shape.vocab_size
        self._sampler = Sampler(backend, limits.seats, vocab_size) if group.is_leader else None
        self._prompt_logprobs = [0] * limits.seats

        def rows(count: int) -> Tensor:
            size = count, model.shape.hidden_size
            return torch.zeros(size, dtype=backend.activation_dtype, device=backend.device)

        self._incoming = rows(0 if group.is_first_stage else limits.token_budget)
        self._cache = cache
        self._recorder: Recorder | None = None
        # Not methods of ours: a reference cycle would keep the cache's memory from being freed.
        self._run = partial(_forward, model, cache, self._inputs, self._incoming)
        hidden = rows(max(graph_sizes, default=0))
        self._graphs = DecodeGraphs(graph_sizes, partial(_decode, self._run), hidden)

    def progress(self) -> int:
        in_backend = self._recorder.progress() if self._recorder else 0
        return self._model.progress + in_backend

    def record_forward(self, recorder: Recorder, most_tokens: int) -> None:
        """From now on, a step's layers are one call. Only for a rank that is alone."""
        largest = self._inputs.write_step([], padding=most_tokens)
        replay = recorder.record(partial(self._run, largest))
        self._recorder, self._run = recorder, partial(_replay, replay, self._cache, self._inputs)

    def capture_graph(self, size: int) -> None:
        self._inputs.write_step([], padding=size)
        self._graphs.capture(size)

    def launch(self, plan: StepPlan, masks: Callable[[], Masks] = dict) -> LaunchedStep:
        """`masks` is called as late as can be, once the logits are on their way."""
        self._inputs.apply_changes(plan)
        if self._sampler:
            for admission in plan.admissions:
                self._sampler.admit(admission)
                self._prompt_logprobs[admission.seat] = admission.sampling.prompt_logprobs or 0
        ends = list(accumulate(chunk.stop - chunk.start for chunk in plan.chunks))
        hidden = self._forward(plan.chunks, tokens=ends[-1])
        step, sampled = LaunchedStep(Downloads(self._backend.device)), []
        if not self._group.is_last_stage:
            self._group.pass_on(hidden[: ends[-1]])
            return step

        for chunk, end in zip(plan.chunks, ends, strict=True):
            if chunk.scored_start < chunk.scored_stop:
                self._score_prompt(step, chunk, hidden[end - (chunk.stop - chunk.start) : end])
            if chunk.samples:
                sampled.append((end - 1, chunk.seat, chunk.stop))
        if sampled:
            rows, step.seats, positions = map(list, zip(*sampled, strict=True))
            if len(rows) < hidden.shape[0]:
                hidden = hidden.index_select(0, upload(rows, np.int64, self._backend.device))
            self._sample(step, hidden, positions, masks)
        step.downloads.close()
        return step

    def _forward(self, chunks: list[Chunk], tokens: int) -> Tensor:
        size = self._graphs.fitting(tokens) if tokens == len(chunks) else None
        layout = self._inputs.write_step(chunks, padding=size - tokens if size else 0)
        if not self._group.is_first_stage:
            self._group.take_over(self._incoming[:tokens])
        return self._graphs.run(size) if size else self._run(layout)

    def _sample(
        self, step: LaunchedStep, hidden: Tensor, positions: list[int], masks: Callable[[], Masks]
    ) -> None:
        """`hidden` has a row for each of the step's seats. `positions` are the new tokens'."""
        logits, device = self._model.logits(hidden), self._backend.device
        if self._sampler:
            tokens, step.scored_seats, scores = self._sampler.sample(
                logits, step.seats, positions, masks()
            )
            step.tokens = step.downloads.add(tokens)
            if scores is not None:
                step.scores = step.download(scores)
        else:
            tokens = torch.empty(len(positions), dtype=torch.int64, device=device)
        if self._keeps_sampled:  # Otherwise the next plan brings them.
            self._group.share_from_leader(tokens)
            self._inputs.keep_sampled(upload(step.seats, np.int64, device), tokens)

    def _score_prompt(self, step: LaunchedStep, chunk: Chunk, hidden: Tensor) -> None:
        count = min(self._prompt_logprobs[chunk.seat], self._model.shape.vocab_size)
        for start in chunk.scored_positions[::_SCORED_ROWS]:
            stop = min(start + _SCORED_ROWS, chunk.scored_stop)
            logits = self._model.logits(hidden[start - chunk.start : stop - chunk.start])
            if self._sampler:
                following = self._inputs.given_tokens(chunk.seat, range(start + 1, stop + 1))
                ids = upload(following, np.int64, logits.device)
                scores = self._backend.score(logits, ids, count)
                step.prompt_scores.append((chunk.seat, step.download(scores)))


def _forward(
    model: Llama, cache: KVCache, inputs: InputBuffers, incoming: Tensor, layout: Layout
) -> Tensor:
    stream = incoming[: layout.tokens] if len(incoming) else model.embed(inputs.token_ids(layout))
    return model.forward(stream, cache.attention(inputs.batch(layout)))


def _replay(
    replay: Callable[[int], Tensor], cache: KVCache, inputs: InputBuffers, layout: Layout
) -> Tensor:
    cache.attention(inputs.batch(layout))
    return replay(layout.tokens)


def _decode(run: Callable[[Layout], Tensor], sequences: int) -> Tensor:
    return run(Layout(sequences, sequences))
