"""The register tile behind every projection and both halves of attention.

A product's right-hand side is a *strip* of STRIP columns, in two halves of two vectors each. Each output is
a single chain of fp32 multiply-adds in order of depth, whichever tile computes it, so a row's bits do not
depend on the other rows.

In a *paired* format an item holds two depths, as does a word of the left-hand side (see `narrow.py`), and one
instruction takes both. That doubles the speed.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from specserve.backends.cpu.simd import (
    F32,
    FLOATS,
    HAS_BF16_DOT,
    I8,
    I32,
    I64,
    INTS,
    LANES,
    SHORTS,
    address,
    call,
    emit_bf16_dot,
    emit_fma,
    emit_int16_dot,
    emit_load,
    emit_pin,
    emit_splat,
    emit_store,
    index,
    kernel,
    primitive,
)
from specserve.core.arrays import Floats

HALF = 2 * LANES
STRIP = 2 * HALF
BF16, FP16, FP32, INT8_PAIRS, BF16_PAIRS = range(5)
FORMATS = {"bfloat16": BF16, "float16": FP16, "float32": FP32}
ITEM_BYTES = (2, 2, 4, 2, 4)
_MULTIPLY_ADDS = (emit_fma, emit_fma, emit_fma, emit_int16_dot, emit_bf16_dot)

# A tile's sums stay in registers: 12 of AVX2's 16, or 24 of the 32 that AVX-512 and NEON have. A few rows
# take a whole strip at once, since they need that many independent sums to hide the latency of a
# multiply-add. More rows take it half by half.
WIDE_ROWS, TILE_ROWS = (2, 6) if LANES == 8 else (6, 12)

# A core draws more from memory through several long streams than through one. So a weight matrix is
# [2 halves, PLANES, strips, depth / PLANES, HALF], with depth k in plane k % PLANES.
PLANES = 4
_PREFETCH_BYTES, _LINE_BYTES = 2048, 64

# Gives the address of one half of a strip at one depth, and an address to prefetch. Its arguments are the
# builder, the strip's address, the product's `spacing`, the item size, the half, the loop's turn, and the
# step within that turn.
_Locate = Callable[[Any, Any, Any, int, Any, Any, int], tuple[Any, Any]]


def _emit_address(builder: Any, base: Any, *terms: tuple[Any, Any]) -> Any:
    """`base` plus each count times its stride in bytes."""
    pointer = builder.inttoptr(base, I8.as_pointer())
    for term in terms:
        count, stride = (I64(part) if isinstance(part, int) else part for part in term)
        pointer = builder.gep(pointer, [builder.mul(count, stride)])
    return pointer


def _in_weights(
    builder: Any, strip: Any, spacing: Any, size: int, half: Any, turn: Any, plane: int
) -> tuple[Any, Any]:
    """`spacing` is the distance between planes."""
    stream = builder.add(builder.mul(half, I64(PLANES)), I64(plane))
    here = _emit_address(builder, strip, (stream, spacing), (turn, HALF * size))
    return here, builder.gep(here, [I64(_PREFETCH_BYTES)])


def _in_page(
    builder: Any, strip: Any, spacing: Any, size: int, half: Any, turn: Any, _: int
) -> tuple[Any, Any]:
    """A strip of the KV cache is plainly [depth, STRIP]. `spacing` is the distance to the next one read."""
    here = _emit_address(builder, strip, (half, HALF * size), (turn, STRIP * size))
    return here, builder.gep(here, [spacing])


def _emit_decode(builder: Any, form: int, source: Any) -> list[Any]:
    """The HALF items at `source`, as two vectors of fp32 or of pairs. Every conversion is exact."""

    def packed(kind: Any, number: int) -> Any:
        start = builder.gep(source, [I64(number * LANES * ITEM_BYTES[form])])
        return emit_load(builder, start, ir.VectorType(kind, LANES))

    if form == BF16:  # a word holds columns j and j + LANES, so a shift or a mask makes either a float
        words = packed(I32, 0)
        low, high = builder.shl(words, INTS([16] * LANES)), builder.and_(words, INTS([-65536] * LANES))
        return [builder.bitcast(low, FLOATS), builder.bitcast(high, FLOATS)]
    if form == FP16:
        return [builder.fpext(packed(ir.HalfType(), number), FLOATS) for number in range(2)]
    if form == INT8_PAIRS:
        pairs = (builder.bitcast(packed(SHORTS.element, n), ir.VectorType(I8, 2 * LANES)) for n in range(2))
        return [builder.bitcast(builder.sext(each, SHORTS), FLOATS) for each in pairs]
    return [packed(F32, number) for number in range(2)]


def _emit_prefetch(builder: Any, start: Any, size: int) -> None:
    for line in range(0, size, _LINE_BYTES):
        to_read_into_l2 = I32(0), I32(2), I32(1)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.gep(start, [I64(line)]), *to_read_into_l2)


def _emit_tile(
    builder: Any, locate: _Locate, unroll: int, form: int, rows: int, values: Sequence[Any]
) -> None:
    left, left_stride, strip, spacing, half, turns, out, out_stride, carry = values
    halves = [I64(0), I64(1)] if rows <= WIDE_ROWS else [half]
    cells = [(row, column) for row in range(rows) for column in range(2 * len(halves))]
    targets = {
        (row, column): _emit_address(builder, out, (row, out_stride), (half, 4 * HALF), (column, 4 * LANES))
        for row, column in cells
    }
    sums = {cell: cgutils.alloca_once_value(builder, FLOATS([0.0] * LANES)) for cell in cells}
    with builder.if_then(cgutils.is_not_null(builder, carry)):
        for cell in cells:
            builder.store(emit_load(builder, targets[cell], FLOATS), sums[cell])
    with cgutils.for_range(builder, turns) as turn:
        for step in range(unroll):
            weights = []
            for part in halves:
                here, coming = locate(builder, strip, spacing, ITEM_BYTES[form], part, turn.index, step)
                _emit_prefetch(builder, coming, HALF * ITEM_BYTES[form])
                weights += _emit_decode(builder, form, here)
            for row in range(rows):
                source = _emit_address(builder, left, (row, left_stride), (turn.index, 4 * unroll), (step, 4))
                value = emit_splat(builder, emit_load(builder, source, F32))
                for column, weight in enumerate(weights):
                    total = _MULTIPLY_ADDS[form](builder, weight, value, builder.load(sums[row, column]))
                    builder.store(emit_pin(builder, total), sums[row, column])
    for cell in cells:
        total = builder.load(sums[cell])
        if form == INT8_PAIRS:
            total = builder.sitofp(builder.bitcast(total, INTS), FLOATS)
        emit_store(builder, targets[cell], total)


def _make_product(locate: _Locate, unroll: int, forms: Sequence[int]) -> Callable[..., None]:
    @primitive(types.void(*[index] * 11))
    def tile(builder: Any, form: Any, rows: Any, *values: Any) -> None:
        """Jumps to the loop that was unrolled for this format and number of rows."""
        done = builder.append_basic_block()
        switch = builder.switch(builder.add(builder.mul(rows, I64(len(ITEM_BYTES))), form), done)
        for known_rows in range(1, TILE_ROWS + 1):
            for known_form in forms:
                block = builder.append_basic_block()
                switch.add_case(I64(known_rows * len(ITEM_BYTES) + known_form), block)
                builder.position_at_end(block)
                _emit_tile(builder, locate, unroll, known_form, known_rows, values)
                builder.branch(done)
        builder.position_at_end(done)

    @kernel
    def product(
        left: Floats,
        start: int,
        rows: int,
        strip: int,
        spacing: int,
        form: int,
        depth: int,
        out: Floats,
        at: int,
        carry: int,
    ) -> None:
        """out[:rows, at : at + STRIP] = left[:rows, start : start + depth] x strip.

        If `carry` is not 0, the sums go on from what `out` holds, which integers cannot.
        """
        tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
        for half in range(2):
            for number in range(tiles):
                first = number * rows // tiles
                count = (number + 1) * rows // tiles - first
                if half and count <= WIDE_ROWS:
                    continue
                source, target = address(left[first]) + 4 * start, address(out[first]) + 4 * at
                tile(
                    form,
                    count,
                    source,
                    left.strides[0],
                    strip,
                    spacing,
                    half,
                    depth // unroll,
                    target,
                    out.strides[0],
                    carry,
                )

    return product


times_weights = _make_product(
    _in_weights, PLANES, [BF16, FP16, FP32, INT8_PAIRS] + [BF16_PAIRS] * HAS_BF16_DOT
)
times_page = _make_product(_in_page, 1, (FP16, FP32))
