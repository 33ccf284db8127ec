"""Records a forward pass as backend operations, and refuses what a replay would get wrong."""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tailrace_kernels.backend import UnrecordedOperationError
from tailrace_kernels.cpu.intrinsics.memory import allocate

_METADATA = frozenset({
    "__len__", "shape", "size", "ndim", "dim", "numel", "stride", "is_contiguous", "data_ptr",
    "dtype", "itemsize", "element_size", "nbytes", "is_floating_point", "device", "is_cuda",
})  # fmt: skip
# These never write to their input. Some copy it in certain cases, so their results are checked.
_VIEWS = frozenset({
    "__getitem__", "narrow", "select", "split", "chunk", "unbind", "T", "transpose", "permute",
    "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "detach",
    "contiguous", "to", "float", "int",
})  # fmt: skip


class Recording(TorchFunctionMode):
    """Operations on buffers of its own, whose first rows serve a step of any smaller size.

    While it is entered, it sees this thread's torch calls. A replay repeats none of them, so it
    allows only those whose effect lasts: metadata and views.
    """

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[list[int]] = []
        self.operations_before_selection = 0
        self.selected: tuple[Tensor, ...] = ()
        self._rows: int | None = None
        self._storages: list[torch.UntypedStorage] = []  # Keeps the operations' addresses valid.
        self._free_buffers: defaultdict[int, list[Tensor]] = defaultdict(list)
        self._activations: set[int] = set()
        self._is_checking = True

    @contextlib.contextmanager
    def unchecked(self) -> Iterator[None]:
        """For the backend's own use of torch."""
        self._is_checking = False
        try:
            yield
        finally:
            self._is_checking = True

    def output(self, rows: int, width: int) -> Tensor:
        """A buffer is used again once the model has let go of its tensor, so few are needed."""
        free = self._free_buffers[width]
        with self.unchecked():
            buffer = free.pop() if free else allocate(rows * width, torch.float32)
            tensor = buffer.view(rows, width)
            self._activations.add(_storage_address(tensor))
        weakref.finalize(tensor, free.append, buffer)
        return tensor

    def add(self, operation: list[int], tensors: Sequence[Tensor]) -> None:
        """The first tensor has the operation's rows."""
        self.check_rows(tensors[0])
        with self.unchecked():
            self._storages += (tensor.untyped_storage() for tensor in tensors)
        self.operations.append(operation)

    def check_rows(self, tensor: Tensor) -> None:
        """A replay gives every operation the step's number of rows."""
        if self._rows is None:
            self._rows = len(tensor)
        if len(tensor) != self._rows:
            raise UnrecordedOperationError(
                f"a tensor of {len(tensor)} rows", f"the step has {self._rows} tokens"
            )

    def select_rows(self, activations: Sequence[Tensor]) -> Sequence[Tensor]:
        self.operations_before_selection = len(self.operations)
        self.selected = tuple(activations)
        return activations

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = _name_of(func)
        if not self._is_checking or name in _METADATA:
            return func(*args, **kwargs)
        operation = torch.overrides.resolve_name(func) or name
        if name not in _VIEWS or not args:
            raise UnrecordedOperationError(operation, "a replay repeats only backend operations")
        source, *others = args
        if _holds_tensor([*others, *kwargs.values()]):
            raise UnrecordedOperationError(operation, "it depends on another tensor")
        result = func(*args, **kwargs)
        for view in result if isinstance(result, tuple) else [result]:
            self._check_view(operation, source, view)
        return result

    def _check_view(self, operation: str, source: Tensor, view: Tensor) -> None:
        if _storage_address(view) != _storage_address(source):
            raise UnrecordedOperationError(operation, "it makes a copy, which a replay would not")
        if view is source or _storage_address(source) not in self._activations:
            return
        if view.shape[:1] != source.shape[:1] or view.stride(0) != source.stride(0):
            raise UnrecordedOperationError(operation, "a view must keep one row for each token")
        # Holds on to the source, or its buffer would be used again while the view is alive.
        weakref.finalize(view, lambda _: None, source)


def _name_of(func: Any) -> str:
    """An attribute such as `shape` arrives as its descriptor's `__get__`."""
    return str(func.__self__.__name__ if func.__name__ == "__get__" else func.__name__)


def _storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _holds_tensor(argument: object) -> bool:
    if isinstance(argument, slice):
        argument = [argument.start, argument.stop, argument.step]
    if isinstance(argument, list | tuple):
        return any(_holds_tensor(part) for part in argument)
    return isinstance(argument, Tensor)
