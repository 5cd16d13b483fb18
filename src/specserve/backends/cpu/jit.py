"""How kernels are compiled, kept on disk, and called by their addresses."""

import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from specserve.backends.cpu.simd import I64, LANES

Function = TypeVar("Function", bound=Callable[..., Any])

# Numba's memory management would have every thread count references to the same arrays, with atomics.
_OPTIONS = {"error_model": "numpy", "_nrt": False}


def kernel(function: Function) -> Function:
    """Compiles a function that only other kernels call. It may slice arrays, but not make them."""
    dispatcher = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    # Left alone, numba compiles a function again for each constant that it is called with.
    resolve = dispatcher.get_call_template
    dispatcher.get_call_template = lambda kinds, named: resolve(tuple(map(types.unliteral, kinds)), named)
    return cast(Function, dispatcher)


def inlined(function: Function) -> Function:
    """For a helper that returns a view, which a `kernel` cannot. Its body takes the place of each call."""
    return cast(Function, numba.njit(inline="always", **_OPTIONS)(function))


def cacheable(function: Callable[..., Any], variant: str = "", **names: Any) -> Callable[..., Any]:
    """A copy that sees `names` as globals, and is named after its variant and all the kernels' sources.

    Numba keeps code on disk under a function's name, and notices no change to the kernels that it calls.
    """
    copy = FunctionType(function.__code__, function.__globals__ | names)
    copy.__qualname__ = f"{function.__name__}_{variant}_{_source_digest():x}"
    return copy


def entry_point(function: Callable[..., Any], *arguments: Any) -> Any:
    """Compiles a `cacheable` function. Kernels can `invoke` its `address` while the result lives."""
    return numba.cfunc(types.void(*arguments), cache=True, **_OPTIONS)(function)


def python_entry(function: Callable[..., Any], parallel: bool = False) -> Any:
    """For Python to call a `cacheable` function. It is compiled at the first call, and kept on disk."""
    return numba.njit(parallel=parallel, nogil=True, cache=True, error_model="numpy")(function)


def _invoke(_: Any, address: Any, *arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        words = cgutils.unpack_tuple(builder, values[1])
        kind = ir.FunctionType(ir.VoidType(), [I64] * len(words))
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), words)

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), emit


def _address_of(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once_value(builder, values[0]), I64)

    return types.int64(value), emit


invoke = intrinsic(_invoke)  # It calls an entry point, with integers and addresses.
address_of = intrinsic(_address_of)  # It copies a value to the caller's stack.


@cache
def _source_digest() -> int:
    folder = Path(__file__).parent
    sources = [*sorted(folder.rglob("*.py")), folder.parent / "base.py", folder.parent / "batch.py"]
    return zlib.crc32(b"".join(path.read_bytes() for path in sources), LANES)
