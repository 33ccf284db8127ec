"""The `triton` backend."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from tailrace_kernels.cache import CacheDtypes, CacheShape, Rope
from tailrace_kernels.experts import ExpertsShape, ExpertWeights, Routing
from tailrace_kernels.gpu import pointwise
from tailrace_kernels.gpu.cache import PagedCache
from tailrace_kernels.gpu.experts import GroupedExperts
from tailrace_kernels.gpu.lora import TritonLora
from tailrace_kernels.gpu.matmul import DenseLinear, MatmulTiling, choose_tilings
from tailrace_kernels.gpu.sampling import SamplingKernels
from tailrace_kernels.gpu.tilings import Tilings
from tailrace_kernels.linear import NO_EPILOGUE, Activation, Epilogue, LinearShape
from tailrace_kernels.lora import LoraShape

_INTERPRETER_SMS = 4  # Few, so that small batches on a CPU run both with and without split-KV.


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

    def __init__(
        self, device: torch.device, dtype: torch.dtype, batch_invariant: bool = False
    ) -> None:
        self.device = device
        self.batch_invariant = batch_invariant
        self.tilings = Tilings.for_device(device)
        self.activation_dtype = dtype
        self.cache_dtypes = CacheDtypes(keys=dtype, values=dtype, conv_inputs=dtype)
        self._num_sms = _INTERPRETER_SMS
        if device.type == "cuda":
            self._num_sms = torch.cuda.get_device_properties(device).multi_processor_count
        sampling = SamplingKernels(self.tilings, self._num_sms)
        self.sample = sampling.sample
        self.compute_logprobs = sampling.compute_logprobs

    def linear(self, weight: Tensor, epilogue: Epilogue = NO_EPILOGUE) -> DenseLinear:
        tilings = self._matmul_tilings(LinearShape.of(weight, epilogue))
        return DenseLinear(*self._copies(weight, epilogue), tilings)

    def linear_variants(
        self, shape: LinearShape, weight: Tensor, epilogue: Epilogue
    ) -> list[DenseLinear]:
        copies = self._copies(weight, epilogue)
        return [DenseLinear(*copies, [each]) for each in dict.fromkeys(self._matmul_tilings(shape))]

    def _matmul_tilings(self, shape: LinearShape) -> list[MatmulTiling]:
        return choose_tilings(
            shape, self.activation_dtype, self.batch_invariant, self.tilings, self._num_sms
        )

    def _copies(self, weight: Tensor, epilogue: Epilogue) -> tuple[Tensor, Epilogue]:
        place = self.device, self.activation_dtype
        return weight.to(*place, copy=True).contiguous(), epilogue.copied_to(*place)

    def experts(
        self, weights: ExpertWeights, routing: Routing, activation: Activation
    ) -> GroupedExperts:
        return self._copy_experts(weights, ExpertsShape.of(weights, routing, activation))

    def experts_variants(self, shape: ExpertsShape, weights: ExpertWeights) -> list[GroupedExperts]:
        experts = self._copy_experts(weights, shape)
        return [experts._replace(tilings=[each]) for each in dict.fromkeys(experts.tilings)]

    def _copy_experts(self, weights: ExpertWeights, shape: ExpertsShape) -> GroupedExperts:
        dtype = self.activation_dtype
        return GroupedExperts.copy_of(weights, shape, self.device, dtype, self.tilings)

    def lora(self, shape: LoraShape) -> TritonLora:
        return TritonLora(shape, self.device, self.activation_dtype)

    def add_bias(self, rows: Tensor, bias: Tensor) -> None:
        rows += bias

    def kv_cache(
        self, shape: CacheShape, blocks: Sequence[int], ropes: Sequence[Rope]
    ) -> PagedCache:
        return PagedCache(
            shape,
            blocks,
            ropes,
            device=self.device,
            dtype=self.activation_dtype,
            num_sms=self._num_sms,
            batch_invariant=self.batch_invariant,
            tilings=self.tilings,
        )
