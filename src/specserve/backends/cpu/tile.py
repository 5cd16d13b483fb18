"""The register tile behind every matmul, attention's included.

A matmul's right-hand side is cut into *panels* of PANEL columns, in two halves of two vectors each. Each
output is a single chain of multiply-adds in order of K, whichever tile computes it, so a row's bits do not
depend on the other rows.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from specserve.backends.cpu import simd
from specserve.backends.cpu.formats.base import Format
from specserve.backends.cpu.jit import cacheable, entry_point, invoke, kernel
from specserve.backends.cpu.simd import FLOATS, HALF, I32, I64, LANES, PANEL, emit_load, index, primitive

# A tile's sums stay in registers: 12 of AVX2's 16, or 24 of the 32 that AVX-512 and NEON have. A few rows
# take a whole panel at once, since they need that many independent sums to hide the latency of a
# multiply-add. More rows take it half by half.
WIDE_ROWS, TILE_ROWS = (2, 6) if LANES == 8 else (6, 12)

# A core draws more from memory through several long streams than through one. So a weight matrix is
# [2 halves, PLANES, panels, K / PLANES, HALF], with index k in plane k % PLANES.
PLANES = 4
_PREFETCH_BYTES, _LINE_BYTES = 2048, 64

Rows = tuple[int, int]  # the address of a matrix of floats, and the bytes from one row to the next


def _emit_address(builder: Any, base: Any, *terms: tuple[Any, Any]) -> Any:
    """`base` plus each count times its stride in bytes."""
    pointer = builder.inttoptr(base, simd.I8.as_pointer())
    for term in terms:
        count, stride = (I64(part) if isinstance(part, int) else part for part in term)
        pointer = builder.gep(pointer, [builder.mul(count, stride)])
    return pointer


def _emit_prefetch(builder: Any, start: Any, size: int) -> None:
    for line in range(0, size, _LINE_BYTES):
        to_read_into_l2 = builder.gep(start, [I64(line)]), I32(0), I32(2), I32(1)
        simd.call(builder, "llvm.prefetch.p0", ir.VoidType(), *to_read_into_l2)


def _emit_tile(builder: Any, format: Format, is_kv_cache: bool, rows: int, values: Sequence[Any]) -> None:
    """`spacing` is the distance between planes. A panel of the KV cache is just [K, PANEL], and there it is
    the distance to the panel that is read next."""
    unroll, size = 1 if is_kv_cache else PLANES, format.item_bytes
    left, left_stride, panel, spacing, half, turns, out, out_stride, carry = values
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
                if is_kv_cache:
                    here = _emit_address(builder, panel, (part, HALF * size), (turn.index, PANEL * size))
                else:
                    stream = builder.add(builder.mul(part, I64(PLANES)), I64(step))
                    here = _emit_address(builder, panel, (stream, spacing), (turn.index, HALF * size))
                coming = builder.gep(here, [spacing if is_kv_cache else I64(_PREFETCH_BYTES)])
                _emit_prefetch(builder, coming, HALF * size)
                weights += format.emit_decode(builder, here)
            for row in range(rows):
                source = _emit_address(builder, left, (row, left_stride), (turn.index, 4 * unroll), (step, 4))
                value = simd.emit_splat(builder, emit_load(builder, source, simd.F32))
                for column, weight in enumerate(weights):
                    total = format.emit_multiply_add(builder, weight, value, builder.load(sums[row, column]))
                    builder.store(simd.emit_pin(builder, total), sums[row, column])
    for cell in cells:
        simd.emit_store(builder, targets[cell], format.emit_to_floats(builder, builder.load(sums[cell])))


def _enter_tile(a: int, b: int, c: int, d: int, e: int, f: int, g: int, h: int, i: int, j: int) -> None:
    tile(a, b, c, d, e, f, g, h, i, j)  # type: ignore[name-defined]  # noqa: F821 (`compile_tile` gives it)


@cache
def compile_tile(format: Format, is_kv_cache: bool = False) -> Any:
    """The entry point for `multiply_panel`. Only the formats in use are ever compiled."""

    @primitive(types.void(*[index] * 10))
    def tile(builder: Any, rows: Any, *values: Any) -> None:
        """Jumps to the loop that was unrolled for this number of rows."""
        done = builder.append_basic_block()
        switch = builder.switch(rows, done)
        for known_rows in range(1, TILE_ROWS + 1):
            block = builder.append_basic_block()
            switch.add_case(I64(known_rows), block)
            builder.position_at_end(block)
            _emit_tile(builder, format, is_kv_cache, known_rows, values)
            builder.branch(done)
        builder.position_at_end(done)

    return entry_point(cacheable(_enter_tile, f"{format.name}_{is_kv_cache}", tile=tile), *[index] * 10)


@kernel
def multiply_panel(
    tile: int, left: Rows, rows: int, panel: int, spacing: int, turns: int, out: Rows, carry: int
) -> None:
    """out[:rows, :PANEL] = left[:rows] x panel. `turns` is K, over PLANES for weights.

    If `carry` is not 0, the sums go on from what `out` holds, which integer formats cannot do.
    """
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    for half in range(2):
        for number in range(tiles):
            first = number * rows // tiles
            count = (number + 1) * rows // tiles - first
            if not half or count > WIDE_ROWS:
                source, target = left[0] + first * left[1], out[0] + first * out[1]
                invoke(tile, count, source, left[1], panel, spacing, half, turns, target, out[1], carry)
