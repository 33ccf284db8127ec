"""The `cpu` backend: weights as they were stored, with float32 activations and accumulation."""

from collections.abc import Callable, Sequence

import numba
import numpy as np
import torch
from torch import Tensor

from tailrace_kernels.backend import (
    LayerNormWeights,
    LogprobsTensors,
    Replay,
    SamplingTensors,
    SelectRows,
    WholeSequences,
)
from tailrace_kernels.cache import CacheShape, Rope, precise_cache_dtypes
from tailrace_kernels.cpu import activation as activations
from tailrace_kernels.cpu import encoder, pointwise, sampling
from tailrace_kernels.cpu.cache import PagedCache
from tailrace_kernels.cpu.experts import CpuExperts
from tailrace_kernels.cpu.linear import CpuLinear
from tailrace_kernels.cpu.lora import CpuLora
from tailrace_kernels.cpu.program import Threads
from tailrace_kernels.experts import ExpertWeights, Routing
from tailrace_kernels.linear import NO_EPILOGUE, Activation, Epilogue
from tailrace_kernels.lora import LoraShape
from tailrace_kernels.weight import LinearWeight


class CpuBackend:
    """Use it from the thread that made it: Numba keeps a thread count for each caller."""

    name = "cpu"
    is_asynchronous = False
    batch_invariant = True

    def __init__(
        self,
        weight_dtype: torch.dtype,
        threads: int,
        has_experts: bool = False,
        arithmetic: str = "float32",
        caches_pairs: bool = False,
    ) -> None:
        """Other `arithmetic` is for bfloat16 weights. With `caches_pairs`, attention has it too."""
        self.device = torch.device("cpu")
        self.arithmetic = arithmetic
        self.activation_dtype = torch.float32
        self.product_dtype = torch.float32 if arithmetic == "float32" else torch.bfloat16
        self.cache_dtypes = precise_cache_dtypes(weight_dtype, has_experts)
        if caches_pairs:
            self.cache_dtypes = self.cache_dtypes._replace(
                keys=torch.bfloat16, values=torch.bfloat16
            )
        self._weight_dtype = weight_dtype
        self._threads = Threads(threads)
        numba.set_num_threads(threads)
        # torch's own threads would spin on the same cores after each of its few operations.
        torch.set_num_threads(1)

    def linear(self, weight: LinearWeight, epilogue: Epilogue = NO_EPILOGUE) -> CpuLinear:
        return CpuLinear(weight, epilogue, self._weight_dtype, self.arithmetic, self._threads)

    def experts(
        self, weights: ExpertWeights, routing: Routing, activation: Activation
    ) -> CpuExperts:
        dtype, threads = self._weight_dtype, self._threads
        # It is small, and rounding its inputs would change more close choices.
        router = CpuLinear(weights.router, Epilogue(weights.router_bias), dtype, "float32", threads)
        return CpuExperts(weights, router, routing, activation, dtype, self.arithmetic, threads)

    def kv_cache(
        self, shape: CacheShape, blocks: Sequence[int], ropes: Sequence[Rope]
    ) -> PagedCache:
        return PagedCache(shape, blocks, ropes, self.cache_dtypes, self.arithmetic, self._threads)

    def lora(self, shape: LoraShape) -> CpuLora:
        return CpuLora(shape, self._weight_dtype, self._threads)

    def add_bias(self, rows: Tensor, bias: Tensor) -> None:
        pointwise.add_bias(rows, bias, self._threads)

    def add(self, rows: Tensor, update: Tensor) -> None:
        pointwise.add(rows, update, self._threads)

    def copy(self, rows: Tensor, out: Tensor) -> None:
        self._threads.submit(pointwise.copy, pointwise.CopyArgs(rows, out, rows.shape[1]))

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        widths = [part.shape[1] for part in parts]
        out = self._threads.output(len(parts[0]), sum(widths))
        for part, columns in zip(parts, torch.split(out, widths, dim=1), strict=True):
            self.copy(part, columns)
        return out

    def scale(self, rows: Tensor, factor: float) -> None:
        self._threads.submit(pointwise.scale, pointwise.ScaleArgs(rows, rows.shape[1], factor))

    def soft_cap(self, rows: Tensor, cap: float) -> None:
        args = activations.SoftCapArgs(rows, rows.shape[1], cap)
        self._threads.submit(activations.soft_cap, args)

    def gate(self, gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
        tokens, width = values.shape
        out = self._threads.output(tokens, width)
        args = activations.GateArgs(
            gates=gates,
            values=values,
            out=out,
            gate_width=gates.shape[1],
            width=width,
            activation=activations.ActivationArgs.of(activation),
        )
        self._threads.submit(activations.gate, args)
        return out

    def rms_norm(self, rows: Tensor, weight: Tensor, eps: float) -> Tensor:
        tokens, width = rows.shape
        out = self._threads.output(tokens, width)
        args = pointwise.RmsNormArgs(
            rows=rows, weights=weight, out=out, heads=1, head_size=width, eps=eps
        )
        self._threads.submit(pointwise.rms_norm, args)
        return out

    def add_rms_norm(self, residual: Tensor, update: Tensor, weight: Tensor, eps: float) -> Tensor:
        tokens, width = residual.shape
        out = self._threads.output(tokens, width)
        args = pointwise.AddRmsNormArgs(
            residual=residual, update=update, weight=weight, out=out, width=width, eps=eps
        )
        self._threads.submit(pointwise.add_rms_norm, args)
        return out

    def add_layer_norm(self, rows: Tensor, update: Tensor, norm: LayerNormWeights) -> Tensor:
        tokens, width = rows.shape
        out = self._threads.output(tokens, width)
        args = encoder.LayerNormArgs(
            rows=rows,
            update=update,
            weight=norm.weight,
            bias=norm.bias,
            out=out,
            width=width,
            eps=norm.eps,
        )
        self._threads.submit(encoder.add_layer_norm, args)
        return out

    def gelu(self, rows: Tensor) -> None:
        self._threads.submit(encoder.gelu, encoder.GeluArgs(rows, rows.shape[1]))

    def attend_whole(self, qkv: Tensor, sequences: WholeSequences, heads: int) -> Tensor:
        width = qkv.shape[1] // 3
        out = self._threads.output(len(qkv), width)
        args = encoder.WholeAttentionArgs(
            qkv=qkv,
            starts=sequences.starts,
            out=out,
            scratch=self._threads.scratch(
                encoder.scratch_floats(width // heads, sequences.longest)
            ),
            heads=heads,
            head_size=width // heads,
        )
        self._threads.submit(encoder.attend_whole, args)
        return out

    def sample(self, logits: Tensor, params: SamplingTensors) -> Tensor:
        ids = sampling.sample(
            logits.numpy(),
            temperature=params.temperature.numpy(),
            min_p=params.min_p.numpy(),
            top_k=params.top_k.numpy(),
            top_p=params.top_p.numpy(),
            uniform=params.uniform.numpy(),
            threads=self._threads.count,
        )
        return torch.from_numpy(ids)

    def compute_logprobs(self, logits: Tensor, ids: Tensor, count: int) -> LogprobsTensors:
        logprobs, ranks, top_ids, top_logprobs = sampling.compute_logprobs(
            logits.numpy(), ids.numpy(), count=count, threads=self._threads.count
        )
        return LogprobsTensors(
            logprobs=torch.from_numpy(logprobs),
            ranks=torch.from_numpy(ranks),
            top_ids=torch.from_numpy(top_ids),
            top_logprobs=torch.from_numpy(top_logprobs),
        )

    def record(self, forward: Callable[[SelectRows], Tensor]) -> Replay:
        with self._threads.record() as recording:
            result = forward(recording.select_rows)
        recording.check_rows(result)
        operations = np.array(recording.operations)
        before_selection = operations[: recording.operations_before_selection]
        after_selection = operations[recording.operations_before_selection :]

        def replay(tokens: int, logits_indices: Tensor | None) -> Tensor:
            if logits_indices is None:
                self._threads.run(operations, tokens)
                return result[:tokens]
            self._threads.run(before_selection, tokens)
            rows = len(logits_indices)
            # All are read before any is written, since some may be views of others.
            kept = [tensor.index_select(0, logits_indices) for tensor in recording.selected]
            for tensor, kept_rows in zip(recording.selected, kept, strict=True):
                tensor[:rows] = kept_rows
            self._threads.run(after_selection, rows)
            return result[:rows]

        return replay

    def progress(self) -> int:
        return self._threads.tasks_done
