"""CUDA graphs at a few fixed sizes, to which steps are padded."""

from bisect import bisect_left
from collections.abc import Callable, Hashable
from typing import NamedTuple, Self, TypeVar

import torch

from tailrace_workers.execution.input_buffers import BatchSize
from tailrace_workers.scheduling.plan import SchedulerConfig

Size = TypeVar("Size", bound=Hashable)

_MAX_TOKENS = 8192  # A larger step takes the GPU far longer than it takes the host to launch.
_MAX_GAP = 256


class Buckets(NamedTuple):
    """The sizes that have graphs, each list ascending. Without graphs they are empty."""

    rows: list[int]
    """For steps of only decodes, and for the output head."""
    tokens: list[int]
    """For mixed steps."""
    biased_rows: list[int]

    @classmethod
    def of(cls, config: SchedulerConfig) -> Self:
        tokens = min(config.token_budget, _MAX_TOKENS)
        rows = min(config.max_rows, tokens)
        powers_of_two = [2**exponent for exponent in range((rows - 1).bit_length())]
        return cls(
            rows=[*powers_of_two[:3], *_spaced(8, rows)],
            tokens=_spaced(16, tokens),
            biased_rows=[*powers_of_two, rows],
        )

    def step_size(self, tokens: int, only_decodes: bool) -> BatchSize | None:
        """The graph that holds a step, if any does."""
        if only_decodes:
            rows = fitting(self.rows, tokens)
            return BatchSize(rows, rows, only_decodes=True) if rows else None
        padded = fitting(self.tokens, tokens)
        return self._mixed_size(padded) if padded else None

    def step_sizes(self) -> list[BatchSize]:
        decodes = [BatchSize(rows, rows, only_decodes=True) for rows in self.rows]
        return sorted(decodes + [self._mixed_size(tokens) for tokens in self.tokens])

    def _mixed_size(self, tokens: int) -> BatchSize:
        """With room for as many sequences as there can be."""
        return BatchSize(tokens, min(tokens, self.rows[-1]), only_decodes=False)


def fitting(sizes: list[int], count: int) -> int | None:
    index = bisect_left(sizes, count)
    return sizes[index] if index < len(sizes) else None


def _spaced(smallest: int, largest: int) -> list[int]:
    """Eight sizes to each doubling, so that padding stays a small share of any step."""
    sizes, size = [], smallest
    while size < largest:
        sizes.append(size)
        size += min(max(2 ** (size.bit_length() - 1) // 8, smallest), _MAX_GAP)
    return [*sizes, largest]


class Graphs:
    """Each holds what one function launches for one size.

    All share a pool of memory, so each must leave its results in buffers outside it.
    """

    def __init__(self, device: torch.device) -> None:
        self._is_cuda = device.type == "cuda"
        # By name: a bound method would tie its owner into a cycle, with all of its memory.
        self._graphs: dict[tuple[str, Hashable], torch.cuda.CUDAGraph] = {}

    def capture(self, work: Callable[[Size], None], size: Size, warm_up: bool) -> None:
        """Call it from the largest size down: smaller graphs then fit the memory of larger ones.

        Triton, cuBLAS and NCCL set up on first use, which a graph cannot hold. So `warm_up` is
        needed unless this process has run the same work before.
        """
        if warm_up:
            work(size)
        if self._is_cuda:
            pool = next((graph.pool() for graph in self._graphs.values()), None)
            graph = torch.cuda.CUDAGraph()
            # NCCL's watchdog thread polls events, which by default would spoil a capture.
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                work(size)
            self._graphs[work.__qualname__, size] = graph

    def run(self, work: Callable[[Size], None], size: Size) -> None:
        """Without its graph, as on a CPU, the same padded work runs one operation at a time."""
        if graph := self._graphs.get((work.__qualname__, size)):
            graph.replay()
        else:
            work(size)

    def clear(self) -> None:
        self._graphs.clear()
