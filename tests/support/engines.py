"""Drives an engine in this process, with token ids."""

from dataclasses import dataclass, field
from unittest import mock

from support.commands import added_by, adding
from tailrace import AsyncEngineArgs
from tailrace.config import checkpoint
from tailrace_workers.engine.core import Engine
from tailrace_workers.protocol.messages import AddRequest
from tailrace_workers.startup import kernels


@dataclass
class Outcome:
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    finish_reason: str | None = None
    failure: str | None = None
    cached_tokens: int = field(default=0, compare=False)

    def add(self, output):
        assert self.finish_reason is None and self.failure is None
        self.failure = output.failure
        self.token_ids += output.token_ids
        self.logprobs += output.logprobs
        self.prompt_logprobs += output.prompt_logprobs
        self.finish_reason, self.cached_tokens = output.finish_reason, output.cached_tokens


def make_config(model, device="cpu", cpu_arithmetic="float32", **arguments):
    """In float32 arithmetic, to which tight tolerances apply, unless a test asks for another."""
    args = AsyncEngineArgs(model, device=device, cpu_arithmetic=cpu_arithmetic, **arguments)
    return checkpoint.resolve(args).engine


def make_engine(model, **arguments):
    return Engine(make_config(model, **arguments))


def kernels_unchecked():
    """The start-up check is slow under Triton's interpreter, and has tests of its own."""
    return mock.patch.object(kernels, "check_all")


def run(engine, requests):
    """Run (prompt, sampling) pairs together. Returns their outcomes and the preemption count."""
    add_requests = [
        AddRequest(i, prompt, [], sampling) for i, (prompt, sampling) in enumerate(requests)
    ]
    return run_requests(engine, add_requests)


def run_requests(engine, add_requests):
    return run_commands(engine, adding(*add_requests))


def run_commands(engine, commands):
    engine.accept(commands)
    outcomes, preemptions = [Outcome() for _ in added_by(commands)], 0
    while engine.has_work:
        step_outputs = engine.step()
        preemptions += step_outputs.preemptions
        for output in step_outputs.outputs:
            outcomes[output.sequence_id].add(output)
    return outcomes, preemptions


def run_one(engine, prompt, sampling):
    return run(engine, [(prompt, sampling)])[0][0]
