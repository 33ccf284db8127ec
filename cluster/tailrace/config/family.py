"""What a family's file is written with."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tailrace.config.refusals import UnsupportedError, positive_number
from tailrace.config.rope import read_rope
from tailrace_workers.protocol.model_shape import (
    ActivationSpec,
    AttentionSpec,
    DecoderLayerSpec,
    ExpertsSpec,
    MlpSpec,
    ModelShape,
    RopeSpec,
)

_ACTIVATIONS = {
    "silu": ActivationSpec("silu"),
    "swish": ActivationSpec("silu"),
    "gelu_pytorch_tanh": ActivationSpec("gelu_tanh"),
    "gelu_new": ActivationSpec("gelu_tanh"),
}


class ModelConfig:
    """A text model's configuration, as transformers parses it, with its defaults filled in.

    It notes which keys a family reads, so that the others can be refused. The methods that return
    a spec read the keys that most families share, and `traits` are further fields of that spec.
    """

    def __init__(self, parsed: Any, max_model_len: int | None) -> None:
        self._parsed = parsed
        self._max_model_len = max_model_len
        self.read_keys: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.accept(key)
        value = getattr(self._parsed, key, None)
        return default if value is None else value

    def accept(self, *keys: str) -> None:
        """For keys that need no reading, as when transformers has derived others from them."""
        self.read_keys.update(keys, (self._parsed.attribute_map.get(key, key) for key in keys))

    def flag(self, key: str) -> bool:
        return bool(self.get(key))

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < 1:
            raise ValueError(f"{key} must be a positive integer, not {value!r}")
        return value

    def number(self, key: str) -> float:
        return positive_number(key, self.get(key))

    def require(self, key: str, *supported: object) -> None:
        """Refuses any other value of the key, if it has one."""
        if (value := self.get(key)) is not None and value not in supported:
            raise UnsupportedError(f"{key} set to {value!r}")

    def of_layer(self, index: int, *keys: str) -> "ModelConfig":
        """For a family in which `per_layer_config` may give a layer its own values of `keys`."""
        overrides = self._parsed.to_dict().get("per_layer_config") or {}
        if others := {key for each in overrides.values() for key in each} - set(keys):
            raise UnsupportedError(f"{min(others)} in its per_layer_config")
        layer = ModelConfig(self.get("per_layer_config")[index], self._max_model_len)
        layer.read_keys = self.read_keys
        return layer

    def layer_indices(self) -> range:
        return range(self.size("num_hidden_layers"))

    def layer_type(self, index: int, *supported: str) -> str | None:
        """None if the config names no types."""
        kinds = self.get("layer_types")
        if kinds and kinds[index] not in supported:
            raise UnsupportedError(f"layers of the type {kinds[index]!r}")
        return str(kinds[index]) if kinds else None

    def window(self, index: int) -> int | None:
        self.accept("use_sliding_window", "max_window_layers")
        kind = self.layer_type(index, "full_attention", "sliding_attention")
        if self.get("sliding_window") is None or kind == "full_attention":
            return None
        return self.size("sliding_window")

    def head_size(self) -> int:
        return self.size("head_dim", self.size("hidden_size") // self.size("num_attention_heads"))

    def rope(self, layer_type: str | None = None, partial: bool = False) -> RopeSpec:
        """`layer_type` is for families with parameters for each. `partial` allows such RoPE."""
        parameters = self.get("rope_parameters")
        parameters = parameters[layer_type] if layer_type else parameters
        if not partial and parameters.get("partial_rotary_factor") not in (None, 1):
            raise UnsupportedError("a partial_rotary_factor")
        max_positions = self.size("max_position_embeddings")
        return read_rope(parameters, self.head_size(), max_positions, self._max_model_len)

    def activation(self, key: str = "hidden_act") -> ActivationSpec:
        if (name := self.get(key)) not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {name!r}")
        return _ACTIVATIONS[name]

    def attention(self, rope: RopeSpec | None = None, **traits: Any) -> AttentionSpec:
        query_heads, kv_heads = self.size("num_attention_heads"), self.size("num_key_value_heads")
        if query_heads % kv_heads:
            raise UnsupportedError("uneven groups of query heads")
        if self.head_size() % 2:
            raise UnsupportedError("an odd head_dim")
        return AttentionSpec(query_heads, kv_heads, self.head_size(), rope or self.rope(), **traits)

    def attention_biases(self) -> dict[str, Any]:
        """Traits for a family in which `attention_bias` applies to all four projections."""
        return dict.fromkeys(("qkv_bias", "output_bias"), self.flag("attention_bias"))

    def mlp(self, units: int | None = None, **traits: Any) -> MlpSpec:
        return MlpSpec(units or self.size("intermediate_size"), self.activation(), **traits)

    def experts(self, count: str, units: str, **traits: Any) -> ExpertsSpec:
        """`count` and `units` are the keys for those."""
        top_k = self.size("num_experts_per_tok")
        return ExpertsSpec(self.size(count), top_k, self.size(units), self.activation(), **traits)

    def shape(self, layers: Iterable[DecoderLayerSpec], **traits: Any) -> ModelShape:
        return ModelShape(
            model_type=self._parsed.model_type,
            vocab_size=self.size("vocab_size"),
            hidden_size=self.size("hidden_size"),
            decoder_layers=tuple(layers),
            rms_norm_eps=self.number("rms_norm_eps"),
            tied_embeddings=self.flag("tie_word_embeddings"),
            **traits,
        )


class Wrapper(NamedTuple):
    """A multimodal model that has a family's under `text_config`."""

    model_type: str
    architecture: str


@dataclasses.dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    read: Callable[[ModelConfig], ModelShape]
    wrapper: Wrapper | None = None
