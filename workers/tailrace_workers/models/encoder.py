"""BERT and XLM-RoBERTa."""

from typing import NamedTuple

import torch
from torch import Tensor

from tailrace_kernels.backend import Backend, LayerNormWeights, WholeSequences
from tailrace_kernels.linear import Epilogue, Linear, LinearShape
from tailrace_kernels.verification.encoder import EncoderUse
from tailrace_kernels.verification.model import KernelUses
from tailrace_workers.models.weights import Weights
from tailrace_workers.protocol.model_shape import ModelShape


class EncoderInputs(NamedTuple):
    """The first three are int32 [tokens]."""

    token_ids: Tensor
    positions: Tensor
    segments: Tensor
    sequences: WholeSequences


class _Layer(NamedTuple):
    qkv_proj: Linear
    out_proj: Linear
    after_attention: LayerNormWeights
    up_proj: Linear
    down_proj: Linear
    after_mlp: LayerNormWeights


class Encoder:
    def __init__(
        self, shape: ModelShape, backend: Backend, weights: Weights, uses: KernelUses
    ) -> None:
        assert shape.encoder
        spec, hidden = shape.encoder, shape.hidden_size
        self.progress = 0
        self._backend = backend
        self._heads = spec.heads
        uses.encoder = EncoderUse(spec.heads, hidden // spec.heads, spec.units)

        def table(name: str, rows: int) -> Linear:
            return backend.linear(weights.read(f"embeddings.{name}.weight", rows, hidden))

        def linear(modules: list[str], outputs: int, inputs: int) -> Linear:
            weight = torch.cat([weights.read(f"{m}.weight", outputs, inputs) for m in modules])
            epilogue = Epilogue(torch.cat([weights.read(f"{m}.bias", outputs) for m in modules]))
            uses.linears.append(LinearShape.of(weight, epilogue))
            return backend.linear(weight, epilogue)

        def norm(module: str) -> LayerNormWeights:
            weight, bias = (
                weights.read(f"{module}.LayerNorm.{name}", hidden).to(
                    backend.device, torch.float32, copy=True
                )
                for name in ("weight", "bias")
            )
            return LayerNormWeights(weight, bias, spec.eps)

        def layer(name: str) -> _Layer:
            qkv = [f"{name}.attention.self.{part}" for part in ("query", "key", "value")]
            return _Layer(
                qkv_proj=linear(qkv, hidden, hidden),
                out_proj=linear([f"{name}.attention.output.dense"], hidden, hidden),
                after_attention=norm(f"{name}.attention.output"),
                up_proj=linear([f"{name}.intermediate.dense"], spec.units, hidden),
                down_proj=linear([f"{name}.output.dense"], hidden, spec.units),
                after_mlp=norm(f"{name}.output"),
            )

        self._words = table("word_embeddings", shape.vocab_size)
        self._positions = table("position_embeddings", spec.positions)
        self._segments = table("token_type_embeddings", spec.segments)
        self._after_embedding = norm("embeddings")
        self._layers = [layer(f"model.layers.{index}") for index in range(spec.layers)]

    def forward(self, inputs: EncoderInputs) -> Tensor:
        """[tokens, hidden]"""
        backend = self._backend
        words = self._words.lookup(inputs.token_ids)
        backend.add(words, self._segments.lookup(inputs.segments))
        positions = self._positions.lookup(inputs.positions)
        hidden = backend.add_layer_norm(words, positions, self._after_embedding)
        for layer in self._layers:
            attended = backend.attend_whole(layer.qkv_proj(hidden), inputs.sequences, self._heads)
            hidden = backend.add_layer_norm(hidden, layer.out_proj(attended), layer.after_attention)
            units = layer.up_proj(hidden)
            backend.gelu(units)
            hidden = backend.add_layer_norm(hidden, layer.down_proj(units), layer.after_mlp)
            self.progress += 1
        return hidden
