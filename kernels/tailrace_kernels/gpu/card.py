"""What the choice of kernels and tilings needs to know of a GPU."""

from typing import Any, NamedTuple

import torch


class Card(NamedTuple):
    num_sms: int
    capability: int
    """90 for sm_90."""
    shared_bytes: int
    """The most that one program can have."""
    cuda_version: tuple[int, ...] = (13, 0)

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        if device.type != "cuda":
            return INTERPRETER
        properties: Any = torch.cuda.get_device_properties(device)
        return cls(
            num_sms=properties.multi_processor_count,
            capability=10 * properties.major + properties.minor,
            shared_bytes=properties.shared_memory_per_block_optin,
            cuda_version=tuple(map(int, str(torch.version.cuda).split("."))),
        )

    @property
    def has_fp8(self) -> bool:
        """Before Ada, Triton has no FP8 type, and such numbers are converted by their bits."""
        return self.capability >= 89


INTERPRETER = Card(num_sms=4, capability=80, shared_bytes=99 * 1024)
"""Few multiprocessors, so that small batches run both with and without splits. No FP8 type, which
the interpreter rounds wrongly."""
