"""An operation as Python submits it to the threads: a kernel, and a record of its arguments.

Each record is a NamedTuple, declared beside its kernel, and may hold others. `encode` turns it into
int64 words, and compiled code gets it back with `unpack`. An operation's first argument is a tensor
with a row for each token.
"""

import enum
import functools
import struct
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Annotated, Any, NamedTuple, Protocol, TypeAlias

import torch
from numba import types
from torch import Tensor

from tailrace_kernels.cpu.intrinsics.compiler import (
    CompiledFunction,
    compile_function,
    intrinsic,
    routine,
    split_range,
)
from tailrace_kernels.cpu.intrinsics.memory import Pointer, at, numba_dtype

Floats: TypeAlias = Annotated[Any, "float32"]
"""A field that is a contiguous float32 tensor or None in Python, and a pointer in compiled code."""

Ints: TypeAlias = Annotated[Any, "int32"]
"""The same for int32."""

Address: TypeAlias = Annotated[Any, "any dtype"]
"""A field that is a contiguous tensor in Python, and its address in compiled code."""

Rows: TypeAlias = Annotated[Any, "float32 rows"]
"""A field that is a float32 matrix, or some of its columns. Compiled code reads it by `row_at`."""

_FLOATS = types.CPointer(types.float32)
_WORDS = types.CPointer(types.int64)
_ADDRESS_AND_STRIDE = types.UniTuple(types.int64, 2)
_COMPILED_TYPES = {
    Floats: _FLOATS,
    Ints: types.CPointer(types.int32),
    Address: types.int64,
    Rows: _ADDRESS_AND_STRIDE,
    int: types.int64,
    float: types.float64,
}


class Batch(NamedTuple):
    """An `AttentionBatch` as the kernels read it. It is a record too, but of the whole step."""

    positions: Ints  # [tokens]
    table_rows: Ints  # [tokens]
    query_starts: Ints  # [sequences + 1]
    block_tables: Ints  # [pools, table_height, table_width]
    tile_starts: Ints  # For each tiling, each tile's first row, and then the number of rows.
    tiling_starts: Ints  # [tilings + 1], indices into `tile_starts`
    sequences: int
    table_height: int
    table_width: int


class Task(NamedTuple):
    """One of the `total` parts of an operation."""

    tokens: int
    part: int
    total: int
    thread: int
    batch: Pointer
    """The words of the step's `Batch`."""


class Split(enum.IntEnum):
    """How many tasks an operation has."""

    NONE = enum.auto()
    BY_TOKENS = enum.auto()
    """For cheap work: at most one for each thread."""
    BY_PIECES = enum.auto()
    """For uneven work: many, but no more than there can be pieces."""
    MATMUL = enum.auto()


class TaskKernel(NamedTuple):
    """A function of an operation's words, a `Task` and, if it is specialised on one, a `dtype`."""

    function: Callable[..., None]
    split: Split


def task_kernel(split: Split) -> Callable[[Callable[..., None]], TaskKernel]:
    return lambda function: TaskKernel(function, split)


@functools.cache
def compile_kernel(kernel: TaskKernel, dtype: torch.dtype) -> CompiledFunction:
    """Each is compiled apart, at its first use, so a model pays only for those that it runs."""
    fields = [_WORDS if name == "batch" else types.int64 for name in Task._fields]
    task = types.BaseTuple.from_types(fields, Task)
    parameters = {"words": _WORDS, "task": task, "dtype": numba_dtype(dtype)}
    name = f"{kernel.function.__name__}_{dtype}".replace("torch.", "")
    return compile_function(kernel.function, parameters, name)


class Executor(Protocol):
    def output(self, rows: int, width: int) -> Tensor:
        """Uninitialised float32 [rows, width]."""

    def scratch(self, width: int) -> Tensor:
        """float32 [threads, width or more], which all operations share. A task may use its row."""

    def submit(
        self,
        kernel: TaskKernel,
        args: tuple[Any, ...],
        dtype: torch.dtype = torch.float32,
        pieces_per_token: int = 1,
    ) -> None:
        """Run the operation, or add it to the pass that is being recorded."""

    def use_batch(self, batch: Batch) -> None: ...

    def unchecked(self) -> AbstractContextManager[None]:
        """Inside it, the backend may use torch even while a pass is being recorded."""


def encode(record: tuple[Any, ...]) -> list[int]:
    """A tensor is its address, and a float is its bits. `Rows` have a second word, the stride."""
    words: list[int] = []
    for field, annotation in zip(record, type(record).__annotations__.values(), strict=True):
        if annotation is int:
            words.append(field)
        elif annotation is float:
            words += struct.unpack("q", struct.pack("d", field))
        elif annotation is Rows:
            row_stride, column_stride = field.stride()
            assert column_stride == 1 or field.shape[1] == 1
            words += field.data_ptr(), row_stride
        elif isinstance(field, tuple):
            words += encode(field)
        elif field is None:
            words.append(0)
        else:
            assert field.is_contiguous()
            words.append(field.data_ptr())
    return words


def tensors_of(record: tuple[Any, ...]) -> list[Tensor]:
    """Those of the records within it too, in order."""
    tensors: list[Tensor] = []
    for field in record:
        if isinstance(field, tuple):
            tensors += tensors_of(field)
        elif isinstance(field, Tensor):
            tensors.append(field)
    return tensors


def _compiled_type(annotation: Any) -> Any:
    if annotation in _COMPILED_TYPES:
        return _COMPILED_TYPES[annotation]
    fields = [_compiled_type(field) for field in annotation.__annotations__.values()]
    return types.BaseTuple.from_types(fields, annotation)


@intrinsic
def unpack(_: Any, record_class: Any, words: Any) -> Any:
    """Read a record from a pointer to the words that `encode` made."""
    record_type = _compiled_type(record_class.instance_class)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        # Every field is whole words, so the record's own layout has no padding.
        _, start = args
        pointer_type = context.get_value_type(record_type).as_pointer()
        return builder.load(builder.bitcast(start, pointer_type))

    return record_type(record_class, words), emit


@intrinsic
def row_at(_: Any, rows: Any, index: Any) -> Any:
    """A pointer to one row of a `Rows` field."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address, stride = (builder.extract_value(args[0], word) for word in range(2))
        start = builder.inttoptr(address, context.get_value_type(_FLOATS))
        return builder.gep(start, [builder.mul(stride, args[1])])

    return _FLOATS(_ADDRESS_AND_STRIDE, types.intp), emit


@intrinsic
def row_stride(_: Any, rows: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.extract_value(args[0], 1)

    return types.intp(_ADDRESS_AND_STRIDE), emit


@routine
def share(task: Task, count: int) -> range:
    """The task's part of `range(count)`."""
    return split_range(count, task.part, task.total)


@routine
def is_padding(batch: Batch, token: int) -> bool:
    end: int = batch.query_starts[batch.sequences]
    return token >= end


@routine
def block_table(batch: Batch, pool: int, token: int) -> Pointer:
    """The row of a pool's table that belongs to a token's sequence."""
    row = pool * batch.table_height + batch.table_rows[token]
    return at(batch.block_tables, row * batch.table_width)
