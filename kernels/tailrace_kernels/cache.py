"""What layers remember between steps: keys and values, or recurrent states, in pools of blocks."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class CacheDtypes(NamedTuple):
    keys: torch.dtype
    values: torch.dtype
    conv_inputs: torch.dtype
    """That of activations, so that caching them rounds nothing. Recurrent matrices are float32."""


@dataclass(frozen=True)
class AttentionShape:
    """One layer, with this rank's heads."""

    query_heads: int
    kv_heads: int
    head_size: int
    window: int | None = None
    """A query sees this many positions, its own included."""
    scale: float | None = None
    """Of the scores. By default, one over the root of `head_size`."""
    rope: int = 0
    """An index into the cache's `Rope`s."""
    pool: int = 0
    kv_source: int | None = None
    """An earlier layer, like this one, whose keys and values it reads. It has only queries."""

    @property
    def score_scale(self) -> float:
        return float(self.head_size**-0.5) if self.scale is None else self.scale

    @property
    def input_heads(self) -> int:
        return self.query_heads + (2 * self.kv_heads if self.kv_source is None else 0)

    @property
    def input_width(self) -> int:
        return self.input_heads * self.head_size

    @property
    def output_width(self) -> int:
        return self.query_heads * self.head_size

    def block_bytes(self, block_size: int, dtypes: CacheDtypes) -> int:
        pairs = self.kv_heads * block_size * self.head_size if self.kv_source is None else 0
        return pairs * (dtypes.keys.itemsize + dtypes.values.itemsize)


@dataclass(frozen=True)
class DeltaNetShape:
    """One gated DeltaNet layer, with this rank's heads. Adjacent value heads share a key head.

    A block of its pool is one state, whatever the block size: the convolution's last
    `conv_width - 1` inputs, and a matrix [key_size, value_size] for each value head.
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_width: int
    pool: int = 0

    @property
    def channels(self) -> int:
        """Of the convolution: the queries, the keys and the values."""
        return 2 * self.key_heads * self.key_size + self.output_width

    @property
    def output_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def input_width(self) -> int:
        return self.channels + self.output_width + 2 * self.value_heads

    def block_bytes(self, block_size: int, dtypes: CacheDtypes) -> int:
        conv = (self.conv_width - 1) * self.channels * dtypes.conv_inputs.itemsize
        return conv + self.output_width * self.key_size * torch.float32.itemsize


@dataclass(frozen=True)
class CacheShape:
    layers: tuple[AttentionShape | DeltaNetShape, ...]
    """This rank's. A block of a pool has a part in each layer of that pool."""
    block_size: int
    max_length: int

    def block_bytes(self, pool: int, dtypes: CacheDtypes) -> int:
        in_pool = (layer for layer in self.layers if layer.pool == pool)
        return sum(layer.block_bytes(self.block_size, dtypes) for layer in in_pool)


class Rope(NamedTuple):
    """Rotates the first `rotary_size` elements of a head, pairing their first half with the second.

    cos_sin: float32 [max_length, rotary_size], each position's cosines and then its sines
    query_scales: float32 [max_length], by which whole queries are multiplied as well
    """

    cos_sin: Tensor
    query_scales: Tensor | None = None

    def to(self, device: torch.device) -> "Rope":
        scales = None if self.query_scales is None else self.query_scales.to(device)
        return Rope(self.cos_sin.to(device).contiguous(), scales)


class AttentionBatch(NamedTuple):
    """Where a step's tokens belong, in int32. A sequence's tokens are adjacent and in order.

    positions: [tokens]
    table_rows: [tokens], the row of the block tables that belongs to each token's sequence
    query_starts: [sequences + 1], the index of each sequence's first token
    block_tables: [pools, rows, columns]; a position's column is `position // block_size`
    only_decodes: no sequence has more than one token, which spares a GPU the prefills' launch

    Some entries are stale, and name blocks that may hold anything, NaN included: those past a
    sequence's last position, and those wholly behind the window of its first.

    In a pool of states, an entry names the state after the last computed position of its column.
    A sequence starts from the state of the position before its first, or from zeros at position
    0. It writes the state after its last position, and after each other position whose successor
    has another entry. So neighbouring entries are mostly the same, one that differs from the next
    is a snapshot, and neither taking nor restoring one needs a copy. Several sequences may read
    one state in a step, if none writes it.

    A step may be padded. `query_starts` may end in repeats of its last value, and the tokens from
    that value on belong to no sequence: they write nothing to the cache, and their outputs are
    zeros.
    """

    positions: Tensor
    table_rows: Tensor
    query_starts: Tensor
    block_tables: Tensor
    only_decodes: bool = False


class AttentionWeights(NamedTuple):
    """In float32, on the backend's device.

    head_norms: [heads, head_size], for an RMS norm of so many leading heads of the input, before
        RoPE: the queries and keys, or the values too
    sinks: [query_heads], a score that joins each softmax unscaled, and has no value
    """

    head_norms: Tensor | None = None
    eps: float = 0.0
    sinks: Tensor | None = None


NO_ATTENTION_WEIGHTS = AttentionWeights()


class DeltaNetWeights(NamedTuple):
    """In float32, on the backend's device.

    conv: [conv_width, channels], whose last row is for the token itself
    decay_rates: [value_heads], positive
    decay_biases: [value_heads]
    norm: [value_size]
    """

    conv: Tensor
    decay_rates: Tensor
    decay_biases: Tensor
    norm: Tensor
    eps: float


L2_NORM_EPS = 1e-6
"""Added to the sum of squares when DeltaNet scales queries and keys to unit length."""


class CacheStep(Protocol):
    """The operations that use the cache. Each layer runs once, and may overwrite its input."""

    def attend(
        self, layer: int, qkv: Tensor, weights: AttentionWeights = NO_ATTENTION_WEIGHTS
    ) -> Tensor:
        """Norm and rotate queries and keys, cache keys and values, and attend causally.

        [tokens, input_width] -> [tokens, output_width]
        A row of `qkv` is the query heads, then the key heads and the value heads.
        """

    def delta_net(self, layer: int, inputs: Tensor, weights: DeltaNetWeights) -> Tensor:
        """The convolution, the gated delta rule and the gated norm, as the reference spells out.

        [tokens, input_width] -> [tokens, output_width]
        A row of `inputs` is the queries, keys, values, output gates, write gates and decays.
        """


class KVCache(Protocol):
    def begin_step(self, batch: AttentionBatch) -> CacheStep:
        """Do the work that all layers of a step share. The result holds until the next call."""

    def copy_state(self, source: int, target: int) -> None:
        """In every recurrent layer, between steps."""

    def prefault(self) -> None:
        """Fault in the cache's pages ahead of their use, so that steps do not wait for them."""


def precise_cache_dtypes(weight_dtype: torch.dtype, has_experts: bool) -> CacheDtypes:
    """Softmax magnifies the rounding of keys: in float16 they can move a logprob by 0.05.

    A router magnifies that of values too: a token that gets another expert can move one by 1.
    """
    values = torch.float32 if weight_dtype == torch.float32 or has_experts else torch.float16
    return CacheDtypes(keys=torch.float32, values=values, conv_inputs=torch.float32)
