"""The register tile behind every matmul, attention's included. Each format emits its own loop for it.

A matmul's right-hand side is cut into *panels* of PANEL columns, in two halves of two vectors each. Each
output is a single chain of sums in order of K, whichever tile computes it, so a row's bits do not depend on
the other rows.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from specserve.backends.cpu import simd
from specserve.backends.cpu.jit import cacheable, entry_point, invoke, kernel
from specserve.backends.cpu.simd import HALF, I32, I64, LANES, emit_address, index, primitive
from specserve.core.arrays import Array

# A tile's sums stay in registers: 12 of AVX2's 16, or 24 of the 32 that AVX-512 and NEON have. A few rows
# take a whole panel at once, since they need that many independent sums to hide the latency of a
# multiply-add. More rows take it half by half.
WIDE_ROWS, TILE_ROWS = (2, 6) if LANES == 8 else (6, 12)

PREFETCH_BYTES, _LINE_BYTES = 2048, 64
_SKEW_BYTES = 1088  # Planes lie so far apart, or their streams would compete for the same cache sets.

Rows = tuple[int, int]  # the address of a matrix, and the bytes from one row to the next
Cell = tuple[int, int]  # a row, and one of its vectors of outputs


class Tile(NamedTuple):
    """What a format's loop is given: the number of rows, and then values of the IR."""

    rows: int
    left: Any
    left_stride: Any
    panel: Any
    spacing: Any  # the bytes between planes, or in the KV cache to the panel that is read next
    half: Any
    turns: Any
    out: Any
    out_stride: Any
    extra: Any  # the address of the panel's scales, or in the KV cache whether sums go on from `out`

    @property
    def halves(self) -> list[Any]:
        return [I64(0), I64(1)] if self.rows <= WIDE_ROWS else [self.half]

    @property
    def cells(self) -> list[Cell]:
        return [(row, column) for row in range(self.rows) for column in range(2 * len(self.halves))]

    def emit_column(self, builder: Any, start: Any, column: int, item_bytes: int) -> Any:
        """Where a vector's items lie among PANEL of them."""
        return emit_address(builder, start, (self.half, item_bytes * HALF), (column, item_bytes * LANES))

    def emit_target(self, builder: Any, row: int, column: int) -> Any:
        return self.emit_column(builder, emit_address(builder, self.out, (row, self.out_stride)), column, 4)


def emit_prefetch(builder: Any, start: Any, size: int, ahead: Any = PREFETCH_BYTES) -> None:
    for line in range(0, size, _LINE_BYTES):
        to_read_into_l2 = emit_address(builder, start, (1, ahead), (1, line)), I32(0), I32(2), I32(1)
        simd.call(builder, "llvm.prefetch.p0", ir.VoidType(), *to_read_into_l2)


def new_planes(count: int, panels: int, turns: int, dtype: Any) -> Array:
    """[2 halves, count, panels, turns, HALF]. A core draws more from memory through several long streams."""
    size = panels * turns * HALF * np.dtype(dtype).itemsize
    stride = -(-size // 64) * 64 + _SKEW_BYTES  # With whole cache lines, no vector straddles two.
    raw = np.empty(2 * count * stride + 64, np.uint8)
    planes = raw[-raw.ctypes.data % 64 :][: 2 * count * stride].reshape(2, count, stride)[:, :, :size]
    return np.reshape(planes.view(dtype), (2, count, panels, turns, HALF))


def _enter_tile(a: int, b: int, c: int, d: int, e: int, f: int, g: int, h: int, i: int, j: int) -> None:
    tile(a, b, c, d, e, f, g, h, i, j)  # type: ignore[name-defined]  # noqa: F821 (`compile_tile` gives it)


@cache
def compile_tile(name: str, emit_loop: Callable[[Any, Tile], None]) -> Any:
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
            emit_loop(builder, Tile(known_rows, *values))
            builder.branch(done)
        builder.position_at_end(done)

    return entry_point(cacheable(_enter_tile, name, tile=tile), *[index] * 10)


@kernel
def tile_around(row: int, rows: int) -> tuple[int, int]:
    """The first row of the tile that `row` falls in, and its count. Rows are shared out evenly."""
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    number = ((row + 1) * tiles - 1) // rows
    return number * rows // tiles, (number + 1) * rows // tiles - number * rows // tiles


@kernel
def multiply_panel(
    tile: int, left: Rows, rows: int, panel: int, spacing: int, turns: int, out: Rows, extra: int
) -> None:
    """out[:rows, :PANEL] = left[:rows] x panel, in `turns` of the format's loop."""
    for half in range(1 + (rows > WIDE_ROWS)):
        first = 0
        while first < rows:
            count = rows if rows <= TILE_ROWS else tile_around(first, rows)[1]
            if not half or count > WIDE_ROWS:
                source, target = left[0] + first * left[1], out[0] + first * out[1]
                invoke(tile, count, source, left[1], panel, spacing, half, turns, target, out[1], extra)
            first += count
