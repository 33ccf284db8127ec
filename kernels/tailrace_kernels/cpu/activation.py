"""The gated activations and the soft cap. Each is a sigmoid of something."""

import enum
import math
from typing import NamedTuple

from tailrace_kernels.cpu.intrinsics import vector
from tailrace_kernels.cpu.intrinsics.compiler import routine
from tailrace_kernels.cpu.intrinsics.memory import Pointer
from tailrace_kernels.cpu.intrinsics.vector import LANES, Vector, load, multiply, store
from tailrace_kernels.cpu.operation import Rows, Split, Task, row_at, share, task_kernel, unpack
from tailrace_kernels.linear import Activation

# (1 + tanh(x)) / 2 is sigmoid(2 * x).
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


class _Kind(enum.IntEnum):
    SILU = enum.auto()
    GELU_TANH = enum.auto()
    SIGMOID = enum.auto()
    CLAMPED_SILU = enum.auto()


class ActivationArgs(NamedTuple):
    kind: int
    alpha: float
    limit: float

    @classmethod
    def of(cls, activation: Activation) -> "ActivationArgs":
        return cls(_Kind[activation.kind.upper()].value, activation.alpha, activation.limit)


class GateArgs(NamedTuple):
    gates: Rows  # [tokens, gate_width]
    values: Rows  # [tokens, width]
    out: Rows  # [tokens, width]
    gate_width: int  # `width`, or 1
    width: int
    activation: ActivationArgs


@task_kernel(Split.BY_TOKENS)
def gate(words: Pointer, task: Task) -> None:
    args = unpack(GateArgs, words)
    width = args.width
    for token in share(task, task.tokens):
        gates = row_at(args.gates, token)
        out = row_at(args.out, token)
        if args.gate_width != width:
            for index in range(0, width, LANES):
                store(out, index, width, vector.splat(gates[0]))
            gates = out
        gate_row(args.activation, gates, row_at(args.values, token), width, out)


@routine
def gate_row(
    activation: ActivationArgs, gates: Pointer, values: Pointer, width: int, out: Pointer
) -> None:
    for index in range(0, width, LANES):
        factor = logit = load(gates, index, width, 0.0)
        value = load(values, index, width, 0.0)
        if activation.kind == _Kind.GELU_TANH:
            slope = vector.multiply_add(multiply(logit, logit), _GELU_CUBIC, _GELU_LINEAR)
            logit = multiply(logit, slope)
        elif activation.kind == _Kind.SIGMOID:
            factor = vector.splat(1.0)
        elif activation.kind == _Kind.CLAMPED_SILU:
            limit = activation.limit
            factor = vector.minimum(limit, factor)
            logit = multiply(factor, activation.alpha)
            value = vector.add(vector.maximum(-limit, vector.minimum(limit, value)), 1.0)
        store(out, index, width, multiply(times_sigmoid(factor, logit), value))


class SoftCapArgs(NamedTuple):
    rows: Rows  # [tokens, width]
    width: int
    cap: float


@task_kernel(Split.BY_TOKENS)
def soft_cap(words: Pointer, task: Task) -> None:
    args = unpack(SoftCapArgs, words)
    for token in share(task, task.tokens):
        row = row_at(args.rows, token)
        for index in range(0, args.width, LANES):
            logit = multiply(load(row, index, args.width, 0.0), 2 / args.cap)
            capped = vector.subtract(times_sigmoid(vector.splat(2 * args.cap), logit), args.cap)
            store(row, index, args.width, capped)


@routine
def times_sigmoid(factor: Vector, logit: Vector) -> Vector:
    # Clamped, so that the exponential stays finite.
    exp_negated = vector.exp(multiply(vector.maximum(logit, -60.0), -1.0))
    return vector.divide(factor, vector.add(exp_negated, 1.0))
