"""What a model's shape alone says of the kernels that it runs."""

from tailrace_kernels.cache import AttentionShape, DeltaNetShape
from tailrace_kernels.experts import ExpertsShape, Routing
from tailrace_kernels.linear import SILU, LinearShape
from tailrace_kernels.verification.attention import AttentionUse
from tailrace_kernels.verification.delta_net import DeltaNetUse
from tailrace_kernels.verification.encoder import EncoderUse
from tailrace_kernels.verification.model import KernelUses
from tailrace_workers.protocol.model_shape import ModelShape

_SIZE = 16


def before_layers(shape: ModelShape) -> KernelUses:
    """The layers add their own uses as they are built."""
    scales = (
        shape.embedding_scale != 1
        or shape.per_layer_embeddings is not None
        or any(layer.update_scale != 1 or layer.output_scale for layer in shape.decoder_layers)
    )
    soft_caps = bool(shape.logits_soft_cap)
    return KernelUses(
        shape.hidden_size,
        shape.vocab_size,
        scales=scales,
        soft_caps=soft_caps,
        samples=not shape.pooling,
    )


def with_small_layers(shape: ModelShape, layers: range) -> KernelUses:
    """Needs no weights, and has all the model's kernels on a CPU, where sizes compile nothing."""
    uses = before_layers(shape)
    uses.linears.append(LinearShape(_SIZE, _SIZE))
    if shape.encoder:
        uses.encoder = EncoderUse(1, _SIZE, _SIZE)
    for index in layers:
        layer = shape.decoder_layers[index]
        parts = layer.attention, layer.mlp
        if shape.per_layer_embeddings or any(part and part.output_gate for part in parts):
            uses.gates.append((_SIZE, SILU))
        if layer.experts:
            uses.experts.append(ExpertsShape(2, _SIZE, _SIZE, Routing(top_k=1), SILU))
        if layer.attention:
            uses.attention.append(AttentionUse(AttentionShape(1, 1, _SIZE)))
        else:
            uses.delta_nets.append(DeltaNetUse(DeltaNetShape(1, 1, _SIZE, _SIZE, conv_width=2)))
    return uses
