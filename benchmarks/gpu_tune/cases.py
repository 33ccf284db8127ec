"""What there is to tune: a case for each key of each kernel."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, product
from typing import NamedTuple

import torch

from gpu_check.kernel_uses import kernel_uses
from gpu_check.operations import (
    SAMPLING_SETTINGS,
    Operation,
    attention_step,
    noise,
    sampling_inputs,
)
from gpu_check.scale import Scale
from tailrace_kernels.experts import ExpertWeights
from tailrace_kernels.gpu import (
    attention,
    experts,
    matmul_tilings,
    quantized_tilings,
    sampling,
)
from tailrace_kernels.gpu.backend import TritonBackend
from tailrace_kernels.gpu.card import Card
from tailrace_kernels.gpu.tilings import Key
from tailrace_kernels.linear import Epilogue
from tailrace_kernels.verification.attention import (
    LONG_STEPS,
    AttentionUse,
    check_attention,
    check_attention_invariance,
)
from tailrace_kernels.verification.experts import check_experts
from tailrace_kernels.verification.linear import check_linear
from tailrace_kernels.verification.sampling import check_sampling
from tailrace_kernels.verification.verifier import Verifier
from tailrace_kernels.weight import LinearWeight, WeightFormat
from tailrace_workers.protocol.model_shape import ModelShape

_SAMPLING_ROWS = [2**power for power in range(11)]
_UNCACHED_BYTES = 200 * 2**20  # More than an L2 cache holds.


@dataclass(frozen=True)
class Case(ABC):
    """The backend gets each tiling from a table, as it will when it serves."""

    device: torch.device
    dtype: torch.dtype

    @property
    @abstractmethod
    def entry(self) -> tuple[str, Key]:
        """The kernel's name and key."""

    @property
    @abstractmethod
    def is_exact(self) -> bool:
        """Whether every tiling must give the same bits."""

    @abstractmethod
    def candidates(self, card: Card) -> Sequence[NamedTuple]:
        """The default first."""

    @abstractmethod
    def verify(self, tiling: NamedTuple) -> None:
        """Compile it, and raise unless it matches the reference."""

    @abstractmethod
    def workloads(self, tiling: NamedTuple) -> list[Operation]:
        """What to time. Their inputs are the same for every tiling."""

    def _backend(self, tiling: NamedTuple) -> TritonBackend:
        backend = TritonBackend(self.device, self.dtype, batch_invariant=self.is_exact)
        backend.tilings.entries = {self.entry: tiling._asdict()}
        return backend

    @property
    def _on_gpu(self) -> bool:
        return self.device.type == "cuda"


@dataclass(frozen=True)
class Matmul(Case):
    case: matmul_tilings.MatmulCase

    @property
    def entry(self) -> tuple[str, Key]:
        return "matmul", self.case.key

    @property
    def is_exact(self) -> bool:
        return self.case.batch_invariant

    def candidates(self, card: Card) -> Sequence[NamedTuple]:
        return matmul_tilings.candidate_tilings(self.case, card.num_sms, card.shared_bytes)

    def verify(self, tiling: NamedTuple) -> None:
        """Under `batch_invariant`, this also compares its bits with those of other batch sizes."""
        size = 272 if self._on_gpu else 16  # More than the largest tile.
        check_linear(Verifier(self._backend(tiling)), self.case.shape, tokens=size, outputs=size)

    def workloads(self, tiling: NamedTuple) -> list[Operation]:
        """Copies of the weight take turns, so that it comes from memory, as in a model."""
        torch.manual_seed(0)
        backend, shape = self._backend(tiling), self.case.shape
        size = self.case.weight_rows(shape.outputs), shape.inputs
        weight = _random_matrix(backend, shape.format, *size)
        rows = noise(backend, self.case.tokens, shape.inputs)
        copies = min(
            math.ceil(_UNCACHED_BYTES / math.prod(size) * (2 if shape.format else 0.5)), 20
        )
        epilogue = Epilogue(activation=shape.activation)
        layers = cycle([backend.linear(weight, epilogue) for _ in range(copies)])
        return [lambda: next(layers)(rows)]


@dataclass(frozen=True)
class QuantizedMatmul(Matmul):
    @property
    def entry(self) -> tuple[str, Key]:
        return "quantized_matmul", self._on(Card.of(self.device)).key

    def candidates(self, card: Card) -> Sequence[NamedTuple]:
        return quantized_tilings.candidate_tilings(self._on(card))

    def _on(self, card: Card) -> quantized_tilings.QuantizedCase:
        return quantized_tilings.QuantizedCase(self.case, card)


@dataclass(frozen=True)
class Experts(Case):
    case: experts.ExpertsCase

    @property
    def entry(self) -> tuple[str, Key]:
        return "experts", self.case.key

    @property
    def is_exact(self) -> bool:
        """One tiling serves both modes."""
        return True

    def candidates(self, card: Card) -> Sequence[NamedTuple]:
        return experts.candidate_tilings(self.case)

    def verify(self, tiling: NamedTuple) -> None:
        tokens = 23 if self._on_gpu else 3
        check_experts(Verifier(self._backend(tiling)), self.case.shape, tokens)

    def workloads(self, tiling: NamedTuple) -> list[Operation]:
        """The whole layer. The smallest tiles also serve a single token."""
        torch.manual_seed(0)
        backend, shape = self._backend(tiling), self.case.shape
        weights = ExpertWeights(
            router=noise(backend, shape.experts, shape.hidden) / math.sqrt(shape.hidden),
            gate_up=_random_matrix(
                backend, shape.gate_up_format, shape.experts, 2 * shape.units, shape.hidden
            ),
            down=_random_matrix(
                backend, shape.down_format, shape.experts, shape.hidden, shape.units
            ),
        )
        layer = backend.experts(weights, shape.routing, shape.activation)

        def workload(tokens: int) -> Operation:
            """Batches take turns, so that their experts come from memory, as in a model."""
            batches = cycle(noise(backend, 8, tokens, shape.hidden))
            return lambda: layer(rows := next(batches), rows)

        is_smallest = self.case.tokens == matmul_tilings.BUCKETS[0]
        return [workload(self.case.tokens), *([workload(1)] if is_smallest else [])]


@dataclass(frozen=True)
class Attention(Case):
    use: AttentionUse
    variant: attention.AttentionVariant
    steps: tuple[tuple[int, int], ...]
    """The sequences and the context of each workload."""

    @property
    def entry(self) -> tuple[str, Key]:
        return self.variant.kernel_name, self.variant.key

    @property
    def is_exact(self) -> bool:
        return self.variant.batch_invariant

    def candidates(self, card: Card) -> Sequence[NamedTuple]:
        return attention.candidate_tilings(self.variant, card.shared_bytes)

    def verify(self, tiling: NamedTuple) -> None:
        verifier = Verifier(self._backend(tiling))
        if not self._on_gpu:
            check_attention(verifier, self.use, [(1,) if self.variant.is_decode else (2,)])
            return
        check_attention(verifier, self.use, padding=2)
        check_attention(verifier, self.use, LONG_STEPS)
        if self.is_exact:  # Decodes against prefills, of which one has its default tiling.
            check_attention_invariance(verifier, self.use)

    def workloads(self, tiling: NamedTuple) -> list[Operation]:
        backend, is_decode = self._backend(tiling), self.variant.is_decode
        shape = replace(self.use.standalone().shape, kv_source=None)
        return [attention_step(backend, shape, *step, is_decode) for step in self.steps]


@dataclass(frozen=True)
class Sample(Case):
    size: int
    rows: int

    @property
    def entry(self) -> tuple[str, Key]:
        return "sample", (self.size, self.rows)

    @property
    def is_exact(self) -> bool:
        return True

    def candidates(self, card: Card) -> Sequence[NamedTuple]:
        return sampling.candidate_tilings(self.size, self.rows, card.num_sms)

    def verify(self, tiling: NamedTuple) -> None:
        backend = self._backend(tiling)
        for rows in _SAMPLING_ROWS:  # The check has its own number of rows.
            backend.tilings.entries["sample", (self.size, rows)] = tiling._asdict()
        check_sampling(Verifier(backend), self.size)

    def workloads(self, tiling: NamedTuple) -> list[Operation]:
        backend = self._backend(tiling)
        return [
            partial(backend.sample, *sampling_inputs(backend, self.rows, self.size, **settings))
            for settings in SAMPLING_SETTINGS.values()
        ]


def _random_matrix(
    backend: TritonBackend, weight_format: WeightFormat | None, *size: int
) -> LinearWeight:
    """Experts share a narrow matrix, since it is made on the host. A backend copies it for each."""
    if weight_format is None:
        return noise(backend, *size).div_(math.sqrt(size[-1]))
    weight = Verifier(backend).random_matrix(weight_format, 1, *size[-2:])
    return weight[0] if len(size) == 2 else weight[[0] * size[0]]


def cases_of(scale: Scale, dtype: torch.dtype, model: ModelShape, ranks: int) -> Iterator[Case]:
    """For the first of `ranks` tensor-parallel ranks. On a CPU, one case of each kernel."""
    uses, device = kernel_uses(model, ranks), scale.device
    linears, buckets = uses.linears, matmul_tilings.BUCKETS
    modes, batches = [False, True], _SAMPLING_ROWS
    decodes, prefills = ((1, 8192), (32, 2048), (256, 512)), ((16, 128), (1, 2048), (1, 8192))
    is_down_choices = [False, True]
    if device.type != "cuda":
        linears, buckets, modes, batches = [s for s in linears if s.gated], buckets[:1], [True], [1]
        decodes = prefills = ((1, 2),)
        is_down_choices = [True]
    for shape, tokens, mode in product(dict.fromkeys(linears), buckets, modes):
        kind = QuantizedMatmul if shape.format else Matmul
        yield kind(device, dtype, matmul_tilings.MatmulCase(shape, dtype, tokens, mode))
    for shape, is_down, tokens in product(dict.fromkeys(uses.experts), is_down_choices, buckets):
        yield Experts(
            device, dtype, experts.ExpertsCase(shape, is_down, dtype, tokens, Card.of(device))
        )
    for use, is_decode, mode in product(dict.fromkeys(uses.attention), (True, False), modes):
        variant = attention.AttentionVariant.of(use.shape, dtype, is_decode, mode)
        yield Attention(device, dtype, use, variant, decodes if is_decode else prefills)
    for rows in batches:
        yield Sample(device, dtype, model.vocab_size, rows)
