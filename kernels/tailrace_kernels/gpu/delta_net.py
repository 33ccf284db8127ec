"""Gated DeltaNet in its recurrent form: a plan for each step, and three launches for each layer.

1. The convolution and the gates, for all tokens at once. It only reads the pool's conv inputs.
2. The delta rule, a token at a time. A program owns some rows of one head's matrix.
3. The gated norm, for all tokens at once. It only writes the pool's conv inputs.

Decodes and prefills run the same variants, and a state holds what the next token would have found
in registers. So a token has the same bits in any batch and any chunk.
"""

import torch
import triton.language as tl
from torch import Tensor

from tailrace_kernels.cache import L2_NORM_EPS, AttentionBatch, DeltaNetShape, DeltaNetWeights
from tailrace_kernels.gpu.activations import times_sigmoid
from tailrace_kernels.gpu.compiler import ceil_div, kernel, next_power_of_2, routine, row_stride

# A token's fields in a plan. Padding has none.
_SEQUENCE = tl.constexpr(0)
_OFFSET = tl.constexpr(1)  # How many of its sequence's tokens precede it in the step.
_SOURCE = tl.constexpr(2)  # The state that its sequence starts from, or -1 for zeros.
_TARGET = tl.constexpr(3)  # The state to write after it, or -1.
_FIELDS = tl.constexpr(4)

_L2_NORM_EPS = tl.constexpr(L2_NORM_EPS)
_PLAN_CHUNK = 256
_WARP_STATE = 1024  # Elements of a matrix for one warp: 32 registers for each thread.
_MAX_SEQUENCE_PROGRAMS = 32  # More would only add programs for a padded step's empty sequences.


def plan_states(batch: AttentionBatch, pool: int, block_size: int) -> Tensor:
    """int32 [tokens, _FIELDS], for all layers of the pool."""
    plan = batch.positions.new_empty(len(batch.positions), _FIELDS.value)
    _plan_states[(len(batch.query_starts) - 1,)](
        plan=plan,
        query_starts=batch.query_starts,
        positions=batch.positions,
        table_rows=batch.table_rows,
        block_tables=batch.block_tables[pool],
        table_stride=batch.block_tables.stride(1),
        BLOCK_SIZE=block_size,
        CHUNK=_PLAN_CHUNK,
    )
    return plan


class DeltaNetLayer:
    def __init__(
        self, shape: DeltaNetShape, states: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.shape = shape
        self.conv_inputs = torch.empty(
            (states, shape.conv_width - 1, shape.channels), dtype=dtype, device=device
        )
        # Transposed, so that a program's rows are contiguous and its sums stay within a warp.
        self.matrices = self.conv_inputs.new_empty(
            (states, shape.value_heads, shape.value_size, shape.key_size), dtype=torch.float32
        )

    def __call__(
        self, inputs: Tensor, weights: DeltaNetWeights, plan: Tensor, query_starts: Tensor
    ) -> Tensor:
        """[tokens, input_width] -> [tokens, output_width]"""
        shape, tokens, sequences = self.shape, len(inputs), len(query_starts) - 1
        mixed = self.matrices.new_empty(tokens, shape.channels)
        gates = mixed.new_empty(tokens, shape.value_heads, 2)
        earlier = inputs.new_empty(sequences, shape.conv_width - 1, shape.channels)
        out = inputs.new_empty(tokens, shape.output_width)
        group, keys_padded = shape.value_heads // shape.key_heads, next_power_of_2(shape.key_size)
        common = {
            "mixed": mixed,
            "plan": plan,
            "query_starts": query_starts,
            "sequences": sequences,
            "KEY_HEADS": shape.key_heads,
            "GROUP": group,
            "KEY_SIZE": shape.key_size,
            "VALUE_SIZE": shape.value_size,
            "KEYS_PADDED": keys_padded,
            "num_warps": 1,
        }
        by_token = {
            "inputs": inputs,
            "stride": row_stride(inputs),
            "conv_inputs": self.conv_inputs,
            "earlier": earlier,
            "CONV_WIDTH": shape.conv_width,
            "GROUP_PADDED": next_power_of_2(group),
            "VALUES_PADDED": next_power_of_2(shape.value_size),
        }
        _convolve[(tokens, shape.key_heads)](
            conv=weights.conv.contiguous(),
            decay_rates=weights.decay_rates,
            decay_biases=weights.decay_biases,
            gates=gates,
            **common,
            **by_token,
        )
        rows = min(max(_WARP_STATE // keys_padded, 1), next_power_of_2(shape.value_size))
        slices = shape.value_heads * ceil_div(shape.value_size, rows)
        _delta_rule[(slices, min(sequences, _MAX_SEQUENCE_PROGRAMS))](
            matrices=self.matrices,
            gates=gates,
            ROWS=rows,
            enable_fp_fusion=False,  # Unrolled turns might otherwise be contracted differently.
            **common,
        )
        _gated_norm[(tokens, shape.key_heads)](
            norm=weights.norm, eps=float(weights.eps), out=out, **common, **by_token
        )
        return out


@kernel(varying=("query_starts", "positions", "table_rows", "block_tables", "table_stride"))
def _plan_states(
    plan: tl.tensor,
    query_starts: tl.tensor,
    positions: tl.tensor,
    table_rows: tl.tensor,
    block_tables: tl.tensor,
    table_stride: int,
    BLOCK_SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """One sequence's tokens."""
    sequence = tl.program_id(0)
    first = tl.load(query_starts + sequence)
    length = tl.load(query_starts + sequence + 1) - first
    if length == 0:
        return
    start = tl.load(positions + first)
    table = block_tables + tl.load(table_rows + first).to(tl.int64) * table_stride
    source = tl.load(table + tl.maximum(start - 1, 0) // BLOCK_SIZE, start > 0, -1)
    for base in range(0, length, CHUNK):
        offsets = base + tl.arange(0, CHUNK)
        mask = offsets < length
        entries = tl.load(table + (start + offsets) // BLOCK_SIZE, mask, -1)
        successors = tl.load(table + (start + offsets + 1) // BLOCK_SIZE, offsets + 1 < length, -1)
        fields = plan + (first + offsets) * _FIELDS
        tl.store(fields + _SEQUENCE, sequence, mask)
        tl.store(fields + _OFFSET, offsets, mask)
        tl.store(fields + _SOURCE, source, mask)
        tl.store(fields + _TARGET, tl.where(entries != successors, entries, -1), mask)


@routine
def _own_channels(
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEYS_PADDED: tl.constexpr,
    GROUP_PADDED: tl.constexpr,
    VALUES_PADDED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Of this program's key head, with their masks.

    The query's and the key's are [2, KEYS_PADDED], and the values' [GROUP_PADDED, VALUES_PADDED].
    """
    key_head, key_columns = tl.program_id(1), tl.arange(0, KEYS_PADDED)[None, :]
    qk = (tl.arange(0, 2)[:, None] * KEY_HEADS + key_head) * KEY_SIZE + key_columns
    members, columns = tl.arange(0, GROUP_PADDED)[:, None], tl.arange(0, VALUES_PADDED)[None, :]
    values = 2 * KEY_HEADS * KEY_SIZE + (key_head * GROUP + members) * VALUE_SIZE + columns
    return qk, key_columns < KEY_SIZE, values, (members < GROUP) & (columns < VALUE_SIZE)


@routine
def _convolve_channels(
    row: tl.tensor,
    stride: int,
    conv: tl.tensor,
    state: tl.tensor,
    earlier: tl.tensor,
    has_state: tl.tensor,
    offset: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
    CHANNELS: tl.constexpr,
    CONV_WIDTH: tl.constexpr,
) -> tl.tensor:
    """With SiLU. A sequence's first token also copies its `state` to `earlier`."""
    total = tl.zeros(channels.shape, tl.float32)
    taps = ()
    for tap in tl.static_range(CONV_WIDTH):
        back = CONV_WIDTH - 1 - tap
        is_new = back <= offset
        source = tl.where(is_new, row - back * stride, state + (tap + offset) * CHANNELS)
        taps += (tl.load(source + channels, mask & (is_new | has_state), 0.0),)  # type: ignore[assignment]
        total += taps[tap].to(tl.float32) * tl.load(conv + tap * CHANNELS + channels, mask, 0.0)
    for tap in tl.static_range(CONV_WIDTH - 1):  # After all loads, so that those overlap.
        tl.store(earlier + tap * CHANNELS + channels, taps[tap], mask & (offset == 0))
    return times_sigmoid(total, total)


@routine
def _softplus(x: tl.tensor) -> tl.tensor:
    """A series where adding 1 would round away the slow decays."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small / 3))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small))


@kernel(varying=("query_starts", "sequences"))
def _convolve(
    inputs: tl.tensor,
    stride: int,
    conv_inputs: tl.tensor,
    earlier: tl.tensor,
    conv: tl.tensor,
    decay_rates: tl.tensor,
    decay_biases: tl.tensor,
    mixed: tl.tensor,
    gates: tl.tensor,
    plan: tl.tensor,
    query_starts: tl.tensor,
    sequences: int,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CONV_WIDTH: tl.constexpr,
    KEYS_PADDED: tl.constexpr,
    GROUP_PADDED: tl.constexpr,
    VALUES_PADDED: tl.constexpr,
) -> None:
    """One token in one key head, and in the value heads that share it.

    conv_inputs: [states, CONV_WIDTH - 1, channels]
    earlier: [sequences, CONV_WIDTH - 1, channels], for a copy of each sequence's `conv_inputs`
    mixed: float32 [tokens, channels], for the queries, keys and values
    gates: float32 [tokens, value_heads, 2], for the write gates and the decays
    """
    VALUE_HEADS: tl.constexpr = KEY_HEADS * GROUP
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + VALUE_HEADS * VALUE_SIZE
    STATE_SIZE: tl.constexpr = (CONV_WIDTH - 1) * CHANNELS
    token = tl.program_id(0).to(tl.int64)
    if token >= tl.load(query_starts + sequences):
        return
    fields, row = plan + token * _FIELDS, inputs + token * stride
    offset, source = tl.load(fields + _OFFSET), tl.load(fields + _SOURCE)
    state = conv_inputs + source.to(tl.int64) * STATE_SIZE
    copy = earlier + tl.load(fields + _SEQUENCE).to(tl.int64) * STATE_SIZE
    qk_ids, qk_mask, value_ids, value_mask = _own_channels(
        KEY_HEADS, GROUP, KEY_SIZE, VALUE_SIZE, KEYS_PADDED, GROUP_PADDED, VALUES_PADDED
    )

    members = tl.arange(0, GROUP_PADDED)
    heads, head_mask = tl.program_id(1) * GROUP + members, members < GROUP
    gate_inputs = row + CHANNELS + VALUE_HEADS * VALUE_SIZE + heads
    write = tl.load(gate_inputs, head_mask, 0.0).to(tl.float32)
    decay = tl.load(gate_inputs + VALUE_HEADS, head_mask, 0.0).to(tl.float32)
    decay = _softplus(decay + tl.load(decay_biases + heads, head_mask, 0.0))
    decay = tl.exp(-tl.load(decay_rates + heads, head_mask, 0.0) * decay)

    qk = _convolve_channels(
        row, stride, conv, state, copy, source >= 0, offset, qk_ids, qk_mask, CHANNELS, CONV_WIDTH
    )
    values = _convolve_channels(
        row=row,
        stride=stride,
        conv=conv,
        state=state,
        earlier=copy,
        has_state=source >= 0,
        offset=offset,
        channels=value_ids,
        mask=value_mask,
        CHANNELS=CHANNELS,
        CONV_WIDTH=CONV_WIDTH,
    )
    qk *= tl.rsqrt(tl.sum(qk * qk, 1) + _L2_NORM_EPS)[:, None]
    qk *= tl.where(tl.arange(0, 2) == 0, KEY_SIZE**-0.5, 1.0)[:, None]
    tl.store(mixed + token * CHANNELS + qk_ids, qk, qk_mask)
    tl.store(mixed + token * CHANNELS + value_ids, values, value_mask)
    tl.store(gates + (token * VALUE_HEADS + heads) * 2, times_sigmoid(1.0, write), head_mask)
    tl.store(gates + (token * VALUE_HEADS + heads) * 2 + 1, decay, head_mask)


@kernel(varying=("query_starts", "sequences"))
def _delta_rule(
    matrices: tl.tensor,
    mixed: tl.tensor,
    gates: tl.tensor,
    plan: tl.tensor,
    query_starts: tl.tensor,
    sequences: int,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEYS_PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """`ROWS` values of one head, through whole sequences. The outputs replace them in `mixed`.

    No other program touches those rows of the sequence's states, so it can update them in place.

    matrices: float32 [states, value_heads, VALUE_SIZE, KEY_SIZE]
    """
    VALUE_HEADS: tl.constexpr = KEY_HEADS * GROUP
    KEYS_WIDTH: tl.constexpr = KEY_HEADS * KEY_SIZE
    CHANNELS: tl.constexpr = 2 * KEYS_WIDTH + VALUE_HEADS * VALUE_SIZE
    STATE_SIZE: tl.constexpr = VALUE_HEADS * VALUE_SIZE * KEY_SIZE
    SLICES: tl.constexpr = (VALUE_SIZE + ROWS - 1) // ROWS
    head = tl.program_id(0) // SLICES
    rows = tl.program_id(0) % SLICES * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, KEYS_PADDED)[None, :]
    row_mask = (rows < VALUE_SIZE) | (VALUE_SIZE % ROWS == 0)
    column_mask = columns < KEY_SIZE
    own_state = matrices + (head * VALUE_SIZE + rows) * KEY_SIZE + columns
    query_ids = head // GROUP * KEY_SIZE + columns
    value_ids = 2 * KEYS_WIDTH + head * VALUE_SIZE + rows

    for sequence in range(tl.program_id(1), sequences, tl.num_programs(1)):
        first, stop = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
        if first < stop:
            source = tl.load(plan + first * _FIELDS + _SOURCE).to(tl.int64)
            state_mask = row_mask & column_mask
            matrix = tl.load(own_state + source * STATE_SIZE, state_mask & (source >= 0), 0.0)
            upcoming = _load_token(
                mixed + first.to(tl.int64) * CHANNELS,
                gates + (first * VALUE_HEADS + head) * 2,
                plan + first * _FIELDS,
                query_ids,
                value_ids,
                column_mask,
                row_mask,
                KEYS_WIDTH,
            )
            for token in range(first, stop):
                query, key, value, write, decay, target = upcoming
                # One token ahead, since the next turn could otherwise only wait for its loads.
                ahead = tl.minimum(token + 1, stop - 1)
                upcoming = _load_token(
                    mixed + ahead.to(tl.int64) * CHANNELS,
                    gates + (ahead * VALUE_HEADS + head) * 2,
                    plan + ahead * _FIELDS,
                    query_ids,
                    value_ids,
                    column_mask,
                    row_mask,
                    KEYS_WIDTH,
                )
                matrix *= decay
                delta = (value - tl.sum(matrix * key, 1)[:, None]) * write
                matrix = tl.fma(tl.broadcast_to(delta, ROWS, KEYS_PADDED), key, matrix)
                out = tl.sum(matrix * query, 1)[:, None]
                tl.store(mixed + tl.cast(token, tl.int64) * CHANNELS + value_ids, out, row_mask)
                if target >= 0:
                    tl.store(own_state + target.to(tl.int64) * STATE_SIZE, matrix, state_mask)


@routine
def _load_token(
    row: tl.tensor,
    gates: tl.tensor,
    fields: tl.tensor,
    query_ids: tl.tensor,
    value_ids: tl.tensor,
    query_mask: tl.tensor,
    value_mask: tl.tensor,
    KEYS_WIDTH: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Its query, key, value, write gate, decay and target."""
    query = tl.load(row + query_ids, query_mask, 0.0)
    key = tl.load(row + KEYS_WIDTH + query_ids, query_mask, 0.0)
    value = tl.load(row + value_ids, value_mask, 0.0)
    return query, key, value, tl.load(gates), tl.load(gates + 1), tl.load(fields + _TARGET)


@kernel(varying=("query_starts", "sequences"))
def _gated_norm(
    inputs: tl.tensor,
    stride: int,
    conv_inputs: tl.tensor,
    earlier: tl.tensor,
    mixed: tl.tensor,
    norm: tl.tensor,
    eps: float,
    out: tl.tensor,
    plan: tl.tensor,
    query_starts: tl.tensor,
    sequences: int,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CONV_WIDTH: tl.constexpr,
    KEYS_PADDED: tl.constexpr,
    GROUP_PADDED: tl.constexpr,
    VALUES_PADDED: tl.constexpr,
) -> None:
    """One token in one key head's value heads. If it has a target, also its conv inputs.

    Those of earlier steps come from `earlier`, since another token may be overwriting their state.
    """
    OUTPUT_WIDTH: tl.constexpr = KEY_HEADS * GROUP * VALUE_SIZE
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + OUTPUT_WIDTH
    STATE_SIZE: tl.constexpr = (CONV_WIDTH - 1) * CHANNELS
    token = tl.program_id(0).to(tl.int64)
    qk_ids, qk_mask, value_ids, value_mask = _own_channels(
        KEY_HEADS, GROUP, KEY_SIZE, VALUE_SIZE, KEYS_PADDED, GROUP_PADDED, VALUES_PADDED
    )
    targets = out + token * OUTPUT_WIDTH + (value_ids - 2 * KEY_HEADS * KEY_SIZE)
    if token >= tl.load(query_starts + sequences):
        tl.store(targets, 0.0, value_mask)
        return

    fields, row = plan + token * _FIELDS, inputs + token * stride
    offset, target = tl.load(fields + _OFFSET), tl.load(fields + _TARGET)
    copy = earlier + tl.load(fields + _SEQUENCE).to(tl.int64) * STATE_SIZE
    columns = tl.arange(0, VALUES_PADDED)[None, :]
    weights = tl.load(norm + columns, columns < VALUE_SIZE, 0.0)
    gate = tl.load(row + OUTPUT_WIDTH + value_ids, value_mask, 0.0).to(tl.float32)
    values = tl.load(mixed + token * CHANNELS + value_ids, value_mask, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1) / VALUE_SIZE + eps)[:, None]
    result = values * weights * times_sigmoid(gate, gate)
    tl.store(targets, result.to(out.dtype.element_ty), value_mask)

    if target >= 0:
        state = conv_inputs + target.to(tl.int64) * STATE_SIZE
        for index in tl.static_range(CONV_WIDTH - 1):
            back = CONV_WIDTH - 2 - index
            older = copy + (index + 1 + offset) * CHANNELS
            source = tl.where(back <= offset, row - back * stride, older)
            qk = tl.load(source + qk_ids, qk_mask)
            kept = tl.load(source + value_ids, value_mask)
            tl.store(state + index * CHANNELS + qk_ids, qk, qk_mask)
            tl.store(state + index * CHANNELS + value_ids, kept, value_mask)
