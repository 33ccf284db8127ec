"""The few operations that a model and a sampler need from a backend."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from tailrace_kernels.cache import CacheDtypes, CacheShape, KVCache, Rope
from tailrace_kernels.experts import Experts, ExpertsShape, ExpertWeights, Routing
from tailrace_kernels.linear import NO_EPILOGUE, Activation, Epilogue, Linear, LinearShape
from tailrace_kernels.lora import LoraShape, LoraSlots
from tailrace_kernels.weight import LinearWeight


class SamplingTensors(NamedTuple):
    """How to choose each row's token. Every field is [rows], float32 except for int32 `top_k`.

    A temperature of 0 takes the first largest logit. Otherwise `min_p`, `top_k` (0: off) and
    `top_p` narrow the tokens in that order, keeping ties, and `uniform` in [0, 1) is a point on
    the cumulative distribution of the rest, in vocabulary order.
    """

    temperature: Tensor
    min_p: Tensor
    top_k: Tensor
    top_p: Tensor
    uniform: Tensor


class LogprobsTensors(NamedTuple):
    """Log probabilities of one given token a row, and of each row's likeliest tokens.

    logprobs, ranks: [rows]; rank 1 is the likeliest, and ties go to the lower id
    top_ids, top_logprobs: [rows, count], by rank
    """

    logprobs: Tensor
    ranks: Tensor
    top_ids: Tensor
    top_logprobs: Tensor


class LayerNormWeights(NamedTuple):
    """Both tensors are float32 [width]."""

    weight: Tensor
    bias: Tensor
    eps: float


class WholeSequences(NamedTuple):
    """`starts` is int32 [sequences + 1]: each one's first token, and then the number of tokens."""

    starts: Tensor
    longest: int


SelectRows = Callable[[Sequence[Tensor]], Sequence[Tensor]]
"""Drops the same rows from some activations. All that follows has only the remaining rows."""


Replay = Callable[[int, Tensor | None], Tensor]
"""Runs a recorded pass, given a number of tokens and the rows to select (None for all).

It runs on what the recorded inputs then hold, and on the batch that was last given to the cache.
Its result holds until its next call.
"""


class Backend(Protocol):
    name: str
    is_asynchronous: bool
    """No operation makes the host wait, so steps can be queued ahead and captured in graphs."""
    batch_invariant: bool
    """Every operation gives a token the same bits, whatever else is in the step."""
    device: torch.device
    activation_dtype: torch.dtype
    product_dtype: torch.dtype
    """What the inputs of matmuls are rounded to."""
    arithmetic: str
    """A name for how it computes. Backends with different ones give different bits."""
    cache_dtypes: CacheDtypes

    def linear(self, weight: LinearWeight, epilogue: Epilogue = NO_EPILOGUE) -> Linear:
        """Copy a weight [rows, inputs], and its bias. A narrow weight stays narrow."""

    def experts(self, weights: ExpertWeights, routing: Routing, activation: Activation) -> Experts:
        """Copy the weights. The router's matrix gets the weights' type, and its vectors float32."""

    def kv_cache(self, shape: CacheShape, blocks: Sequence[int], ropes: Sequence[Rope]) -> KVCache:
        """`blocks` has the size of each pool."""

    def lora(self, shape: LoraShape) -> LoraSlots:
        """With every slot empty."""

    def add_bias(self, rows: Tensor, bias: Tensor) -> None:
        """In place, for a bias that cannot be an epilogue because an all-reduce comes first."""

    def add(self, rows: Tensor, update: Tensor) -> None:
        """In place, and rounded as in `add_rms_norm`. Both are [tokens, width]."""

    def copy(self, rows: Tensor, out: Tensor) -> None:
        """Both are [tokens, width]. `out` may be some columns of a lasting buffer."""

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        """Each is [tokens, a width of its own], and the result [tokens, the sum of those]."""

    def scale(self, rows: Tensor, factor: float) -> None:
        """In place."""

    def soft_cap(self, rows: Tensor, cap: float) -> None:
        """In place: `cap * tanh(rows / cap)`."""

    def gate(self, gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
        """`values` and the result are [tokens, width]. So are `gates`, or else [tokens, 1]."""

    def rms_norm(self, rows: Tensor, weight: Tensor, eps: float) -> Tensor:
        """[tokens, width] -> [tokens, width], with a float32 `weight` [width]"""

    def add_rms_norm(self, residual: Tensor, update: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Add `update` to `residual` in place, and return the sum's `rms_norm`."""

    def add_layer_norm(self, rows: Tensor, update: Tensor, norm: LayerNormWeights) -> Tensor:
        """The layer norm of their sum. All three are [tokens, width]."""

    def gelu(self, rows: Tensor) -> None:
        """In place, in its exact form."""

    def attend_whole(self, qkv: Tensor, sequences: WholeSequences, heads: int) -> Tensor:
        """Each token sees all of its sequence. A row of `qkv` is queries, keys and values.

        [tokens, 3 * width] -> [tokens, width]
        """

    def sample(self, logits: Tensor, params: SamplingTensors) -> Tensor:
        """[rows, vocabulary] -> int64 [rows]"""

    def compute_logprobs(self, logits: Tensor, ids: Tensor, count: int) -> LogprobsTensors:
        """For int64 `ids` [rows] and the `count` likeliest tokens of [rows, vocabulary]."""


@runtime_checkable
class TiledBackend(Protocol):
    """A backend that compiles several matmuls, and chooses by a layer's shape and the batch."""

    def linear_variants(
        self, shape: LinearShape, weight: LinearWeight, epilogue: Epilogue
    ) -> Sequence[Linear]:
        """Each matmul that a layer of `shape` can run, on a weight that may have fewer rows."""

    def experts_variants(self, shape: ExpertsShape, weights: ExpertWeights) -> Sequence[Experts]:
        """The same for experts, on weights that may have fewer units and a smaller hidden size."""


class UnrecordedOperationError(Exception):
    """A forward pass did something that its replay would skip or get wrong."""

    def __init__(self, operation: str, reason: str) -> None:
        super().__init__(f"{operation} cannot be recorded: {reason}")


@runtime_checkable
class Recorder(Protocol):
    """A backend that can run a whole forward pass without returning to Python."""

    def record(self, forward: Callable[[SelectRows], Tensor]) -> Replay:
        """`forward` runs the largest step, and computes through the backend's operations alone.

        Of torch it may use metadata, and views that keep an activation's rows. Anything else
        raises `UnrecordedOperationError`.
        """

    def progress(self) -> int:
        """A count that grows during a pass. Safe from any thread."""
