"""From the config.json of BERT, RoBERTa or XLM-RoBERTa to a `ModelShape`."""

from typing import Any

from tailrace.config.families import Architecture
from tailrace.config.quantization.methods import settings_in
from tailrace.errors import StartupError
from tailrace_workers.protocol.model_shape import DenseSpec, EncoderSpec, ModelShape

MODEL_TYPES = ("bert", "roberta", "xlm-roberta")

_RENAMES = (
    ("^bert.", "^"),
    ("^roberta.", "^"),
    ("^encoder.layer.", "^model.layers."),
    (".gamma", ".weight"),
    (".beta", ".bias"),
)
_ONLY_VALUES = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}
_HEADS = ("Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification")


def read(model: str, raw: dict[str, Any]) -> Architecture:
    def size(key: str, default: int | None = None, least: int = 1) -> int:
        if type(value := raw.get(key, default)) is not int or value < least:
            raise StartupError(f"in the config.json of {model}, {key} must be a positive integer")
        return value

    for key, only in _ONLY_VALUES.items():
        if raw.get(key) not in (None, only):
            raise StartupError(f"{model} has {key} set to {raw[key]!r}, which is not supported")
    if (named := raw.get("architectures")) and not str(named[0]).endswith(_HEADS):
        raise StartupError(f"{model} has the unsupported architecture {named}")
    if settings_in(raw) is not None:
        raise StartupError(f"{model} is a quantised encoder, which is not supported")
    if size("hidden_size") % size("num_attention_heads"):
        raise StartupError(f"in the config.json of {model}, the heads do not divide hidden_size")
    if not isinstance(eps := raw.get("layer_norm_eps", 1e-12), int | float):
        raise StartupError(f"in the config.json of {model}, layer_norm_eps must be a number")
    spec = EncoderSpec(
        layers=size("num_hidden_layers"),
        heads=size("num_attention_heads"),
        units=size("intermediate_size"),
        positions=size("max_position_embeddings", 512),
        first_position=0 if raw["model_type"] == "bert" else size("pad_token_id", 1, least=0) + 1,
        segments=size("type_vocab_size", 2),
        eps=eps,
    )
    shape = ModelShape(
        model_type=raw["model_type"],
        vocab_size=size("vocab_size"),
        hidden_size=size("hidden_size"),
        decoder_layers=(),
        rms_norm_eps=eps,
        tied_embeddings=False,
        renames=_RENAMES,
        encoder=spec,
    )
    return Architecture(shape, spec.positions - spec.first_position, eos_token_id=None)


def scoring_head(shape: ModelShape) -> tuple[DenseSpec, ...]:
    is_bert = shape.model_type == "bert"
    first = "pooler.dense" if is_bert else "classifier.dense"
    second = "classifier" if is_bert else "classifier.out_proj"
    return DenseSpec(first, shape.hidden_size, bias=True, tanh=True), DenseSpec(
        second, 1, bias=True
    )
