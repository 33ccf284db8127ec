"""Matmuls with a fixed weight, and what may follow them in the same kernel."""

from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from tailrace_kernels.weight import LinearWeight, WeightFormat, format_of


class Activation(NamedTuple):
    """How a gate and a value are combined.

    silu, gelu_tanh, sigmoid: `function(gate) * value`
    clamped_silu: `gate * sigmoid(alpha * gate) * (value + 1)`, once the gate is clamped to at
        most `limit`, and the value to within `limit` of zero
    """

    kind: Literal["silu", "gelu_tanh", "sigmoid", "clamped_silu"]
    alpha: float = 0.0
    limit: float = 0.0


SILU = Activation("silu")
GELU_TANH = Activation("gelu_tanh")
SIGMOID = Activation("sigmoid")


class Epilogue(NamedTuple):
    """What follows a matmul, in this order. A backend may do it all in one kernel."""

    bias: Tensor | None = None
    """One for each row of the weight."""
    activation: Activation | None = None
    """With one, the layer is gated: the weight's rows are the gates', and then the values'."""

    def copied_to(self, device: torch.device, dtype: torch.dtype) -> "Epilogue":
        if self.bias is None:
            return self
        return self._replace(bias=self.bias.to(device, dtype, copy=True))


NO_EPILOGUE = Epilogue()


class LinearShape(NamedTuple):
    outputs: int
    """A gated layer's weight has twice as many rows."""
    inputs: int
    activation: Activation | None = None
    format: WeightFormat | None = None
    """None for floats."""

    @classmethod
    def of(cls, weight: LinearWeight, epilogue: Epilogue) -> "LinearShape":
        rows, inputs = weight.shape
        outputs = rows // 2 if epilogue.activation else rows
        return cls(outputs, inputs, epilogue.activation, format_of(weight))

    @property
    def gated(self) -> bool:
        return self.activation is not None


class Linear(Protocol):
    """A weight in the layout that suits its backend, with its epilogue."""

    def __call__(self, rows: Tensor) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs]"""

    def lookup(self, ids: Tensor) -> Tensor:
        """[tokens] -> [tokens, inputs], so that tied embeddings need no second copy.

        These are the weight's rows, with no epilogue. It must be in floats, and not gated.
        Ids are not checked.
        """
