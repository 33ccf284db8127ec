"""The `triton` backend."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import triton
from torch import Tensor

from tailrace_kernels.cache import CacheDtypes, CacheShape, Rope
from tailrace_kernels.experts import ExpertsShape, ExpertWeights, Routing
from tailrace_kernels.gpu import encoder, matmul_tilings, pointwise, quantized_tilings
from tailrace_kernels.gpu.cache import PagedCache
from tailrace_kernels.gpu.card import Card
from tailrace_kernels.gpu.experts import GroupedExperts
from tailrace_kernels.gpu.lora import TritonLora
from tailrace_kernels.gpu.matmul import DenseLinear
from tailrace_kernels.gpu.matmul_tilings import MatmulTiling
from tailrace_kernels.gpu.packing import pack
from tailrace_kernels.gpu.quantized_matmul import QuantizedLinear
from tailrace_kernels.gpu.sampling import SamplingKernels
from tailrace_kernels.gpu.tilings import Tilings
from tailrace_kernels.linear import NO_EPILOGUE, Activation, Epilogue, Linear, LinearShape
from tailrace_kernels.lora import LoraShape
from tailrace_kernels.weight import LinearWeight, QuantizedWeight


def is_interpreted() -> bool:
    """With TRITON_INTERPRET=1, kernels run slowly on CPU tensors."""
    return bool(triton.knobs.runtime.interpret)


class TritonBackend:
    name = "triton"
    is_asynchronous = True

    add = staticmethod(pointwise.add)
    scale = staticmethod(pointwise.scale)
    soft_cap = staticmethod(pointwise.soft_cap)
    gate = staticmethod(pointwise.gate)
    rms_norm = staticmethod(pointwise.rms_norm)
    add_rms_norm = staticmethod(pointwise.add_rms_norm)
    add_layer_norm = staticmethod(encoder.add_layer_norm)
    gelu = staticmethod(encoder.gelu)
    attend_whole = staticmethod(encoder.attend_whole)

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        batch_invariant: bool = False,
        fp8_cache: bool = False,
    ) -> None:
        self.device = device
        self.card = Card.of(device)
        self.batch_invariant = batch_invariant
        self.tilings = Tilings.for_device(device)
        self.activation_dtype = self.product_dtype = dtype
        self.arithmetic = f"sm_{self.card.capability}"
        cached = torch.float8_e4m3fn if fp8_cache else dtype
        self.cache_dtypes = CacheDtypes(keys=cached, values=cached, conv_inputs=dtype)
        sampling = SamplingKernels(self.tilings, self.card.num_sms)
        self.sample = sampling.sample
        self.compute_logprobs = sampling.compute_logprobs

    def linear(self, weight: LinearWeight, epilogue: Epilogue = NO_EPILOGUE) -> Linear:
        with_tilings, tilings = self._copy_linear(
            LinearShape.of(weight, epilogue), weight, epilogue
        )
        return with_tilings(tilings)

    def linear_variants(
        self, shape: LinearShape, weight: LinearWeight, epilogue: Epilogue
    ) -> list[Linear]:
        with_tilings, tilings = self._copy_linear(shape, weight, epilogue)
        return [with_tilings([each]) for each in dict.fromkeys(tilings)]

    def _copy_linear(
        self, shape: LinearShape, weight: LinearWeight, epilogue: Epilogue
    ) -> tuple[Callable[[Sequence[MatmulTiling]], Linear], list[MatmulTiling]]:
        """What makes the layer from its tilings, and the tilings of `shape`."""
        dtype, invariant, card = self.activation_dtype, self.batch_invariant, self.card
        epilogue = epilogue.copied_to(self.device, dtype)
        if not isinstance(weight, QuantizedWeight):
            copy = weight.to(self.device, dtype, copy=True).contiguous()
            tilings = matmul_tilings.choose_tilings(
                shape, dtype, invariant, self.tilings, card.num_sms
            )
            return partial(DenseLinear, copy, epilogue), tilings
        packed = pack(weight, LinearShape.of(weight, epilogue), dtype, self.device, card)
        cases = quantized_tilings.cases_by_bucket(shape, dtype, invariant, card)
        tilings = [quantized_tilings.choose_tiling(case, self.tilings) for case in cases]
        return partial(QuantizedLinear, packed, epilogue, segments=cases[0].segments), tilings

    def experts(
        self, weights: ExpertWeights, routing: Routing, activation: Activation
    ) -> GroupedExperts:
        return self._copy_experts(weights, ExpertsShape.of(weights, routing, activation))

    def experts_variants(self, shape: ExpertsShape, weights: ExpertWeights) -> list[GroupedExperts]:
        experts = self._copy_experts(weights, shape)
        return [experts._replace(tilings=[each]) for each in dict.fromkeys(experts.tilings)]

    def _copy_experts(self, weights: ExpertWeights, shape: ExpertsShape) -> GroupedExperts:
        dtype = self.activation_dtype
        return GroupedExperts.copy_of(weights, shape, self.device, dtype, self.card, self.tilings)

    def lora(self, shape: LoraShape) -> TritonLora:
        return TritonLora(shape, self.device, self.activation_dtype)

    def add_bias(self, rows: Tensor, bias: Tensor) -> None:
        rows += bias

    def copy(self, rows: Tensor, out: Tensor) -> None:
        out.copy_(rows)

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def kv_cache(
        self, shape: CacheShape, blocks: Sequence[int], ropes: Sequence[Rope]
    ) -> PagedCache:
        return PagedCache(
            shape,
            blocks,
            ropes,
            device=self.device,
            dtypes=self.cache_dtypes,
            card=self.card,
            batch_invariant=self.batch_invariant,
            tilings=self.tilings,
        )
