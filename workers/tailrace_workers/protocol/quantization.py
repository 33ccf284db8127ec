"""How a checkpoint says that its weights are quantised."""

from dataclasses import dataclass
from typing import Literal

Encoding = Literal["int8", "int4", "fp8", "fp4"]
"""As the kernels' `Encoding`."""
Method = Literal["fp8", "compressed-tensors", "awq", "gptq", "mxfp4", "modelopt"]

GROUP_MULTIPLE = 16
"""The kernels take groups of any multiple of so many inputs."""
MX_GROUP_SIZE = 32
NVFP4_GROUP_SIZE = 16


@dataclass(frozen=True)
class Scheme:
    """One way in which some layers are quantised."""

    encoding: Encoding
    group_size: int | None = None
    """The inputs that share a scale. With None, each row has one scale, or the whole matrix has."""
    block_rows: int = 1
    """The rows that share a group's scale."""
    has_zeros: bool = False
    fp8_inputs: bool = False
    """The model is meant to run with its inputs in FP8 too."""


NARROWINGS = {
    "fp8": Scheme("fp8", fp8_inputs=True),
    "int8": Scheme("int8"),
    "int4": Scheme("int4", group_size=32),
}
"""What the `quantization` argument makes of 16-bit weights."""


@dataclass(frozen=True)
class Quantization:
    """A layer's own tensors show which scheme it has, if any.

    So a config's lists of targets and of ignored layers are not kept. They name the modules of
    whichever release of transformers wrote them, which often differ from the tensors' names.
    """

    method: Method
    schemes: tuple[Scheme, ...]
    decremented_zeros: bool = False
    """GPTQ's first format stores each zero point less 1."""
