"""Weights that stay floats, and the KV cache. The tile widens them in registers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from specserve.backends.cpu import simd
from specserve.backends.cpu.formats.base import Format, Packed, Rounding
from specserve.backends.cpu.simd import F32, FLOATS, HALF, I32, INTS, LANES, PANEL, emit_address, emit_load
from specserve.backends.cpu.tile import Tile, emit_prefetch, new_planes
from specserve.core.arrays import Array
from specserve.models.weight import FLOAT8_SPAN, Weight

_PLANES = 4  # A turn takes so many items of K, each from its own plane.
# A word holds the columns j and j + LANES, so a shift or a mask makes a float of either.
_BF16_ORDER = np.arange(PANEL).reshape(2, 2, LANES).transpose(0, 2, 1).ravel()


@dataclass(frozen=True)
class FloatFormat(Format):
    """An *item* is what a lane multiplies at once: a weight, or in a paired format those of two k."""

    name: str
    dtype: str
    item_bytes: int
    emit_decode: Callable[[Any, Any], list[Any]]  # It loads HALF items from an address, as two vectors.
    arrange: Callable[[Array], Array] = np.asarray  # It turns [panels, PANEL, K] values into items.
    emit_multiply_add: Callable[[Any, Any, Any, Any], Any] = simd.emit_fma
    rounding: Rounding | None = None

    def pack(self, rows: Array, weight: Weight) -> Packed:
        values = (weight.decode(rows) if weight.decode else rows).astype(self.dtype, copy=False)
        bits = values.view(f"u{values.itemsize}")  # Numpy moves integers much faster than bfloat16.
        items = self.arrange(bits.reshape(-1, PANEL, bits.shape[1]))
        if spare := -items.shape[2] % _PLANES:
            items = np.pad(items, ((0, 0), (0, 0), (0, spare)))
        planes = new_planes(_PLANES, len(items), items.shape[2] // _PLANES, items.dtype)
        planes[...] = items.reshape(len(items), 2, HALF, -1, _PLANES).transpose(1, 4, 0, 3, 2)
        return Packed(planes, np.empty((1, 0)), planes.shape[3])

    def emit_loop(self, builder: Any, tile: Tile) -> None:
        self._emit_sums(builder, tile, _PLANES, self._emit_weights, carry=simd.I64(0))

    def emit_cache_loop(self, builder: Any, tile: Tile) -> None:
        self._emit_sums(builder, tile, 1, self._emit_cached, carry=tile.extra)

    def _emit_weights(self, builder: Any, tile: Tile, turn: Any, step: int) -> Iterator[Any]:
        size = HALF * self.item_bytes
        for half in tile.halves:
            plane = emit_address(builder, tile.panel, (half, _PLANES, tile.spacing), (step, tile.spacing))
            emit_prefetch(builder, here := emit_address(builder, plane, (turn, size)), size)
            yield from self.emit_decode(builder, here)

    def _emit_cached(self, builder: Any, tile: Tile, turn: Any, step: int) -> Iterator[Any]:
        """A panel of the KV cache is just [K, PANEL]."""
        size = HALF * self.item_bytes
        for half in tile.halves:
            here = emit_address(builder, tile.panel, (half, size), (turn, 2 * size))
            emit_prefetch(builder, here, size, ahead=tile.spacing)
            yield from self.emit_decode(builder, here)

    def _emit_sums(
        self, builder: Any, tile: Tile, steps: int, emit_right: Callable[..., Iterator[Any]], carry: Any
    ) -> None:
        targets = {cell: tile.emit_target(builder, *cell) for cell in tile.cells}
        sums = {cell: cgutils.alloca_once_value(builder, FLOATS([0.0] * LANES)) for cell in targets}
        with builder.if_then(cgutils.is_not_null(builder, carry)):
            for cell, target in targets.items():
                builder.store(emit_load(builder, target, FLOATS), sums[cell])
        with cgutils.for_range(builder, tile.turns) as turn:
            for step in range(steps):
                weights = list(emit_right(builder, tile, turn.index, step))
                for row in range(tile.rows):
                    at = (row, tile.left_stride), (turn.index, 4 * steps), (step, 4)
                    left = simd.emit_splat(
                        builder, emit_load(builder, emit_address(builder, tile.left, *at), F32)
                    )
                    for column, weight in enumerate(weights):
                        total = self.emit_multiply_add(builder, weight, left, builder.load(sums[row, column]))
                        builder.store(simd.emit_pin(builder, total), sums[row, column])
        for cell, target in targets.items():
            simd.emit_store(builder, target, builder.load(sums[cell]))


class _Float8(FloatFormat):
    """The tile multiplies each weight by its scale, so the sums are those of the widened matrix."""

    def pack(self, rows: Array, weight: Weight) -> Packed:
        planes, _, turns = super().pack(rows["values"], Weight("", self.dtype, weight.shape, weight.read))
        scales = 256 * rows["scales"].reshape(len(rows) // PANEL, PANEL, -1).swapaxes(1, 2)
        return Packed(planes, scales.reshape(len(scales), -1).copy(), turns)

    def _emit_weights(self, builder: Any, tile: Tile, turn: Any, step: int) -> Iterator[Any]:
        span = builder.udiv(turn, simd.I64(FLOAT8_SPAN // _PLANES))
        scales = emit_address(builder, tile.extra, (span, 4 * PANEL))
        for column, weight in enumerate(super()._emit_weights(builder, tile, turn, step)):
            yield builder.fmul(
                weight, emit_load(builder, tile.emit_column(builder, scales, column, 4), FLOATS)
            )


def _emit_pair(kind: Any, builder: Any, source: Any) -> list[Any]:
    vector = ir.VectorType(kind, LANES)
    first = builder.bitcast(source, vector.as_pointer())
    return [emit_load(builder, builder.gep(first, [I32(number)]), vector) for number in range(2)]


def _emit_halves(builder: Any, source: Any) -> list[Any]:
    return [builder.fpext(each, FLOATS) for each in _emit_pair(ir.HalfType(), builder, source)]


def _emit_bf16(builder: Any, source: Any) -> list[Any]:
    words = emit_load(builder, source, INTS)
    low, high = builder.shl(words, INTS([16] * LANES)), builder.and_(words, INTS([-65536] * LANES))
    return [builder.bitcast(low, FLOATS), builder.bitcast(high, FLOATS)]


def _emit_e4m3(builder: Any, source: Any) -> list[Any]:
    """In a float16's places, the same bits are a 256th of the value."""
    shorts, halves = ir.VectorType(simd.I16, LANES), ir.VectorType(ir.HalfType(), LANES)
    moved = (
        builder.shl(builder.sext(each, shorts), shorts(7)) for each in _emit_pair(simd.I8, builder, source)
    )
    return [
        builder.fpext(builder.bitcast(builder.and_(each, shorts(~0x4000)), halves), FLOATS) for each in moved
    ]


def _emit_round_to_bf16(builder: Any, source: Any, target: Any) -> None:
    """Rounds to the nearest, and a tie to even."""
    bits, target = emit_load(builder, emit_address(builder, source), INTS), emit_address(builder, target)
    bias = builder.add(builder.and_(builder.lshr(bits, INTS(16)), INTS(1)), INTS(0x7FFF))
    rounded = builder.lshr(builder.add(bits, bias), INTS(16))
    simd.emit_store(builder, target, builder.trunc(rounded, ir.VectorType(simd.I16, LANES)))


def _in_pairs(values: Array) -> Array:
    even = np.pad(values, ((0, 0), (0, 0), (0, 1))) if values.shape[2] % 2 else values
    return np.ascontiguousarray(even).view(np.uint32)


_emit_words = partial(_emit_pair, F32)
_TO_BF16 = Rounding("bfloat16", LANES, 2 * LANES, _emit_round_to_bf16, is_interleaved=False)

FLOAT_FORMATS = {
    each.name: each
    for each in (
        FloatFormat("bfloat16", "bfloat16", 2, _emit_bf16, lambda bits: bits[:, _BF16_ORDER]),
        FloatFormat("float16", "float16", 2, _emit_halves),
        FloatFormat("float32", "float32", 4, _emit_words),
        _Float8("float8", "uint8", 1, _emit_e4m3),
        # For `activation_dtype: bfloat16`, one instruction takes two k, which doubles the speed.
        FloatFormat("bfloat16_dot", "bfloat16", 4, _emit_words, _in_pairs, simd.emit_bf16_dot, _TO_BF16),
    )
}
