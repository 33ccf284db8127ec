"""One layer of the decoder, as its `DecoderLayerSpec` describes it."""

from torch import Tensor

from tailrace_kernels.cache import CacheStep
from tailrace_workers.models.attention import Attention
from tailrace_workers.models.delta_net import DeltaNet
from tailrace_workers.models.feed_forward import load_feed_forward
from tailrace_workers.models.layers import ModelContext, RMSNorm
from tailrace_workers.models.per_layer_embeddings import LayerInputGate
from tailrace_workers.protocol.model_shape import AttentionSpec


class DecoderLayer:
    """A module's output is an update, which the next norm adds to the residual in one kernel."""

    def __init__(self, context: ModelContext, index: int) -> None:
        spec, layer = context.shape.decoder_layers[index], f"model.layers.{index}"
        cache_layer = index - context.parallel.shard.layers.start

        def optional_norm(name: str | None) -> RMSNorm | None:
            return RMSNorm.named(context, f"{layer}.{name}") if name else None

        self._backend = context.backend
        self._before_attention = RMSNorm.named(context, f"{layer}.{spec.norms.before_attention}")
        self._mixer = (
            Attention(context, spec.mixer, f"{layer}.self_attn", cache_layer)
            if isinstance(spec.mixer, AttentionSpec)
            else DeltaNet(context, spec.mixer, f"{layer}.linear_attn", cache_layer)
        )
        self._after_attention = optional_norm(spec.norms.after_attention)
        self._before_mlp = RMSNorm.named(context, f"{layer}.{spec.norms.before_mlp}")
        self._feed_forward = load_feed_forward(context, spec, layer)
        self._after_mlp = optional_norm(spec.norms.after_mlp)
        self._update_scale = spec.update_scale
        per_layer = context.shape.per_layer_embeddings
        self._input_gate = LayerInputGate(context, per_layer, layer) if per_layer else None
        self._output_scale = 1.0
        if spec.output_scale:
            self._output_scale = float(context.weights.read(f"{layer}.{spec.output_scale}", 1))

    def mix_tokens(self, residual: Tensor, update: Tensor | None, step: CacheStep) -> Tensor:
        """The only part in which a token needs others. Its result goes to `finish`."""
        return self._mixer(self._before_attention(residual, update), step)

    def finish(self, residual: Tensor, mixed: Tensor, layer_input: Tensor | None) -> Tensor | None:
        """Changes `residual` in place, and returns what is still to be added to it."""
        update = self._as_update(self._mixer.out_proj(mixed), self._after_attention)
        output = self._feed_forward(self._before_mlp(residual, update), residual)
        update = self._as_update(output, self._after_mlp)
        if self._input_gate:
            assert layer_input is not None
            self._backend.add(residual, update)
            update = self._input_gate(residual, layer_input)
        if self._output_scale == 1:
            return update
        self._backend.add(residual, update)
        self._backend.scale(residual, self._output_scale)
        return None

    def _as_update(self, output: Tensor, norm: RMSNorm | None) -> Tensor:
        update = norm(output) if norm else output
        if self._update_scale != 1:
            self._backend.scale(update, self._update_scale)
        return update
