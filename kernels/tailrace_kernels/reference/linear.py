"""A matmul that widens its weight for each call."""

from torch import Tensor
from torch.nn import functional

from tailrace_kernels.linear import Epilogue
from tailrace_kernels.reference.pointwise import gate
from tailrace_kernels.weight import LinearWeight


class ReferenceLinear:
    def __init__(self, weight: LinearWeight, epilogue: Epilogue) -> None:
        self._weight = weight
        self._epilogue = epilogue

    def __call__(self, rows: Tensor) -> Tensor:
        out = functional.linear(rows, self._weight.float(), self._epilogue.bias)
        if self._epilogue.activation is None:
            return out
        gates, values = out.chunk(2, dim=-1)
        return gate(gates, values, self._epilogue.activation)

    def lookup(self, ids: Tensor) -> Tensor:
        assert isinstance(self._weight, Tensor)
        return self._weight[ids].float()
