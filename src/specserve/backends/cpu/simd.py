"""Explicit vectors and atomics for numba, written as portable LLVM IR.

LLVM turns a vector into one AVX2 or AVX-512 register, or two NEON registers. There is no fastmath, so every
operation rounds as written and bits do not depend on the optimiser.
"""

import operator
import os
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.typing import templates
from numba.extending import lower_builtin, models, register_model

TRIPLE, _, _features = cpu_target.target_context.codegen().magic_tuple()
FEATURES = frozenset(feature[1:] for feature in _features.split(",") if feature.startswith("+"))
_HOST_LANES = 16 if "avx512f" in FEATURES else 8
LANES = int(os.environ.get("SPECSERVE_CPU_LANES", _HOST_LANES))  # Tests set it to run the other layout.
IS_X86_REGISTER = LANES == _HOST_LANES and ("avx512bw" if LANES == 16 else "avx2") in FEATURES
HAS_BF16_DOT = IS_X86_REGISTER and "avx512bf16" in FEATURES
HALF, PANEL = 2 * LANES, 4 * LANES  # columns of a matrix: see tile.py

I8, I16, I32, I64, F32 = *map(ir.IntType, (8, 16, 32, 64)), ir.FloatType()
FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
SHORTS = ir.VectorType(I16, 2 * LANES)
ROUNDER = 1.5 * 2**23  # Adding it rounds a float to an integer, and leaves that in the low bits.


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


register_model(_VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, FLOATS))
vector, index, row = _VectorType(), types.int64, types.float32[::1]


def primitive(signature: Any, key: Any = None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes `emit(builder, *values)` callable from kernels. An array arrives as a pointer to its data."""

    def register(emit: Callable[..., Any]) -> Callable[..., Any]:
        def lower(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            values = [
                context.make_array(kind)(context, builder, value).data
                if isinstance(kind, types.Array)
                else value
                for kind, value in zip(signature.args, values, strict=True)
            ]
            result = emit(builder, *values)
            return context.get_dummy_value() if result is None else result

        template = type("Template", (templates.ConcreteTemplate,), {"key": key or emit, "cases": [signature]})
        templates.infer_global(key or emit, types.Function(template))
        lower_builtin(key or emit, *signature.args)(lower)
        return emit

    return register


def call(builder: Any, name: str, returns: Any, *values: Any) -> Any:
    kind = ir.FunctionType(returns, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def emit_lanes(builder: Any, value: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(value, value, ir.VectorType(I32, len(lanes))(list(lanes)))


def emit_splat(builder: Any, value: Any, count: int = LANES) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, count)(None), value, I32(0))
    return emit_lanes(builder, first, [0] * count)


def emit_reduce(builder: Any, operation: str, words: Any) -> Any:
    return call(builder, f"llvm.vector.reduce.{operation}.v{words.type.count}i32", I32, words)


def emit_fma(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return call(builder, f"llvm.fma.v{LANES}f32", FLOATS, left, right, addend)


def emit_bf16_dot(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    """Adds the products of each lane's two bfloat16s to its float. llvmlite lacks the intrinsic's type."""
    binding.initialize_native_asmparser()
    kind = ir.FunctionType(FLOATS, [FLOATS] * 3)
    return builder.asm(kind, "vdpbf16ps $3, $2, $0", "=v,0,v,v", [addend, left, right], side_effect=False)


def emit_pin(builder: Any, value: Any) -> Any:
    """Has `value` computed here. LLVM would put all of a tile's loads first, and run out of registers."""
    if not IS_X86_REGISTER:
        return value
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=v,0", [value], side_effect=True)


def emit_opaque(builder: Any, pointer: Any) -> Any:
    """The same pointer, of which LLVM knows nothing. What it points to is not kept in registers."""
    return builder.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], side_effect=True)


def emit_address(builder: Any, base: Any, *terms: tuple[Any, ...]) -> Any:
    """`base`, a pointer or an integer, plus the product of each term, in bytes."""
    pointer = builder.inttoptr(base, I8.as_pointer()) if base.type == I64 else base
    for term in terms:
        pointer = builder.gep(
            pointer, [reduce(builder.mul, (I64(n) if isinstance(n, int) else n for n in term))]
        )
    return pointer


def emit_load(builder: Any, pointer: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def emit_store(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def _constant(value: float) -> Any:
    return FLOATS([value] * LANES)


splat = primitive(vector(types.float32))(lambda builder, value: emit_splat(builder, value))
fma = primitive(vector(vector, vector, vector))(lambda builder, *values: emit_fma(builder, *values))
primitive(vector(vector, vector), operator.add)(lambda builder, left, right: builder.fadd(left, right))
primitive(vector(vector, vector), operator.sub)(lambda builder, left, right: builder.fsub(left, right))
primitive(vector(vector, vector), operator.mul)(lambda builder, left, right: builder.fmul(left, right))
primitive(vector(vector, vector), operator.truediv)(lambda builder, left, right: builder.fdiv(left, right))


@primitive(vector(row, index))
def load(builder: Any, array: Any, at: Any) -> Any:
    return emit_load(builder, builder.gep(array, [at]), FLOATS)


@primitive(types.void(row, index, vector))
def store(builder: Any, array: Any, at: Any, value: Any) -> None:
    emit_store(builder, builder.gep(array, [at]), value)


@primitive(index(row))
def address(builder: Any, array: Any) -> Any:
    return builder.ptrtoint(array, I64)


@primitive(row(index, index))
def floats_at(builder: Any, start: Any, size: Any) -> Any:
    """An array at an address. Numba's own `carray` needs its memory management."""
    context, data = cpu_target.target_context, builder.inttoptr(start, F32.as_pointer())
    array = context.make_array(row)(context, builder)
    context.populate_array(array, data=data, shape=[size], strides=[I64(4)], itemsize=I64(4), meminfo=None)
    return array._getvalue()


@primitive(types.void(index, types.float32))
def store_half(builder: Any, target: Any, value: Any) -> None:
    builder.store(builder.fptrunc(value, ir.HalfType()), builder.inttoptr(target, ir.HalfType().as_pointer()))


@primitive(vector(vector, vector, vector, vector))
def if_greater(builder: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), then, otherwise)


@primitive(vector(vector, vector))
def maximum(builder: Any, left: Any, right: Any) -> Any:
    return if_greater(builder, left, right, left, right)


@primitive(types.float32(vector))
def lane_max(builder: Any, value: Any) -> Any:
    return call(builder, f"llvm.vector.reduce.fmax.v{LANES}f32", F32, value)


@primitive(types.float32(vector))
def lane_sum(builder: Any, value: Any) -> Any:
    return call(builder, f"llvm.vector.reduce.fadd.v{LANES}f32", F32, F32(0), value)


@primitive(vector(vector))
def exp(builder: Any, value: Any) -> Any:
    """Within 2 ulp. Exactly 0 below -80, so that masked scores add nothing and no result is subnormal."""
    vanishes = builder.fcmp_ordered("<", value, _constant(-80))
    value = builder.select(builder.fcmp_ordered(">", value, _constant(88)), _constant(88), value)
    shifted = emit_fma(builder, value, _constant(1.4426950408889634), _constant(ROUNDER))
    whole = builder.fsub(shifted, _constant(ROUNDER))  # value = whole * ln 2 + r
    rest = emit_fma(builder, whole, _constant(-0.693359375), value)  # ln 2 in two parts, to keep r exact
    rest = emit_fma(builder, whole, _constant(2.1219444005469057e-4), rest)
    series = _constant(1 / 5040)
    for factorial in (720, 120, 24, 6, 2, 1, 1):
        series = emit_fma(builder, series, rest, _constant(1 / factorial))
    exponent = builder.add(builder.bitcast(shifted, INTS), INTS([127] * LANES))
    power = builder.bitcast(builder.shl(exponent, INTS([23] * LANES)), FLOATS)
    return builder.select(vanishes, _constant(0), builder.fmul(series, power))


@primitive(index(types.int64[::1], index))
def fetch_add(builder: Any, counter: Any, amount: Any) -> Any:
    return builder.atomic_rmw("add", counter, amount, "acq_rel")


@primitive(index(types.int64[::1]))
def peek(builder: Any, counter: Any) -> Any:
    return builder.load_atomic(counter, "acquire", 8)


@primitive(types.void())
def yield_core(builder: Any) -> None:
    call(builder, "sched_yield", I32)
