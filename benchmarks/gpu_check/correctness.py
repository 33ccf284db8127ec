"""The checks. Each yields (name, function), and the function returns a remark or raises."""

import contextlib
import random
import tempfile
from collections.abc import Callable, Iterator
from functools import partial

import torch
import triton

from gpu_check.driving import Request, make_engine, make_peer, random_prompt, run
from gpu_check.scale import Scale
from gpu_check.shapes import TINY, llama
from tailrace_workers.engine.core import Engine
from tailrace_workers.protocol.messages import Sampling, SequenceOutput
from tailrace_workers.protocol.model_shape import ModelShape

Rows = Iterator[tuple[str, Callable[[], str | None]]]

_SMALL_LLAMA = llama(384, 1000, layers=2, heads=(6, 2, 64), vocabulary=5000, is_tied=True)
_LOGPROB_TOLERANCES = {torch.bfloat16: 0.15, torch.float16: 0.05, torch.float32: 0.005}


def engine(scale: Scale) -> Rows:
    shape = engine_shape(scale)
    for dtype in scale.dtypes:
        yield f"Engine against transformers, {dtype}", partial(_match_peer, scale, shape, dtype)
    yield "Graphs against eager", partial(_match_eager, scale, shape)
    yield "No waiting or compiling while serving", partial(_serve_undisturbed, scale, shape)


def engine_shape(scale: Scale) -> ModelShape:
    return _SMALL_LLAMA if scale.device.type == "cuda" else TINY


def _requests(scale: Scale, shape: ModelShape, *settings: dict[str, object]) -> list[Request]:
    """They end one by one, so that decodes pass through several padded sizes."""
    rng = random.Random(0)
    return [
        (
            random_prompt(rng, shape, rng.randint(1, scale.of(700, at_least=20))),
            Sampling(2 + index, seed=index, **settings[index % len(settings)]),
        )
        for index in range(scale.of(21, at_least=max(3, len(settings))))
    ]


def _tokens(outputs: list[SequenceOutput]) -> list[int]:
    return [token for output in outputs for token in output.token_ids]


@torch.inference_mode()
def _match_peer(scale: Scale, shape: ModelShape, dtype: torch.dtype) -> str:
    peer = make_peer(scale, shape, torch.float32)
    for parameter in peer.parameters():
        parameter.copy_(parameter.to(dtype))
    with tempfile.TemporaryDirectory() as folder:
        peer.save_pretrained(folder)
        files = {"model": folder, "load_format": "auto", "num_gpu_blocks_override": 300}
        ours = make_engine(scale, shape, dtype, **files)
    requests = _requests(scale, shape, {"logprobs": 0, "prompt_logprobs": 0}, {"logprobs": 0})
    return compare_logprobs(peer, requests, run(ours, requests), dtype)


def compare_logprobs(
    peer: torch.nn.Module,
    requests: list[Request],
    outcomes: list[list[SequenceOutput]],
    dtype: torch.dtype,
) -> str:
    errors = []
    for (prompt, _), outputs in zip(requests, outcomes, strict=True):
        entries = [entry for one in outputs for entry in (*one.prompt_logprobs, *one.logprobs)]
        tokens = torch.tensor(prompt + _tokens(outputs), device=peer.device)
        expected = peer(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])
        logprobs = torch.tensor([entry.logprob for entry in entries])
        errors.append((expected[-len(entries) :, 0].cpu() - logprobs).abs().max())
    worst = float(torch.stack(errors).max())
    assert worst < _LOGPROB_TOLERANCES[dtype], f"logprobs differ by {worst}"
    return f"logprobs within {worst:.1e}"


def greedy_results(scale: Scale, shape: ModelShape, ours: Engine) -> tuple[object, ...]:
    """Compare them in float32, where rounding changes too little to change a greedy token."""
    biases = {"logit_bias": ((7, 3.0),), "stop_token_ids": (7,), "min_tokens": 30}
    # As the requests end, the steps pass through every kind of graph.
    settings = {}, {"frequency_penalty": 0.5, "logprobs": 0}, {"logprobs": 0}, biases
    outcomes = run(ours, _requests(scale, shape, *settings))
    logprobs = [s.logprob for outputs in outcomes for one in outputs for s in one.logprobs]
    return [_tokens(outputs) for outputs in outcomes], logprobs


def _match_eager(scale: Scale, shape: ModelShape) -> None:
    make = partial(make_engine, scale, shape, torch.float32, num_gpu_blocks_override=1000)
    results = [greedy_results(scale, shape, make(enforce_eager=eager)) for eager in (False, True)]
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)


def _serve_undisturbed(scale: Scale, shape: ModelShape) -> str | None:
    ours = make_engine(scale, shape, scale.dtypes[0], num_gpu_blocks_override=150)
    requests = _requests(
        scale,
        shape,
        {},
        {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "logprobs": 5},
        {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "prompt_logprobs": 1},
        {"logit_bias": ((7, 100.0),), "stop_token_ids": (7,), "min_tokens": 2},
    )
    with undisturbed(scale):
        outcomes = run(ours, requests)
    assert _tokens(outcomes[3])[2:] == [7], "a late stop was not the end"
    return None if scale.device.type == "cuda" else "only the late stop: the rest needs a GPU"


@contextlib.contextmanager
def undisturbed(scale: Scale, may_wait: bool = False) -> Iterator[None]:
    """Raises if Triton compiles meanwhile, or if the host waits for the GPU."""
    compiled = []
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, triton.knobs.runtime, "jit_post_compile_hook", None)
        triton.knobs.runtime.jit_post_compile_hook = lambda **call: compiled.append(call["repr"])
        if scale.device.type == "cuda" and not may_wait:
            undo.callback(torch.cuda.set_sync_debug_mode, "default")
            torch.cuda.set_sync_debug_mode("error")  # Waiting for an event stays allowed.
        yield
    assert not compiled, f"compiled while serving: {compiled}"
