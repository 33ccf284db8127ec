"""Whether a checkpoint generates or pools, and how it pools, by sentence-transformers' files."""

import dataclasses
import json
import re
from pathlib import PurePosixPath
from typing import Any, Literal

from tailrace.config import encoders, families
from tailrace.config.engine_args import AsyncEngineArgs
from tailrace.config.families import Architecture
from tailrace.config.model_files import read_json
from tailrace.errors import StartupError
from tailrace_workers.protocol.checkpoint_files import fetch_optional
from tailrace_workers.protocol.model_shape import DenseSpec, ModelShape, PoolingSpec

_Kind = Literal["CLS", "MEAN", "MAX", "LAST"]
_KINDS: dict[str, _Kind] = {
    "cls": "CLS",
    "cls_token": "CLS",
    "mean": "MEAN",
    "mean_tokens": "MEAN",
    "max": "MAX",
    "max_tokens": "MAX",
    "lasttoken": "LAST",
}
_BARE_DECODER = tuple(
    (f"^{name}", f"^model.{name}") for name in ("embed_tokens.", "layers.", "norm.")
)
_CLASSIFIER = "ForSequenceClassification"
_WITHOUT_OUTPUT_HEAD = re.compile(rf"((?<!Head)(Text)?Model|{_CLASSIFIER})$")


class PoolingFiles:
    def __init__(
        self, args: AsyncEngineArgs, model: str, revision: str | None, config: dict[str, Any]
    ) -> None:
        self._args = args
        self._source = model, revision
        self._config = config
        named = config.get("architectures")
        self._class = str(named[0]) if isinstance(named, list) and named else ""

    def read_architecture(self) -> tuple[Architecture, int]:
        """With the length that the model is meant for, which may be less than it can take."""
        args, config = self._args, self._config
        is_encoder = config.get("model_type") in encoders.MODEL_TYPES
        has_no_output_head = is_encoder or _WITHOUT_OUTPUT_HEAD.search(self._class)
        if args.runner == "generate" and has_no_output_head:
            raise StartupError(f"{args.model} embeds or scores, so runner cannot be generate")
        try:
            modules = [] if args.runner == "generate" else self._modules()
            if not (has_no_output_head or modules or args.runner == "pooling"):
                if args.pooler_config:
                    raise StartupError(
                        f"{args.model} generates; pooler_config needs runner pooling"
                    )
                architecture = families.read(args.model, config, args.max_model_len)
                return architecture, architecture.max_length
            return self._read_pooling_model(is_encoder, modules)
        except (AttributeError, LookupError, OSError, TypeError, ValueError) as error:
            message = f"the sentence-transformers files of {args.model} are not valid: {error!r}"
            raise StartupError(message) from None

    def _read_pooling_model(
        self, is_encoder: bool, modules: list[tuple[str, str]]
    ) -> tuple[Architecture, int]:
        args = self._args
        if is_encoder:
            architecture = encoders.read(args.model, self._config)
        else:
            generating = (
                [_WITHOUT_OUTPUT_HEAD.sub("ForCausalLM", self._class)] if self._class else None
            )
            config = self._config | {"architectures": generating}
            architecture = families.read(args.model, config, args.max_model_len)
        shape, settings = architecture.shape, self._read("sentence_bert_config.json")
        is_classifier = self._class.endswith(_CLASSIFIER)
        spec = self._scoring(shape) if is_classifier else self._embedding(shape, modules)
        spec = dataclasses.replace(spec, lowercases=bool(settings.get("do_lower_case")))
        if given := args.pooler_config:
            activation = (
                spec.has_activation if given.use_activation is None else given.use_activation
            )
            kind = given.pooling_type or spec.kind
            spec = dataclasses.replace(spec, kind=kind, has_activation=activation)
        if not is_encoder and (spec.kind != "LAST" or self._config.get("is_causal") is False):
            raise StartupError(
                f"{args.model} is a decoder with {spec.kind} pooling or without causal attention; "
                "decoders are supported with LAST pooling and causal attention"
            )
        renames = shape.renames if is_encoder else (*_BARE_DECODER, *shape.renames)
        shape = dataclasses.replace(shape, pooling=spec, renames=renames)
        # Newer versions of that library keep the length with the tokenizer.
        length = settings.get("max_seq_length")
        if length is None and is_encoder:
            length = self._read("tokenizer_config.json").get("model_max_length")
        usual = min(int(length or architecture.max_length), architecture.max_length)
        return architecture._replace(shape=shape), usual

    def _scoring(self, shape: ModelShape) -> PoolingSpec:
        config = self._config
        labels = len(config.get("id2label") or ()) or config.get("num_labels", 2)
        if labels != 1:
            raise StartupError(f"{self._args.model} has {labels} labels, and a score needs one")
        function = (
            self._read("config_sentence_transformers.json").get("activation_fn")
            or (config.get("sentence_transformers") or {}).get("activation_fn")
            or config.get("sbert_ce_default_activation_function")
            or "Sigmoid"
        )
        has_sigmoid = self._is(function, "Sigmoid")
        if shape.encoder:
            return PoolingSpec("CLS", encoders.scoring_head(shape), True, has_sigmoid)
        return PoolingSpec("LAST", (DenseSpec("score", 1, bias=False),), True, has_sigmoid)

    def _embedding(self, shape: ModelShape, modules: list[tuple[str, str]]) -> PoolingSpec:
        """Without those files, as vLLM does."""
        kind: _Kind = "CLS" if shape.encoder else "LAST"
        head = []
        for name, folder in modules:
            if name == "Pooling":
                kind = self._kind(self._read(f"{folder}/config.json"))
            elif name == "Dense":
                dense = self._read(f"{folder}/config.json")
                has_tanh = self._is(dense.get("activation_function", "Tanh"), "Tanh")
                outputs, bias = int(dense["out_features"]), bool(dense.get("bias", True))
                head.append(
                    DenseSpec("linear", outputs, bias, has_tanh, f"{folder}/model.safetensors")
                )
            elif name != "Transformer" and (name, folder) != ("Normalize", modules[-1][1]):
                raise StartupError(
                    f"{self._args.model} has a {name} module, which is not supported"
                )
        normalises = not modules or modules[-1][0] == "Normalize"
        return PoolingSpec(kind, tuple(head), has_activation=normalises)

    def _kind(self, config: dict[str, Any]) -> _Kind:
        prefix = "pooling_mode_"
        older = [key.removeprefix(prefix) for key, on in config.items() if prefix in key and on]
        given = config.get("pooling_mode") or older
        modes = [given] if isinstance(given, str) else given
        if len(modes) != 1 or modes[0] not in _KINDS:
            raise StartupError(f"{self._args.model} pools by {modes}, which is not supported")
        return _KINDS[modes[0]]

    def _is(self, function: str, wanted: str) -> bool:
        """A torch class's path, which may also be the identity's."""
        if (name := function.rpartition(".")[2]) not in (wanted, "Identity"):
            raise StartupError(f"{self._args.model} ends in {name}, which is not supported")
        return name == wanted

    def _modules(self) -> list[tuple[str, str]]:
        """The kind and the folder of each."""
        path = fetch_optional(*self._source, "modules.json", is_usual=False)
        listed = json.loads(path.read_bytes()) if path else []
        modules = [(each["type"].rpartition(".")[2], each["path"]) for each in listed]
        if any(PurePosixPath(f).is_absolute() or ".." in f for _, f in modules):
            raise ValueError("a module's path leaves the checkpoint")
        return modules

    def _read(self, name: str) -> dict[str, Any]:
        path = fetch_optional(*self._source, name, is_usual=False)
        return read_json(path) if path else {}


def check_pooling_arguments(args: AsyncEngineArgs, shape: ModelShape) -> None:
    if args.speculative_config:
        raise StartupError(f"{args.model} generates nothing, so it takes no speculative_config")
    if args.chat_template:
        raise StartupError(f"{args.model} reads its inputs as given, so it takes no chat_template")
    not_for_encoders = {
        "tensor_parallel_size": args.tensor_parallel_size > 1,
        "pipeline_parallel_size": args.pipeline_parallel_size > 1,
        "quantization": args.quantization,
        "enable_lora": args.enable_lora,
    }
    for key, is_given in not_for_encoders.items():
        if shape.encoder and is_given:
            raise StartupError(
                f"{args.model} is an encoder, which runs as it is on one rank, without {key}; "
                "for more throughput, raise num_replicas"
            )
