"""All the kernels that one model uses."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import torch

from tailrace_kernels.experts import ExpertsShape
from tailrace_kernels.linear import Activation, LinearShape
from tailrace_kernels.lora import LoraShape
from tailrace_kernels.verification import attention, pointwise, sampling
from tailrace_kernels.verification.attention import AttentionUse
from tailrace_kernels.verification.delta_net import DeltaNetUse, check_delta_net
from tailrace_kernels.verification.encoder import EncoderUse, check_encoder
from tailrace_kernels.verification.experts import check_experts
from tailrace_kernels.verification.linear import check_linear
from tailrace_kernels.verification.lora import check_lora
from tailrace_kernels.verification.verifier import Verifier

_Check = tuple[str, Callable[[], None]]


@dataclass
class KernelUses:
    """What a rank's layers ask of the backend. Repeats are checked once."""

    hidden_size: int
    vocab_size: int
    scales: bool = True
    soft_caps: bool = True
    linears: list[LinearShape] = field(default_factory=list)
    gates: list[tuple[int, Activation]] = field(default_factory=list)
    """The width and activation of each `Backend.gate`."""
    concatenations: list[tuple[int, ...]] = field(default_factory=list)
    """The parts' widths in each `Backend.concatenate`."""
    norm_widths: list[int] = field(default_factory=list)
    """Of rows that are normed, added or scaled, other than `hidden_size`."""
    experts: list[ExpertsShape] = field(default_factory=list)
    attention: list[AttentionUse] = field(default_factory=list)
    delta_nets: list[DeltaNetUse] = field(default_factory=list)
    lora: LoraShape | None = None
    encoder: EncoderUse | None = None
    samples: bool = True


class KernelMismatchError(Exception):
    def __init__(self, kernel: str, cause: Exception) -> None:
        super().__init__(f"{kernel} ({' '.join(str(cause).split())[:300]})")


def check_all(verifier: Verifier, uses: KernelUses) -> None:
    """This also compiles every variant of every kernel that a step's size can choose."""
    for kernel, check in (*_row_checks(verifier, uses), *_cache_checks(verifier, uses)):
        try:
            check()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise KernelMismatchError(kernel, error) from error


def _row_checks(verifier: Verifier, uses: KernelUses) -> Iterator[_Check]:
    for linear in dict.fromkeys(uses.linears):
        name = f"the matmul from {linear.inputs} inputs to {linear.outputs} outputs"
        yield name, partial(check_linear, verifier, linear)
    for experts in dict.fromkeys(uses.experts):
        yield "the mixture of experts", partial(check_experts, verifier, experts)
    if uses.lora:
        yield "LoRA", partial(check_lora, verifier, uses.lora)
    for width, activation in dict.fromkeys(uses.gates):
        yield "gate", partial(pointwise.check_gate, verifier, width, activation)
    for widths in dict.fromkeys(uses.concatenations):
        yield "concatenate", partial(pointwise.check_concatenate, verifier, widths)
    for width in dict.fromkeys([uses.hidden_size, *uses.norm_widths]):
        yield "the RMS norm", partial(pointwise.check_norms, verifier, width)
        check = partial(pointwise.check_elementwise, verifier, width, uses.scales, uses.soft_caps)
        yield "add, scale or soft_cap", check
    if uses.encoder:
        yield (
            "the encoder's norm, GELU or attention",
            partial(check_encoder, verifier, uses.encoder),
        )
    if uses.samples:
        yield "sample", partial(sampling.check_sampling, verifier, uses.vocab_size)
        yield "compute_logprobs", partial(sampling.check_logprobs, verifier, uses.vocab_size)


def _cache_checks(verifier: Verifier, uses: KernelUses) -> Iterator[_Check]:
    backend = verifier.backend
    padding = 2 if backend.is_asynchronous else 0  # Only graphs need padded steps.
    # They launch no further variant, and are too slow for the interpreter.
    checks_long_contexts = verifier.use_reference and backend.device.type == "cuda"
    for use in dict.fromkeys(each.standalone() for each in uses.attention):
        check = partial(attention.check_attention, verifier, use)
        yield "attention, with RoPE and the cache write", partial(check, padding=padding)
        if checks_long_contexts:
            yield "attention over long contexts", partial(check, attention.LONG_STEPS)
        if checks_long_contexts and backend.batch_invariant:
            check = partial(attention.check_attention_invariance, verifier, use)
            yield "attention's batch invariance", check
        elif verifier.use_reference and backend.name == "cpu":
            # Long enough for decodes to share blocks, which the bfloat16 kernel reads once for all.
            length = 2 * max(use.block_size, 64) + 2
            check = partial(attention.check_attention_invariance, verifier, use, length, decodes=9)
            yield "attention's batch invariance", check
    for delta_net in dict.fromkeys(each.standalone() for each in uses.delta_nets):
        yield "gated DeltaNet", partial(check_delta_net, verifier, delta_net, padding)
