"""What a family says of a checkpoint: the specs of its layers, from which the model is built."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tailrace_workers.protocol.quantization import Quantization

_TEXT_MODEL = re.compile(r"^(model\.)?language_model\.(model\.)?")


@dataclass(frozen=True)
class RopeScaling:
    """Divides RoPE's low frequencies by `factor`."""

    kind: Literal["linear", "llama3", "yarn", "longrope"]
    factor: float
    original_length: int
    low_rotations: float = 0.0
    """Frequencies with fewer rotations in `original_length` positions are scaled in full."""
    high_rotations: float = 0.0
    """Those with more are not scaled, and those between are blended. `linear` scales all."""
    attention_factor: float = 1.0
    truncate: bool = True
    """Whether YaRN's blend begins and ends at whole indices."""
    pair_factors: tuple[float, ...] = ()
    """LongRoPE divides each frequency by its own factor instead."""


@dataclass(frozen=True)
class QueryScaling:
    """Multiplies queries by `1 + beta * log(1 + position // period)`."""

    beta: float
    period: int


@dataclass(frozen=True)
class RopeSpec:
    theta: float
    rotary_size: int
    """So many leading elements of a head are rotated."""
    scaling: RopeScaling | None = None
    rotated_pairs: int | None = None
    """If given, the slower pairs after so many have a frequency of 0."""
    query_scaling: QueryScaling | None = None


@dataclass(frozen=True)
class Projection:
    """A linear layer's name in its module. `fused` describes those that share one tensor."""

    name: str
    parts: tuple[int, ...] = ()
    part: int = 0
    repeats: int = 1

    @classmethod
    def fused(cls, name: str, *parts: int, repeats: int = 1) -> tuple["Projection", ...]:
        """The tensor has so many rows of each projection in turn, and all that `repeats` times."""
        return tuple(cls(name, parts, part, repeats) for part in range(len(parts)))


@dataclass(frozen=True)
class AttentionSpec:
    """The module `self_attn`."""

    query_heads: int
    kv_heads: int
    head_size: int
    rope: RopeSpec
    window: int | None = None
    """A query sees this many positions, its own included."""
    scale: float | None = None
    """Of the scores. By default, one over the root of `head_size`."""
    kv_source: int | None = None
    """An earlier layer, whose keys and values this one reads in place of having its own."""
    query: Projection = Projection("q_proj")
    key: Projection = Projection("k_proj")
    value: Projection = Projection("v_proj")
    output_gate: Projection | None = None
    """Its sigmoid multiplies the input of `o_proj`."""
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    """An RMS norm of each query and key head, before RoPE."""
    value_norm: bool = False
    """With `qk_norm`, one of each value head too, which has no weight."""
    sinks: bool = False


@dataclass(frozen=True)
class DeltaNetSpec:
    """The module `linear_attn`: gated DeltaNet, with a state of a fixed size in place of KV."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_width: int
    projections: tuple[Projection, ...] = ()
    """Of the queries, keys, values, output gates, write gates and decays."""


LayerSpec = AttentionSpec | DeltaNetSpec
"""The part of a layer that remembers earlier tokens, which is all that the cache needs to know."""


@dataclass(frozen=True)
class ActivationSpec:
    """As the kernels' `Activation`."""

    kind: Literal["silu", "gelu_tanh", "clamped_silu"]
    alpha: float = 0.0
    limit: float = 0.0


@dataclass(frozen=True)
class MlpSpec:
    units: int
    activation: ActivationSpec
    module: str = "mlp"
    gate: Projection = Projection("gate_proj")
    up: Projection = Projection("up_proj")
    bias: bool = False
    output_gate: str | None = None
    """Beside experts: the layer's module with one output, whose sigmoid scales the MLP's."""


@dataclass(frozen=True)
class ExpertsSpec:
    """The modules `mlp.gate` and `mlp.experts`. The kernels' `Routing` explains the choice.

    Experts may be stored apart, like MLPs, or stacked in `gate_up_proj` and `down_proj`.
    """

    count: int
    top_k: int
    units: int
    activation: ActivationSpec
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    groups: int = 1
    top_groups: int = 1
    choice_bias: str | None = None
    """The router's tensor that is added to the scores for the choice alone."""
    scale: float = 1.0
    expert_scales: str | None = None
    """The router's tensor with a further scale for each expert."""
    bias: bool = False
    """In the router and in the stacked experts."""
    interleaved: bool = False
    """The stacked matrices are [inputs, outputs], and gates alternate with values."""


@dataclass(frozen=True)
class BranchNorms:
    """For an MLP and experts that are normed apart. The router and experts norm the residual."""

    after_mlp: str
    before_experts: str
    after_experts: str
    router_weight: str
    """The tensor that weighs the router's input, once that has unit length."""


@dataclass(frozen=True)
class LayerNorms:
    """The names of a layer's RMS norms. Those after a module come before the residual's sum."""

    before_attention: str = "input_layernorm"
    after_attention: str | None = None
    before_mlp: str = "post_attention_layernorm"
    after_mlp: str | None = None
    branches: BranchNorms | None = None


@dataclass(frozen=True)
class DecoderLayerSpec:
    """Attention or DeltaNet, and then an MLP, experts, or the sum of both."""

    attention: AttentionSpec | None = None
    delta_net: DeltaNetSpec | None = None
    mlp: MlpSpec | None = None
    experts: ExpertsSpec | None = None
    norms: LayerNorms = LayerNorms()
    update_scale: float = 1.0
    """Of all that is added to the residual."""
    output_scale: str | None = None
    """The layer's tensor with one number, by which it finally multiplies the residual."""

    @property
    def mixer(self) -> LayerSpec:
        mixer = self.attention or self.delta_net
        assert mixer, "a layer needs attention or DeltaNet"
        return mixer

    @property
    def active_units(self) -> int:
        """Those that one token uses."""
        routed = self.experts.top_k * self.experts.units if self.experts else 0
        return routed + (self.mlp.units if self.mlp else 0)


@dataclass(frozen=True)
class PerLayerEmbeddings:
    """Each layer ends by adding a gated projection of its own embedding of the token."""

    vocab_size: int
    size: int
    activation: ActivationSpec


@dataclass(frozen=True)
class EncoderSpec:
    """BERT's layers, which see a whole input at once and have a layer norm after each sum."""

    layers: int
    heads: int
    units: int
    positions: int
    first_position: int
    segments: int
    eps: float


@dataclass(frozen=True)
class DenseSpec:
    """A linear layer after the pooling."""

    module: str
    outputs: int
    bias: bool
    tanh: bool = False
    file: str | None = None
    """Where sentence-transformers keeps it, if it is not among the model's weights."""


@dataclass(frozen=True)
class PoolingSpec:
    """How an input's hidden states become one vector: an embedding, or a score."""

    kind: Literal["CLS", "MEAN", "MAX", "LAST"]
    head: tuple[DenseSpec, ...] = ()
    is_score: bool = False
    has_activation: bool = True
    """By default, an embedding is normalised, and a score goes through a sigmoid."""
    lowercases: bool = False


@dataclass(frozen=True)
class ModelShape:
    """All that a family says of a checkpoint, from which the engine builds the model."""

    model_type: str
    """Of a multimodal checkpoint, that of its text model."""
    vocab_size: int
    hidden_size: int
    decoder_layers: tuple[DecoderLayerSpec, ...]
    rms_norm_eps: float
    tied_embeddings: bool
    norm_offset: float = 0.0
    """Added to the stored weights of the norms, except for DeltaNet's."""
    embedding_scale: float = 1.0
    logits_scale: float = 1.0
    logits_soft_cap: float | None = None
    overflows_float16: bool = False
    """With trained weights, the residual outgrows float16's range."""
    per_layer_embeddings: PerLayerEmbeddings | None = None
    renames: tuple[tuple[str, str], ...] = ()
    """Parts of stored tensors' names, and what the engine calls them. They apply in order.

    `^` is the start of a name.
    """
    quantization: Quantization | None = None
    skipped_inputs: tuple[str, ...] = ()
    """Such as "images": what a multimodal checkpoint has an encoder for, which is not loaded."""
    encoder: EncoderSpec | None = None
    """In place of `decoder_layers`."""
    pooling: PoolingSpec | None = None
    """In place of the output head."""

    @property
    def pooled_size(self) -> int:
        return (
            self.pooling.head[-1].outputs
            if self.pooling and self.pooling.head
            else self.hidden_size
        )

    @property
    def layers(self) -> tuple[LayerSpec, ...]:
        return tuple(layer.mixer for layer in self.decoder_layers)

    @property
    def has_experts(self) -> bool:
        return any(layer.experts for layer in self.decoder_layers)

    @property
    def fewest_heads(self) -> int:
        """In any layer, of those that tensor parallelism divides."""
        return min(
            layer.query_heads if isinstance(layer, AttentionSpec) else layer.value_heads
            for layer in self.layers
        )

    @property
    def intermediate_size(self) -> int:
        """The units of MLPs and experts that a token uses in an average layer."""
        return sum(layer.active_units for layer in self.decoder_layers) // len(self.decoder_layers)

    @property
    def stage_starts(self) -> list[int]:
        """The layers at which a pipeline stage can begin: none parts a layer from its KV source."""
        tied_to_previous = {
            between
            for index, layer in enumerate(self.layers)
            if isinstance(layer, AttentionSpec) and layer.kv_source is not None
            for between in range(layer.kv_source + 1, index + 1)
        }
        return [index for index in range(len(self.layers)) if index not in tied_to_previous]


def engine_name(stored: str, renames: Sequence[tuple[str, str]]) -> str:
    """A tensor's name here. Multimodal checkpoints nest the text model in several ways."""
    name = "^" + _TEXT_MODEL.sub("model.", stored).replace("model.lm_head.", "lm_head.")
    for old, new in renames:
        name = name.replace(old, new)
    return name.removeprefix("^")
