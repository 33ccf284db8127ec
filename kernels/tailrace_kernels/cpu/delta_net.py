"""Gated DeltaNet in its recurrent form, so that chunking cannot change a result.

A piece is one head of one sequence, and takes its tokens in order. Each token reads the state that
the one before it wrote, and writes the one that its own column names. So a snapshot is no copy.

A head's matrix is kept in panels [key_size, 32] of its columns, of which the last may be narrower.
Columns do not depend on each other, so one panel takes all tokens while it is in the L1 cache.
"""

import math
from typing import NamedTuple

from tailrace_kernels.cache import L2_NORM_EPS
from tailrace_kernels.cpu.activation import times_sigmoid
from tailrace_kernels.cpu.intrinsics.compiler import routine
from tailrace_kernels.cpu.intrinsics.memory import Pointer, at
from tailrace_kernels.cpu.intrinsics.tile import accumulate, store_tile, zero_tile
from tailrace_kernels.cpu.intrinsics.vector import (
    LANES,
    Vector,
    load,
    multiply,
    multiply_add,
    splat,
    store,
)
from tailrace_kernels.cpu.operation import (
    Batch,
    Floats,
    Rows,
    Split,
    Task,
    block_table,
    is_padding,
    row_at,
    share,
    task_kernel,
    unpack,
)
from tailrace_kernels.cpu.pointwise import clear_row, dot, norm_row, scale_row

_PANEL_WIDTH = 2 * LANES
SCRATCH_FLOATS = 2 * _PANEL_WIDTH
_LEAST_LOG_DECAY = -60.0  # Below it, products would become denormal, which is slow.


class DeltaNetArgs(NamedTuple):
    """For both of a layer's operations: the convolution, and then the recurrence."""

    inputs: Rows  # [tokens, channels + value_heads * (value_size + 2)]
    conv_inputs: Floats  # [states, conv_width - 1, channels]
    matrices: Floats  # [states, value_heads, key_size * value_size]
    conv: Floats  # [conv_width, channels]
    decay_rates: Floats  # [value_heads]
    decay_biases: Floats  # [value_heads]
    norm: Floats  # [value_size]
    out: Rows  # [tokens, value_heads * value_size]
    scratch: Rows  # [threads, SCRATCH_FLOATS]
    eps: float
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    channels: int
    conv_width: int
    block_size: int
    pool: int


class _Chunk(NamedTuple):
    """A sequence's tokens in this step."""

    first_token: int
    tokens: int
    first_position: int
    table: Pointer
    block_size: int


@routine
def _locate_chunk(args: DeltaNetArgs, batch: Batch, sequence: int) -> _Chunk:
    first_token = batch.query_starts[sequence]
    return _Chunk(
        first_token=first_token,
        tokens=batch.query_starts[sequence + 1] - first_token,
        first_position=batch.positions[first_token],
        table=block_table(batch, args.pool, first_token),
        block_size=args.block_size,
    )


@routine
def _states(chunk: _Chunk, index: int) -> tuple[int, int]:
    """The states that a chunk's token reads and writes. Position 0 reads its own, once cleared."""
    position = chunk.first_position + index
    source = chunk.table[max(position - 1, 0) // chunk.block_size]
    return source, chunk.table[position // chunk.block_size]


@task_kernel(Split.BY_PIECES)
def convolve(words: Pointer, task: Task) -> None:
    """In place: the convolution and its SiLU, and then the lengths of queries and keys."""
    args = unpack(DeltaNetArgs, words)
    batch = unpack(Batch, task.batch)
    qk_heads = 2 * args.key_heads
    state_size = (args.conv_width - 1) * args.channels
    for piece in share(task, (qk_heads + args.value_heads) * batch.sequences):
        head, sequence = divmod(piece, batch.sequences)
        chunk = _locate_chunk(args, batch, sequence)
        size = args.key_size if head < qk_heads else args.value_size
        channel = min(head, qk_heads) * args.key_size + max(head - qk_heads, 0) * args.value_size
        states = at(args.conv_inputs, channel)
        if chunk.first_position == 0:
            for tap in range(args.conv_width - 1):
                clear_row(at(states, chunk.table[0] * state_size + tap * args.channels), size)
        for index in range(chunk.tokens):
            source, target = _states(chunk, index)
            row = at(row_at(args.inputs, chunk.first_token + index), channel)
            earlier, later = at(states, source * state_size), at(states, target * state_size)
            _convolve_token(args, at(args.conv, channel), earlier, row, later, size)
            if head < qk_heads:
                factor = 1 / math.sqrt(dot(row, row, size) + L2_NORM_EPS)
                if head < args.key_heads:
                    factor /= math.sqrt(size)
                scale_row(row, size, factor, row)


@routine
def _convolve_token(
    args: DeltaNetArgs, conv: Pointer, earlier: Pointer, row: Pointer, later: Pointer, size: int
) -> None:
    """`later` gets the inputs of `earlier` but the oldest, and then `row`. They may be the same."""
    last_tap = args.conv_width - 1
    for index in range(0, size, LANES):
        acc = splat(0.0)
        for tap in range(args.conv_width):
            offset = tap * args.channels
            inputs = load(row if tap == last_tap else at(earlier, offset), index, size, 0.0)
            acc = multiply_add(inputs, load(at(conv, offset), index, size, 0.0), acc)
            if tap > 0:
                store(at(later, offset - args.channels), index, size, inputs)
        store(row, index, size, times_sigmoid(acc, acc))


@task_kernel(Split.BY_PIECES)
def recur(words: Pointer, task: Task) -> None:
    """The gated delta rule, and the gated norm of its outputs."""
    args = unpack(DeltaNetArgs, words)
    batch = unpack(Batch, task.batch)
    for token in share(task, task.tokens):
        if is_padding(batch, token):
            clear_row(row_at(args.out, token), args.value_heads * args.value_size)
    for piece in share(task, args.value_heads * batch.sequences):
        head, sequence = divmod(piece, batch.sequences)
        chunk = _locate_chunk(args, batch, sequence)
        for index in range(chunk.tokens):
            _activate_gates(args, chunk.first_token + index, head)
        for column in range(0, args.value_size, _PANEL_WIDTH):
            _recur_panel(args, chunk, head, column, row_at(args.scratch, task.thread))
        for index in range(chunk.tokens):
            _norm_and_gate(args, chunk.first_token + index, head)


@routine
def _locate_gates(args: DeltaNetArgs, token: int, head: int) -> tuple[Pointer, Pointer]:
    """Where a token's inputs have a head's write gate and its decay."""
    write_gate = args.channels + args.value_heads * args.value_size + head
    row = row_at(args.inputs, token)
    return at(row, write_gate), at(row, write_gate + args.value_heads)


@routine
def _activate_gates(args: DeltaNetArgs, token: int, head: int) -> None:
    write_gate, decay = _locate_gates(args, token, head)
    write_gate[0] = 1 / (1 + math.exp(-write_gate[0]))
    logit = decay[0] + args.decay_biases[head]
    softplus = max(logit, 0.0) + math.log1p(math.exp(-abs(logit)))
    log_decay = -args.decay_rates[head] * softplus
    decay[0] = 0.0 if log_decay < _LEAST_LOG_DECAY else math.exp(log_decay)


@routine
def _recur_panel(
    args: DeltaNetArgs, chunk: _Chunk, head: int, column: int, scratch: Pointer
) -> None:
    key_size = args.key_size
    width = min(_PANEL_WIDTH, args.value_size - column)
    first_value = head * args.value_size + column
    query_width = args.key_heads * key_size
    first_query = head // (args.value_heads // args.key_heads) * key_size
    panels = at(args.matrices, first_value * key_size)
    state_size = args.value_heads * args.value_size * key_size
    if chunk.first_position == 0:
        clear_row(at(panels, chunk.table[0] * state_size), key_size * width)

    for index in range(chunk.tokens):
        token = chunk.first_token + index
        source, target = _states(chunk, index)
        earlier, later = at(panels, source * state_size), at(panels, target * state_size)
        query = at(row_at(args.inputs, token), first_query)
        key = at(query, query_width)
        value = at(row_at(args.inputs, token), 2 * query_width + first_value)
        out = at(row_at(args.out, token), first_value)
        write_gate, decay = _locate_gates(args, token, head)

        # One pass finds what the earlier matrix holds for both the query and the key.
        acc = zero_tile(2, 2, LANES)
        for k in range(key_size):
            acc = accumulate(acc, at(query, k), query_width, at(earlier, k * width), LANES)
        store_tile(acc, scratch, _PANEL_WIDTH, _PANEL_WIDTH)
        overlap = dot(query, key, key_size)
        for lane in range(0, width, LANES):
            held = load(at(scratch, _PANEL_WIDTH), lane, width, 0.0)
            error = multiply_add(held, -decay[0], load(value, lane, width, 0.0))
            delta = multiply(error, write_gate[0])
            recalled = multiply(load(scratch, lane, width, 0.0), decay[0])
            store(out, lane, width, multiply_add(delta, overlap, recalled))
            _update(earlier, decay[0], key, delta, later, key_size, lane, width)


@routine
def _update(
    earlier: Pointer,
    decay: float,
    key: Pointer,
    delta: Vector,
    later: Pointer,
    key_size: int,
    lane: int,
    width: int,
) -> None:
    """`later = decay * earlier + outer(key, delta)`, in one vector of a panel's columns."""
    for k in range(key_size):
        decayed = multiply(load(at(earlier, k * width), lane, width, 0.0), decay)
        store(at(later, k * width), lane, width, multiply_add(delta, key[k], decayed))


@routine
def _norm_and_gate(args: DeltaNetArgs, token: int, head: int) -> None:
    size = args.value_size
    out = at(row_at(args.out, token), head * size)
    gates = at(row_at(args.inputs, token), args.channels + head * size)
    norm_row(out, args.norm, size, args.eps, out)
    for index in range(0, size, LANES):
        gate = load(gates, index, size, 0.0)
        store(out, index, size, multiply(times_sigmoid(gate, gate), load(out, index, size, 0.0)))
