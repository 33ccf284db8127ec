"""Widens a tile of a weight in registers, from the panels that `packing.py` describes.

No conversion is needed. A code's bits are placed in those of a 16-bit float, the carrier, and a
subtraction or a product then gives its value. The reshapes only rename a thread's registers.
"""

import triton.language as tl

from tailrace_kernels.gpu.compiler import routine

_BOTH_HALVES = tl.constexpr(0x10001)
_CHUNK_WORDS = tl.constexpr(128)


@routine
def load_tile(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    panels: tl.tensor,
    start: tl.tensor,
    inputs: int,
    DTYPE: tl.constexpr,
    ENCODING: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """[16 * len(panels), BLOCK_K] from the input `start` on, without the rows' scales.

    `panels` are int64, and counted through all experts. Past the last input, weights are finite.
    """
    CARRIER: tl.constexpr = DTYPE if DTYPE.is_bf16() and ENCODING != "int8" else tl.float16
    tile = _load_codes(codes, panels, start, inputs, CARRIER, ENCODING, RUN, BLOCK_K)
    if ENCODING == "int4" or ENCODING == "int8":
        if zeros is None:
            tile -= (128.0 if CARRIER.is_bf16() else 1024.0) + (8 if ENCODING == "int4" else 128)
        else:
            tile -= _load_by_group(zeros, panels, start, inputs, CARRIER, GROUP, BLOCK_K)
    tile = tile.to(DTYPE)
    BIAS: tl.constexpr = 127 if CARRIER.is_bf16() else 15
    if ENCODING == "nvfp4":
        tile *= _load_byte_scales(scales, panels, start, inputs, CARRIER, BIAS, BLOCK_K).to(DTYPE)
    elif GROUP:  # These scales also make up for the bias of a float's exponent.
        tile *= _load_by_group(scales, panels, start, inputs, DTYPE, GROUP, BLOCK_K)
    elif ENCODING == "fp8" or ENCODING == "fp4":
        tile *= 2.0 ** (BIAS - (7 if ENCODING == "fp8" else 1))
    return tile


@routine
def _load_codes(
    codes: tl.tensor,
    panels: tl.tensor,
    start: tl.tensor,
    inputs: int,
    CARRIER: tl.constexpr,
    ENCODING: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    PANELS: tl.constexpr = panels.shape[0]
    PER_WORD: tl.constexpr = 4 if ENCODING == "int8" or ENCODING == "fp8" else 8
    CHUNK: tl.constexpr = 8 * PER_WORD
    panel_words = tl.cdiv(inputs, CHUNK) * _CHUNK_WORDS
    ids = start // CHUNK * _CHUNK_WORDS + tl.arange(0, BLOCK_K // CHUNK * _CHUNK_WORDS)[None, :]
    words = tl.load(codes + panels[:, None] * panel_words + ids, ids < panel_words, 0)
    first, second = _place(words, 0, ENCODING, CARRIER), _place(words, 1, ENCODING, CARRIER)
    if PER_WORD == 8:
        first = tl.join(first, _place(words, 2, ENCODING, CARRIER))
        second = tl.join(second, _place(words, 3, ENCODING, CARRIER))
    values = _halves(tl.join(first, second), CARRIER)
    # Of [panel, chunk, row, thread, word of the row, row's half, run, input of the run]:
    values = values.reshape(PANELS, BLOCK_K // CHUNK, 8, 4, 2, 2, PER_WORD // RUN, RUN)
    return values.permute(0, 5, 2, 1, 4, 6, 3, 7).reshape(16 * PANELS, BLOCK_K)


@routine
def _place(
    words: tl.tensor, INDEX: tl.constexpr, ENCODING: tl.constexpr, CARRIER: tl.constexpr
) -> tl.tensor:
    """One code from each half of a word, as the bits of two carriers."""
    BITS: tl.constexpr = 8 if ENCODING == "int8" or ENCODING == "fp8" else 4
    words = words.to(tl.uint32, bitcast=True)
    if ENCODING == "int4" or ENCODING == "int8":
        # In the mantissa of 128, or of 1,024, whose last bit is worth 1.
        BASE: tl.constexpr = 0x4300 if CARRIER.is_bf16() else 0x6400
        bits = (words >> BITS * INDEX) & (2**BITS - 1) * _BOTH_HALVES | BASE * _BOTH_HALVES
    else:
        # At the low end of the wider exponent, so that subnormals stay right.
        SHIFT: tl.constexpr = (8 if CARRIER.is_bf16() else 5) - BITS // 2
        MAGNITUDE: tl.constexpr = (2 ** (BITS - 1) - 1) << (16 - BITS - SHIFT)
        top = words << (16 - BITS * (INDEX + 1))
        bits = top & 0x8000 * _BOTH_HALVES | (top >> SHIFT) & MAGNITUDE * _BOTH_HALVES
    return bits


@routine
def _halves(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """On a new last axis, the low one first."""
    return tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16)).to(DTYPE, bitcast=True)


@routine
def _load_by_group(
    words: tl.tensor,
    panels: tl.tensor,
    start: tl.tensor,
    inputs: int,
    DTYPE: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """The scale, or the zero, of each weight of the tile."""
    # A span is a power of two of inputs that cannot straddle two groups.
    SPAN: tl.constexpr = min(GROUP & -GROUP, BLOCK_K) if GROUP else BLOCK_K
    firsts = start + tl.arange(0, BLOCK_K // SPAN)[None, :, None] * SPAN
    if GROUP:
        groups = panels[:, None, None] * (inputs // GROUP) + firsts // GROUP
    else:
        groups = panels[:, None, None]
    WORDS: tl.constexpr = DTYPE.primitive_bitwidth // 2
    loaded = tl.load(
        words + groups * WORDS + tl.arange(0, WORDS)[None, None, :], firsts < inputs, 0
    )
    if DTYPE.is_fp32():
        values = loaded.to(DTYPE, bitcast=True).reshape(panels.shape[0], BLOCK_K // SPAN, 8, 2)
    else:
        values = _halves(loaded, DTYPE)
    return _spread(values, SPAN)


@routine
def _load_byte_scales(
    words: tl.tensor,
    panels: tl.tensor,
    start: tl.tensor,
    inputs: int,
    CARRIER: tl.constexpr,
    BIAS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """NVFP4's, over 2^8, and times what makes up for the bias of the codes' exponent."""
    pairs, count = start // 32 + tl.arange(0, BLOCK_K // 32)[None, :, None], tl.cdiv(inputs, 32)
    sources = words + (panels[:, None, None] * count + pairs) * 8 + tl.arange(0, 8)[None, None, :]
    loaded = tl.load(sources, pairs < count, 0)
    placed = tl.join(_place(loaded, 0, "fp8", CARRIER), _place(loaded, 1, "fp8", CARRIER))
    values = _halves(placed, CARRIER).permute(0, 1, 3, 2, 4)
    values = values.reshape(panels.shape[0], BLOCK_K // 16, 8, 2)
    return _spread(values * 2.0 ** (BIAS - 7) * 2.0 ** (BIAS - 1 - 8), 16)


@routine
def _spread(values: tl.tensor, SPAN: tl.constexpr) -> tl.tensor:
    """[panels, spans, 8, 2] -> [16 * panels, spans * SPAN]"""
    ROWS: tl.constexpr = 16 * values.shape[0]
    SPANS: tl.constexpr = values.shape[1]
    by_row = values.permute(0, 3, 2, 1).reshape(ROWS, SPANS, 1)
    return tl.broadcast_to(by_row, ROWS, SPANS, SPAN).reshape(ROWS, SPANS * SPAN)
