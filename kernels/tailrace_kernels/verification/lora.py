"""LoRA, with several adapters and the base in one batch."""

import torch

from tailrace_kernels.lora import NO_SLOT, LoraLayer, LoraMatrices, LoraShape
from tailrace_kernels.verification.verifier import Verifier, assert_close, exact_copy, shortened


def check_lora(verifier: Verifier, shape: LoraShape, tokens: int = 37, outputs: int = 48) -> None:
    """Each distinct layer, on about `outputs` of each part's outputs."""
    for inputs, widths in dict.fromkeys(shape.layers):
        layer = LoraLayer(inputs, tuple(shortened(width, outputs) for width in widths))
        _check_layer(verifier, shape._replace(layers=(layer,)), tokens)


def _check_layer(verifier: Verifier, shape: LoraShape, tokens: int) -> None:
    ((inputs, widths),) = shape.layers
    ours, reference = verifier.backend.lora(shape), verifier.reference.lora(shape)
    last = shape.slots - 1
    # The first has a low rank, and leaves the first of several parts as it is.
    for slot, rank in {0: min(3, shape.max_rank), last: shape.max_rank}.items():
        parts: list[LoraMatrices | None] = [
            LoraMatrices(
                a=verifier.random_weight(rank, inputs).cpu(),
                b=verifier.random_weight(width, rank).cpu(),
                scale=0.75,
            )
            for width in widths
        ]
        if slot != last and len(parts) > 1:
            parts[0] = None
        ours.load(slot, [parts])
        reference.load(slot, [parts])

    slots = [last] * (tokens // 2) + [0, NO_SLOT, last, NO_SLOT] * tokens
    token_slots = torch.tensor(slots[:tokens], dtype=torch.int32, device=verifier.backend.device)
    rows, base = verifier.random(tokens, inputs), verifier.random(tokens, sum(widths))
    out = base.clone()
    ours.assign(token_slots)
    ours.add_update(0, rows, out)
    if not verifier.use_reference:
        return
    expected = exact_copy(base)
    reference.assign(token_slots)
    reference.add_update(0, rows.float(), expected)
    verifier.compare(out, expected)
    assert_close(out[token_slots == NO_SLOT], base[token_slots == NO_SLOT])

    # Each token moves to another place in its tile, and must keep its bits.
    flipped = base.flip(0)
    ours.assign(token_slots.flip(0))
    ours.add_update(0, rows.flip(0), flipped)
    assert_close(flipped.flip(0), out)
