"""Decorators that compile Python with Numba, and keep its types for mypy."""

import hashlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

import numba
from llvmlite import ir
from numba import extending, types

Function = TypeVar("Function", bound=Callable[..., Any])

prange = cast(Callable[[int], Iterable[int]], numba.prange)

_CPU_BACKEND = Path(__file__).parents[1]
_SOURCES = sorted([*_CPU_BACKEND.rglob("*.py"), *_CPU_BACKEND.parent.glob("*.py")])
_SOURCES_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]


def _name_by_sources(function: Callable[..., Any], name: str) -> None:
    """Numba's cache notices changes only to a function's own file, not to what it calls."""
    function.__qualname__ = f"{name}_{_SOURCES_DIGEST}"


def kernel(function: Function) -> Function:
    """An entry point from Python: threaded by `prange`, free of the GIL, cached on disk."""
    _name_by_sources(function, function.__name__)
    only_prange = dict.fromkeys(
        ["comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion"],
        False,
    )
    options: dict[str, Any] = {"parallel": only_prange, "nogil": True, "cache": True}
    return cast(Function, numba.njit(error_model="numpy", **options)(function))


def routine(function: Function) -> Function:
    """A part of a kernel. It cannot allocate: threads would contend for reference counts."""
    options: dict[str, Any] = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(error_model="numpy", **options)(function))


def intrinsic(typer: Callable[..., Any]) -> Callable[..., Any]:
    """Inline LLVM IR. `typer` maps argument types to a signature and a function that emits it."""
    return cast(Callable[..., Any], extending.intrinsic(prefer_literal=True)(typer))


class CompiledFunction(Protocol):
    @property
    def address(self) -> int:
        """For `call_address`. It is valid while this object lives."""


def compile_function(
    function: Callable[..., None], parameters: Mapping[str, Any], name: str
) -> CompiledFunction:
    """Compile a routine on its own for its parameters' Numba types, and cache it on disk.

    Give each set of types its own `name`. Under one name they would share a cache index, and two
    processes that save at once could leave it pointing to each other's code.
    """
    _name_by_sources(function, name)
    signature = types.void(*(parameters[key] for key in inspect.signature(function).parameters))
    options: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "cache": True}
    return cast(CompiledFunction, numba.cfunc(signature, **options)(function))


@intrinsic
def call_address(_: Any, address: Any, arguments: Any) -> Any:
    """Call a `CompiledFunction` with a tuple of arguments, whose types nothing checks."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        function_address, packed = args
        values = [builder.extract_value(packed, index) for index in range(len(arguments))]
        function_type = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(function_address, function_type.as_pointer()), values)

    return types.void(types.int64, arguments), emit


@routine
def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


@routine
def split_range(count: int, part: int, parts: int) -> range:
    """One of `parts` nearly equal pieces of `range(count)`."""
    # Numba's `prange` index is unsigned, and would turn mixed arithmetic into floats.
    index = numba.int64(part)
    return range(count * index // parts, count * (index + 1) // parts)
