"""A front end whose engine is the test."""

from support.commands import added_by
from tailrace import AsyncEngineArgs
from tailrace.config import checkpoint
from tailrace.frontend.core import FrontEnd
from tailrace.inputs.tokenizer import Tokenizer
from tailrace_workers.protocol.messages import (
    SchedulerStats,
    SequenceOutput,
    StepOutputs,
    TokenLogprobs,
)


class ScriptedEngines:
    cache_tokens = max_length = 4096
    first_sequence_id = 0
    max_num_seqs = 256

    def __init__(self):
        self.add_requests, self.aborts = [], []

    def listen(self, listener):
        self.listener = listener

    def send(self, commands):
        self.add_requests += added_by(commands)
        self.aborts += commands.aborts

    def close(self):
        pass

    def emit(self, add_request, token_ids, finish_reason=None):
        with_logprobs = token_ids if add_request.sampling.logprobs is not None else []
        logprobs = [TokenLogprobs(-token / 1000, 2, [0], [-0.0001]) for token in with_logprobs]
        output = SequenceOutput(add_request.sequence_id, token_ids, logprobs, [], 0, finish_reason)
        self.listener.on_outputs(StepOutputs([output], SchedulerStats(), 0))


def load_parts(model, **arguments):
    resolved = checkpoint.resolve(AsyncEngineArgs(model, **arguments))
    return resolved, Tokenizer.of(resolved)


def scripted_front_end(parts):
    engines = ScriptedEngines()
    return FrontEnd(*parts, engines), engines
