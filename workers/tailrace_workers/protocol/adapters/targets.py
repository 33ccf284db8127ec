"""The linear layers of a model that an adapter may change, with their sizes."""

from collections.abc import Iterator
from typing import NamedTuple

from tailrace_workers.protocol.model_shape import (
    AttentionSpec,
    DecoderLayerSpec,
    DeltaNetSpec,
    ModelShape,
    Projection,
)


class Target(NamedTuple):
    """As a checkpoint stores it: whole, and fused if the family fuses it."""

    outputs: int
    inputs: int


def adapter_targets(shape: ModelShape) -> dict[str, Target]:
    """By the engine's name of each module."""
    targets = {
        f"model.layers.{index}.{name}": target
        for index, layer in enumerate(shape.decoder_layers)
        for name, target in _of_layer(shape, layer)
    }
    if per_layer := shape.per_layer_embeddings:
        outputs = len(shape.layers) * per_layer.size
        targets["model.per_layer_model_projection"] = Target(outputs, shape.hidden_size)
    return targets


def _of_layer(shape: ModelShape, layer: DecoderLayerSpec) -> Iterator[tuple[str, Target]]:
    hidden_size, mixer = shape.hidden_size, layer.mixer

    def from_hidden(module: str, projection: Projection, outputs: int) -> tuple[str, Target]:
        fused_outputs = sum(projection.parts) * projection.repeats
        return f"{module}.{projection.name}", Target(fused_outputs or outputs, hidden_size)

    if isinstance(mixer, AttentionSpec):
        yield from (from_hidden("self_attn", *each) for each in _attention_inputs(mixer))
        yield "self_attn.o_proj", Target(hidden_size, mixer.query_heads * mixer.head_size)
    else:
        yield from (from_hidden("linear_attn", *each) for each in _delta_net_inputs(mixer))
        yield "linear_attn.out_proj", Target(hidden_size, mixer.value_heads * mixer.value_size)
    if mlp := layer.mlp:
        yield from_hidden(mlp.module, mlp.gate, mlp.units)
        yield from_hidden(mlp.module, mlp.up, mlp.units)
        yield f"{mlp.module}.down_proj", Target(hidden_size, mlp.units)
        if mlp.output_gate:
            yield mlp.output_gate, Target(1, hidden_size)
    if per_layer := shape.per_layer_embeddings:
        yield "per_layer_input_gate", Target(per_layer.size, hidden_size)
        yield "per_layer_projection", Target(hidden_size, per_layer.size)


def _attention_inputs(spec: AttentionSpec) -> Iterator[tuple[Projection, int]]:
    queries, keys = spec.query_heads * spec.head_size, spec.kv_heads * spec.head_size
    yield spec.query, queries
    if spec.output_gate:
        yield spec.output_gate, queries
    if spec.kv_source is None:
        yield spec.key, keys
        yield spec.value, keys


def _delta_net_inputs(spec: DeltaNetSpec) -> Iterator[tuple[Projection, int]]:
    heads = spec.value_heads
    keys, values = spec.key_heads * spec.key_size, heads * spec.value_size
    return zip(spec.projections, (keys, keys, values, values, heads, heads), strict=True)
