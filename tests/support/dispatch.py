"""A dispatcher with engines that the test steps, drains and kills."""

import dataclasses
from types import SimpleNamespace

from support.commands import added_by
from tailrace import RequestOutputKind, SamplingParams
from tailrace.config.server_args import ServerArgs
from tailrace.dispatch.policy import Policy
from tailrace.frontend.core import FrontEnd
from tailrace_workers.protocol import wire
from tailrace_workers.protocol.messages import (
    SchedulerStats,
    SequenceOutput,
    StepOutputs,
    TokenLogprobs,
)

MAX_NUM_SEQS, POISON, SLOW_POISON = 4, 666, 667


def next_token(context, choice):
    return 300 + hash((*context, choice)) % 20


def is_lethal(add_request):
    """One kind ends an engine in its prefill, and the other in its first decode there."""
    prompt = add_request.prompt_token_ids
    has_decoded = len(add_request.output_token_ids) > add_request.resumed_at
    return POISON in prompt or (SLOW_POISON in prompt and has_decoded)


class FakeEngine:
    """Its tokens depend on all tokens before them, and it scores prompts in two steps."""

    first_sequence_id = 2**40
    max_num_seqs = MAX_NUM_SEQS

    def __init__(self, cache_tokens):
        self.cache_tokens = self.max_length = cache_tokens
        self.sequences, self.steps, self.is_up, self.listener = {}, {}, True, None
        self.received_bytes, self.engine_id = 0, id(self)

    def listen(self, listener):
        self.listener = listener

    def send(self, commands):
        if not self.is_up:
            return
        self.received_bytes += len(wire.encode(commands))
        for add_request in added_by(commands):
            length = len(add_request.prompt_token_ids) + add_request.sampling.max_tokens
            assert length <= self.max_length
            assert len(add_request.output_token_ids) <= add_request.sampling.max_tokens
            fields = add_request._asdict() | {"resumed_at": len(add_request.output_token_ids)}
            self.sequences[add_request.sequence_id] = SimpleNamespace(**fields)
        for sequence_id in commands.aborts:
            self.sequences.pop(sequence_id, None)

    def close(self):
        if self.is_up:
            self.is_up = False
            self.listener.on_loss()

    def step(self):
        running = sorted(self.sequences.values(), key=lambda one: one.priority)[:MAX_NUM_SEQS]
        if any(map(is_lethal, running)):
            return self.close()
        admitted = tuple(s.sequence_id for s in running if s.sequence_id not in self.steps)
        outputs = [self._advance(add_request) for add_request in running]
        count = sum(add_request.sequence_id in self.sequences for add_request in running)
        load = SchedulerStats(count, len(self.sequences) - count, count / 10)
        return self.listener.on_outputs(StepOutputs(outputs, load, 0, admitted))

    def _advance(self, add_request):
        id_, sampling = add_request.sequence_id, add_request.sampling
        prompt, output = add_request.prompt_token_ids, add_request.output_token_ids
        steps = self.steps[id_] = self.steps.get(id_, 0) + 1
        scores = [TokenLogprobs(-n, 1, [], []) for n in range(len(prompt) - 1)]
        scores *= sampling.prompt_logprobs is not None
        if len(output) == sampling.max_tokens:
            del self.sequences[id_]
            return SequenceOutput(id_, [], finish_reason="length")
        if steps == 1:
            return SequenceOutput(id_, [], [], scores[:1], len(output), None)
        output.append(next_token(prompt + output, sampling.choice))
        reason = "length" if len(output) == sampling.max_tokens else None
        if reason:
            del self.sequences[id_]
        return SequenceOutput(id_, output[-1:], [], scores[1:] * (steps == 2), 0, reason)


class Cluster:
    def __init__(self, parts, groups, **args):
        checkpoint, tokenizer = parts
        policy = Policy.for_cluster(ServerArgs("model", num_replicas=groups, **args))
        self.front_end = FrontEnd(checkpoint, tokenizer, None, policy)
        self.dispatcher, self._collectors = self.front_end.dispatcher, []
        for _ in range(groups):
            self.join()

    def join(self, cache_tokens=4096):
        group = self.dispatcher.add_replica(FakeEngine(cache_tokens))
        self.dispatcher.listen()
        return group

    @property
    def groups(self):
        return list(self.dispatcher.replicas.values())

    async def start(self, prompt=(5, 6, 7), priority=0, adapter=None, **settings):
        params = SamplingParams(output_kind=RequestOutputKind.FINAL_ONLY, **settings)
        request = await self.front_end.prepare("r", {"prompt_token_ids": list(prompt)}, params)
        request = dataclasses.replace(request, priority=priority, adapter=adapter)
        self._collectors.append(self.front_end.start(request))
        return self._collectors[-1]

    def step(self, times=1):
        for _ in range(times):
            for group in self.groups:
                group.engine.step()

    def finish(self):
        for _ in range(5000):
            self.replace_lost()
            self.step()
            if all(collector.ended for collector in self._collectors):
                return self.step()
        raise AssertionError("a request hangs")

    def replace_lost(self):
        while self.dispatcher.restarting:
            self.join()

    def lose_all(self, times):
        for _ in range(times):
            for group in self.groups:
                group.engine.close()
            self.replace_lost()

    def metric(self, name, **labels):
        families = self.front_end.metrics.registry.collect()
        samples = [s for family in families for s in family.samples if s.name == name]
        assert samples
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def index_of(self, collector):
        (index,) = [g.index for g in self.groups for t in g.requests if t.collector is collector]
        return index
