"""A step's results, on their way from the device to the host in one download."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tailrace_kernels.backend import LogprobsTensors
from tailrace_workers.execution.sampler import SamplerOutput
from tailrace_workers.protocol.messages import TokenLogprobs
from tailrace_workers.scheduling.plan import StepResult

PromptLogprobs = list[tuple[int, LogprobsTensors]]
"""Runs of positions, each with its `req_index`."""


class Pooled(NamedTuple):
    req_indices: list[int]
    vectors: Tensor
    """float32 [sequences, size]"""


class LaunchedStep:
    """Making it only queues the copy. `result` is the one place where the host waits."""

    def __init__(
        self,
        device: torch.device,
        sampled: SamplerOutput | None,
        prompt_logprobs: PromptLogprobs,
        pooled: Pooled | None = None,
    ) -> None:
        """After the step's last operation. Waiting for it also paces steps without results."""
        self._sampled = sampled
        self._prompt_req_indices = [req_index for req_index, _ in prompt_logprobs]
        tensors = [sampled.last_sampled, *(sampled.logprobs or ())] if sampled else []
        tensors += (tensor for _, logprobs in prompt_logprobs for tensor in logprobs)
        self._pooled_req_indices = pooled.req_indices if pooled else []
        tensors += [pooled.vectors] if pooled else []
        self._downloaded = _download(tensors)
        self._event: Any = None
        if device.type == "cuda":
            self._event = torch.cuda.Event()
            self._event.record()

    def result(self) -> StepResult:
        if self._event is not None:
            self._event.synchronize()
        result, tensors = StepResult(), iter(self._downloaded)
        if sampled := self._sampled:
            result.tokens = next(tensors).numpy().take(sampled.req_indices).tolist()
            rows = _take_rows(tensors) if sampled.logprobs else []
            for (req_index, count), row in zip(sampled.num_logprobs.items(), rows, strict=True):
                result.logprobs[req_index] = TokenLogprobs(
                    row.logprob, row.rank, row.top_ids[:count], row.top_logprobs[:count]
                )
        for req_index in self._prompt_req_indices:
            result.prompt_logprobs.setdefault(req_index, []).extend(_take_rows(tensors))
        if req_indices := self._pooled_req_indices:
            vectors = (row.tobytes() for row in next(tensors).numpy())
            result.pooled = dict(zip(req_indices, vectors, strict=True))
            result.tokens = [0] * len(req_indices)  # With max_tokens 0, they are dropped.
        return result


def _download(tensors: list[Tensor]) -> list[Tensor]:
    """Views of one copy on the host, which hold once the device has come this far."""
    if len(tensors) <= 1:
        return [_copy_to_host(tensor) for tensor in tensors]
    # The widest types go first, so that each tensor starts at a multiple of its own width.
    order = sorted(range(len(tensors)), key=lambda index: -tensors[index].itemsize)
    words = [tensors[index].flatten().view(torch.int32) for index in order]
    parts = _copy_to_host(torch.cat(words)).split_with_sizes([len(each) for each in words])
    part_of = dict(zip(order, parts, strict=True))
    return [part_of[index].view(each.dtype).view(each.shape) for index, each in enumerate(tensors)]


def _copy_to_host(tensor: Tensor) -> Tensor:
    """A copy even on a CPU, since the next step may overwrite the tensor before it is read."""
    return tensor.to("cpu", non_blocking=True, copy=True)


def _take_rows(tensors: Iterator[Tensor]) -> list[TokenLogprobs]:
    """From the next `LogprobsTensors` among them."""
    taken = LogprobsTensors._make(islice(tensors, len(LogprobsTensors._fields)))
    return list(
        map(
            TokenLogprobs,
            taken.logprobs.tolist(),
            taken.ranks.tolist(),
            taken.top_ids.tolist(),
            taken.top_logprobs.tolist(),
        )
    )
