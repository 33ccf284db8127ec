"""Fetches the safetensors that a stage needs, and reads tensors by name."""

import json
import math
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tailrace_kernels.weight import LinearWeight
from tailrace_workers.models.pinned_upload import upload_in_pieces
from tailrace_workers.progress_bar import LoggedProgressBar
from tailrace_workers.protocol import checkpoint_files
from tailrace_workers.protocol.checkpoint_files import WEIGHTS_FILE, WEIGHTS_INDEX
from tailrace_workers.protocol.config import StartupError
from tailrace_workers.protocol.model_shape import ModelShape, engine_name

_LAYER = re.compile(r"model\.layers\.(\d+)\.")
FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class ShardedAxis(NamedTuple):
    """An axis of a stored tensor, of which this rank reads only some indices."""

    size: int
    own: range

    @classmethod
    def of(cls, axis: "int | ShardedAxis") -> "ShardedAxis":
        return axis if isinstance(axis, ShardedAxis) else cls(axis, range(axis))

    def placed(self, offset: int, size: int) -> "ShardedAxis":
        """As a part of a longer axis."""
        return ShardedAxis(size, range(offset + self.own.start, offset + self.own.stop))

    def in_groups(self, group_size: int) -> tuple["ShardedAxis", slice]:
        """The groups of indices that hold this rank's, and where in those groups they are."""
        first, stop = self.own.start // group_size, math.ceil(self.own.stop / group_size)
        skipped = self.own.start - first * group_size
        groups = ShardedAxis(math.ceil(self.size / group_size), range(first, stop))
        return groups, slice(skipped, skipped + len(self.own))

    def scaled(self, factor: int) -> "ShardedAxis":
        start, stop = self.own.start * factor, self.own.stop * factor
        return ShardedAxis(self.size * factor, range(start, stop))


def _shape_and_slices(
    axes: tuple[int | ShardedAxis, ...],
) -> tuple[tuple[int, ...], tuple[slice, ...]]:
    sharded = [ShardedAxis.of(axis) for axis in axes]
    slices = tuple(slice(axis.own.start, axis.own.stop) for axis in sharded)
    return tuple(axis.size for axis in sharded), slices


class Weights(Protocol):
    dtype: torch.dtype
    """The type in which most of the layers' weights are stored, not counting quantised ones."""

    def has(self, name: str) -> bool: ...

    def read(self, name: str, *axes: int | ShardedAxis) -> Tensor:
        """In floats."""

    def read_matrix(
        self, name: str, *axes: int | ShardedAxis, transposed: bool = False
    ) -> LinearWeight:
        """A matmul's weight [..., rows, inputs], which may be narrow.

        `transposed` says that in floats it is stored as [..., inputs, rows].
        """

    def read_stacked(self, names: Sequence[str], *axes: int | ShardedAxis) -> LinearWeight:
        """Matrices of one shape and format, along a new first axis."""


def read_floats(
    weights: Weights, name: str, axes: Sequence[int | ShardedAxis], transposed: bool
) -> Tensor:
    """`read_matrix` for a weight that is not narrow."""
    *stack, rows, inputs = axes
    return weights.read(name, *stack, inputs, rows).mT if transposed else weights.read(name, *axes)


def is_in_stage(shape: ModelShape, layers: range, name: str) -> bool:
    """Whether the stage with these layers reads a tensor."""
    if shape.encoder:
        return True
    if layer := _LAYER.match(name):
        return int(layer[1]) in layers
    is_first, is_last = layers.start == 0, layers.stop == len(shape.layers)
    if name.startswith("model.embed_tokens."):
        return is_first or (is_last and shape.tied_embeddings)
    if name.startswith(("model.embed_tokens_per_layer.", "model.per_layer_")):
        return is_first
    return is_last and name.startswith(("model.norm.", "lm_head.", "score."))


class _StoredTensor(NamedTuple):
    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]


class SafetensorsWeights:
    def __init__(
        self,
        model: str,
        revision: str | None,
        is_needed: Callable[[str], bool] = lambda _: True,
        gpu: torch.device | None = None,
        on_read: Callable[[], None] = lambda: None,
        renames: Sequence[tuple[str, str]] = (),
        cache_dir: str | None = None,
    ) -> None:
        """Fetches the shards of the needed tensors at once. Any other is fetched if it is read.

        Several threads may read needed tensors. Without a `gpu` to read to, a tensor may be a view
        of its file.
        """
        self._on_read = on_read
        self._gpu = gpu
        self._model = model
        self._revision = revision
        self._renames = renames
        self._cache_dir = cache_dir
        self._tensors: dict[str, _StoredTensor] = {}
        self._layer_elements: Counter[torch.dtype] = Counter()
        self._index = self._read_index()
        if self._index:
            self._add_shards({shard for name, shard in self._index.items() if is_needed(name)})
        else:
            self._add_shards([WEIGHTS_FILE])
        self.dtype = max(FLOAT_TYPES.values(), key=self._layer_elements.__getitem__)

    def has(self, name: str) -> bool:
        return name in self._tensors or name in self._index

    def type_of(self, name: str) -> str:
        """As safetensors names it."""
        return self._find(name).dtype

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self._find(name).shape

    def read(self, name: str, *axes: int | ShardedAxis) -> Tensor:
        self._require_floats([name])
        return self._uploaded(self._slice_all([name], axes)[0])

    def read_matrix(self, name: str, *axes: int | ShardedAxis, transposed: bool = False) -> Tensor:
        return read_floats(self, name, axes, transposed)

    def read_stacked(self, names: Sequence[str], *axes: int | ShardedAxis) -> Tensor:
        self._require_floats(names)
        return self.read_as_stored(names, *axes)

    def read_as_stored(self, names: Sequence[str], *axes: int | ShardedAxis) -> Tensor:
        """Like `read_stacked`, for tensors of any type."""
        stacked = torch.stack(self._slice_all(names, axes))
        return self._uploaded(stacked.flatten()).view(stacked.shape)  # So that pieces are small.

    def _uploaded(self, tensor: Tensor) -> Tensor:
        return upload_in_pieces(tensor, self._gpu) if self._gpu else tensor.contiguous()

    def _slice_all(self, names: Sequence[str], axes: tuple[int | ShardedAxis, ...]) -> list[Tensor]:
        self._on_read()
        shape, slices = _shape_and_slices(axes)
        tensors = [self._find(name) for name in names]
        for each in tensors:
            if each.shape != shape:
                raise StartupError(
                    f"{each.name} has the shape {each.shape}, but config.json implies {shape}"
                )
        # A file that stayed mapped would count as a second copy of the weights.
        with ExitStack() as stack:
            paths = {each.path for each in tensors}
            files = {path: stack.enter_context(_opened(path)) for path in paths}
            return [files[each.path].get_slice(each.name)[slices] for each in tensors]

    def _require_floats(self, names: Sequence[str]) -> None:
        for stored in map(self._find, names):
            if stored.dtype not in FLOAT_TYPES:
                raise StartupError(
                    f"{stored.name} is {stored.dtype}, but config.json does not say that it is "
                    "quantised so"
                )

    def _find(self, name: str) -> _StoredTensor:
        if name not in self._tensors and name in self._index:
            self._add_shards([self._index[name]])
        if name not in self._tensors:
            problem = f"the weights of {self._model} lack the tensor {name}"
            if name.endswith(".weight") and self.has(name.removesuffix("weight") + "qweight"):
                problem += "; they are quantised, so set quantization to awq or gptq"
            raise StartupError(problem)
        return self._tensors[name]

    def _read_index(self) -> dict[str, str]:
        """Each tensor's shard. Empty if the checkpoint is one file."""
        source = self._model, self._revision
        # The cache is asked first: the Hub may be away, or want a token even to say what it lacks.
        if checkpoint_files.find_local(*source, WEIGHTS_FILE, self._cache_dir):
            return {}
        index = checkpoint_files.find_local(*source, WEIGHTS_INDEX, self._cache_dir)
        if index is None:
            if self._fetch_all([WEIGHTS_FILE]) != [None]:
                return {}
            (index,) = self._fetch_all([WEIGHTS_INDEX])
        if index is None:
            raise StartupError(
                f"{self._model} has neither {WEIGHTS_FILE} nor {WEIGHTS_INDEX}; "
                "only safetensors weights can be loaded"
            )
        try:
            shards = json.loads(index.read_bytes())["weight_map"]
            if not shards or not all(isinstance(shard, str) for shard in shards.values()):
                raise ValueError("its weight_map must name files")
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise StartupError(f"{index} is not a valid index: {error!r}") from error
        return {engine_name(name, self._renames): shard for name, shard in shards.items()}

    def _add_shards(self, shards: Iterable[str]) -> None:
        shards = sorted(shards)
        paths = self._fetch_all(shards)
        for shard, path in zip(shards, paths, strict=True):
            if path is None:
                raise StartupError(f"{self._model} lacks {shard}, which its index lists")
            with _opened(path) as file:
                for stored in file.keys():  # noqa: SIM118 (it is no dict)
                    name, header = engine_name(stored, self._renames), file.get_slice(stored)
                    kind, shape = header.get_dtype(), tuple(header.get_shape())
                    self._tensors[name] = _StoredTensor(path, stored, kind, shape)
                    if _LAYER.match(name) and kind in FLOAT_TYPES and "scale" not in name:
                        self._layer_elements[FLOAT_TYPES[kind]] += math.prod(shape)

    def _fetch_all(self, names: list[str]) -> list[Path | None]:
        return checkpoint_files.fetch_all(
            self._model, self._revision, names, LoggedProgressBar, self._cache_dir
        )


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise StartupError(
            f"{path} is damaged or incomplete ({error}); download it again"
        ) from error


class DummyWeights:
    """Seeded random weights, for measuring speed without a download."""

    dtype = torch.bfloat16

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def generator(self, name: str) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))

    def has(self, name: str) -> bool:
        return False

    def read(self, name: str, *axes: int | ShardedAxis) -> Tensor:
        shape, slices = _shape_and_slices(axes)
        if name.endswith(("norm.weight", "layer_scalar")):
            return torch.ones(shape)
        weight = torch.empty(shape, dtype=self.dtype, device=self.device)
        return weight.uniform_(-0.03, 0.03, generator=self.generator(name))[slices].contiguous()

    def read_matrix(self, name: str, *axes: int | ShardedAxis, transposed: bool = False) -> Tensor:
        return read_floats(self, name, axes, transposed)

    def read_stacked(self, names: Sequence[str], *axes: int | ShardedAxis) -> Tensor:
        return torch.stack([self.read(name, *axes) for name in names])
