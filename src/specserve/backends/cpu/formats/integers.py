"""Weights as blocks of integers (`models/blocks.py`). They meet inputs that are rounded to int8.

The 32 codes of a block take `bits` words for each output, a word in each plane. A *step* is four inputs.
The low bits of word s are step s. The bits above those, taken word after word, are the steps that remain.
"""

from collections import Counter
from collections.abc import Callable
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from specserve.backends.cpu import simd
from specserve.backends.cpu.formats.base import Format, Packed, Rounding
from specserve.backends.cpu.formats.dot import emit_short_dot
from specserve.backends.cpu.formats.inputs import Record
from specserve.backends.cpu.simd import FLOATS, HALF, I8, I64, INTS, LANES, PANEL, emit_address, emit_load
from specserve.backends.cpu.tile import Cell, Tile, emit_prefetch, new_planes
from specserve.core.arrays import Array
from specserve.models.blocks import BLOCK, Blocks, Layout
from specserve.models.weight import Weight

_BYTES = 0x01010101  # Times a mask, this repeats it in each byte of a word.
# There are many planes, so each is fetched less far ahead than a float's. A drafter's matrices are short, and
# the start of a plane, as far as this, is never fetched ahead.
_PREFETCH_BYTES = 384 if LANES == 8 else 1024
_CHUNK_WEIGHTS = 2**20  # So many are packed at a time, which keeps the copies in the CPU's cache.


class IntegerFormat(Format):
    def __init__(self, layout: Layout) -> None:
        self.name, self.layout, self.record = "_".join(map(str, layout)), layout, Record(layout)
        self.rounding = Rounding(self.name, layout.span, self.record.size, self.record.emit_rounding, True)
        # A span's factors for a panel are subscales, suboffsets in pairs, scales, and offsets.
        small = PANEL * (layout.subspan and layout.span // layout.subspan)
        large = PANEL * np.dtype(layout.scale_dtype).itemsize
        sizes = small, small * layout.has_offsets, large, large * layout.has_offsets
        self.suboffsets, self.scales, self.offsets, self.factor_bytes = accumulate(sizes)

    def pack(self, rows: Array, weight: Weight) -> Packed:
        assert weight.coding
        layout, panels, spans = self.layout, len(rows) // PANEL, -(-weight.shape[1] // self.layout.span)
        planes = new_planes(layout.bits, panels, spans * layout.span // BLOCK, np.uint32)
        factors = np.empty((panels, spans, self.factor_bytes), np.uint8)
        count = max(1, _CHUNK_WEIGHTS // (PANEL * weight.shape[1]))
        for first in range(0, panels, count):
            blocks = weight.coding.unpack(rows[first * PANEL : (first + count) * PANEL])
            words = _to_words(blocks.codes, layout.bits).reshape(planes.shape[3], layout.bits, -1, 2, HALF)
            planes[:, :, first : first + count] = words.transpose(3, 1, 2, 0, 4)
            factors[first : first + count] = self._to_factors(blocks, spans)
        return Packed(planes, factors.reshape(panels, -1), spans)

    def emit_loop(self, builder: Any, tile: Tile) -> None:
        _Loop(self, builder, tile).emit()

    def _to_factors(self, blocks: Blocks, spans: int) -> Array:
        dtype, panels, fields = self.layout.scale_dtype, blocks.scales.shape[1] // PANEL, []
        kinds = (blocks.subscales, "i1", 1), (blocks.suboffsets, "i1", 2), (blocks.scales, dtype, 1)
        for values, kind, run in (*kinds, (blocks.offsets, dtype, 1)):
            if values is not None:
                ordered = values.reshape(spans, -1, run, panels, PANEL).transpose(3, 0, 1, 4, 2)
                fields.append(np.ascontiguousarray(ordered, kind).reshape(panels, spans, -1).view(np.uint8))
        return np.concatenate(fields, axis=2)


def _to_words(codes: Array, bits: int) -> Array:
    """[blocks, bits, outputs]"""
    steps = codes.reshape(-1, 8, codes.shape[1])
    if bits == 8:
        return steps
    words = np.zeros((len(steps), bits, codes.shape[1]), np.uint32)
    for step in range(8):
        for word, shift, mask in _pieces(step, bits):
            words[:, word] |= (steps[:, step] & np.uint32(mask * _BYTES)) << max(shift, 0) >> max(-shift, 0)
    return words


def _pieces(step: int, bits: int) -> list[tuple[int, int, int]]:
    """A piece of a step's codes has its word, how far up it was moved, and its bits of the code."""
    if step < bits:
        return [(step, 0, 2**bits - 1)]
    masks: Counter[tuple[int, int]] = Counter()
    for bit in range(bits):
        word, place = divmod((step - bits) * bits + bit, 8 - bits)
        masks[word, bits + place - bit] += 1 << bit
    return [(*place, mask) for place, mask in masks.items()]


class _Loop:
    """Emits a tile. A turn is a span. The integer sums fill the registers, so floats stay on the stack."""

    def __init__(self, format: IntegerFormat, builder: Any, tile: Tile) -> None:
        self.format, self.layout, self.record = format, format.layout, format.record
        self.builder, self.tile, self.columns = builder, tile, range(2 * len(tile.halves))
        self.totals, self.subtotals = self._new_sums(), self._new_sums()

    def emit(self) -> None:
        builder, tile, layout, size = self.builder, self.tile, self.layout, self.format.factor_bytes
        share = size * BLOCK // layout.span
        with cgutils.for_range(builder, tile.turns) as span:
            self.inputs = emit_address(builder, tile.left, (span.index, tile.rows * self.record.size))
            self.factors = emit_address(builder, tile.extra, (span.index, size))
            with cgutils.for_range(builder, I64(layout.span // BLOCK)) as block:
                # Each block fetches a share of the factors, since all at once would hold up the loop.
                own = emit_address(builder, self.factors, (block.index, share))
                emit_prefetch(builder, own, share, max(size, _PREFETCH_BYTES))
                at = (span.index, layout.span // BLOCK * 4 * HALF), (block.index, 4 * HALF)
                for first in range(0, BLOCK, self.record.group):
                    sums = self._sum_group(emit_address(builder, tile.panel, *at), block.index, first)
                    self._scale_group(sums, block.index, first)
            if layout.subspan:
                self._end_subscaled_span()
            elif layout.has_offsets:
                offsets = [builder.fneg(each) for each in self._floats(self.format.offsets)]
                self._add(
                    self.totals, lambda row, at: (offsets[at], self._input(row, FLOATS, self.record.sums))
                )
        for cell, total in self.totals.items():
            simd.emit_store(builder, tile.emit_target(builder, *cell), builder.load(total))

    def _sum_group(self, words: Any, block: Any, first: int) -> dict[Cell, Any]:
        builder, record, dot, sums = self.builder, self.record, self.record.dot, dict[Cell, Any]()
        place = record.starts + 4 * first // record.group, (block, 4 * BLOCK // record.group)
        for row in range(self.tile.rows):
            start = self._input(row, INTS, *place) if self.layout.zero else INTS(0)
            sums |= {(row, column): start for column in self.columns}
        for step in range(first // 4, (first + record.group) // 4):
            words = simd.emit_opaque(builder, words)  # Loading a word again takes fewer registers.
            weights = [dot.emit_weights(builder, self._codes(words, step, each)) for each in self.columns]
            for row in range(self.tile.rows):
                inputs = self._input(row, INTS, 4 * step, (block, BLOCK))
                for at, each in enumerate(weights):
                    sums[row, at] = simd.emit_pin(builder, dot.emit_add(builder, sums[row, at], each, inputs))
        return sums

    def _codes(self, words: Any, step: int, column: int) -> Any:
        builder, tile, bits = self.builder, self.tile, self.layout.bits

        def field(plane: int, shift: int, mask: int) -> Any:
            planes = (tile.halves[column // 2], bits, tile.spacing), (plane, tile.spacing)
            here = emit_address(builder, words, *planes, (column % 2, 4 * LANES))
            emit_prefetch(builder, here, step < bits and column * LANES % 16 == 0, _PREFETCH_BYTES)
            moved = (builder.lshr if shift > 0 else builder.shl)(
                emit_load(builder, here, INTS), INTS(abs(shift))
            )
            return builder.and_(moved, INTS(mask * _BYTES))

        return reduce(builder.or_, (field(*piece) for piece in _pieces(step, bits)))

    def _scale_group(self, sums: dict[Cell, Any], block: Any, first: int) -> None:
        builder, subspan, dot = self.builder, self.layout.subspan, self.record.dot

        def as_floats(row: int, column: int) -> Any:
            return builder.sitofp(dot.emit_finish(builder, sums[row, column]), FLOATS)

        if subspan:
            at = (block, BLOCK // subspan * PANEL), (first // subspan, PANEL)
            subscales = [dot.emit_subscales(builder, each) for each in self._factors(I8, 1, *at)]
            for (row, column), total in self.subtotals.items():
                added = dot.emit_scale(builder, builder.load(total), sums[row, column], subscales[column])
                builder.store(simd.emit_pin(builder, added), total)
        else:
            scales, unit = self._floats(self.format.scales), (FLOATS, self.record.units, (block, 4))
            self._add(
                self.totals,
                lambda row, at: (as_floats(row, at), builder.fmul(scales[at], self._input(row, *unit))),
            )

    def _end_subscaled_span(self) -> None:
        builder, format, layout = self.builder, self.format, self.layout
        taken = dict.fromkeys(self.totals, INTS(0))
        for pair in range(layout.has_offsets * layout.span // layout.subspan // 2):
            pairs = self._factors(I8, 1, (1, format.suboffsets), (pair, 2 * PANEL), run=2)
            suboffsets = [builder.bitcast(builder.sext(each, simd.SHORTS), INTS) for each in pairs]
            for (row, at), total in taken.items():
                sums = self._input(row, INTS, self.record.sums + 4 * pair)
                taken[row, at] = simd.emit_pin(builder, emit_short_dot(builder, total, suboffsets[at], sums))
        scales, offsets = self._floats(format.scales), layout.has_offsets and self._floats(format.offsets)

        def factors(row: int, at: int) -> tuple[Any, Any]:
            subtotal = self.record.dot.emit_subtotal(builder, builder.load(self.subtotals[row, at]))
            value = builder.fmul(subtotal, scales[at])
            builder.store(FLOATS(0), self.subtotals[row, at])
            if offsets:
                value = simd.emit_fma(
                    builder, builder.sitofp(taken[row, at], FLOATS), builder.fneg(offsets[at]), value
                )
            return value, self._input(row, FLOATS, self.record.units)

        self._add(self.totals, factors)

    def _add(self, sums: dict[Cell, Any], factors: Callable[[int, int], tuple[Any, Any]]) -> None:
        for cell, total in sums.items():
            added = simd.emit_fma(self.builder, *factors(*cell), self.builder.load(total))
            self.builder.store(simd.emit_pin(self.builder, added), total)

    def _input(self, row: int, kind: Any, offset: int, *terms: tuple[Any, int]) -> Any:
        """A word of the row's record, in every lane."""
        source = emit_address(self.builder, self.inputs, (row, self.record.size), (1, offset), *terms)
        return simd.emit_splat(self.builder, emit_load(self.builder, source, kind.element))

    def _factors(self, kind: Any, size: int, *terms: tuple[Any, int], run: int = 1) -> list[Any]:
        """A vector for each column, with a `run` of items for each lane."""
        start, vector = emit_address(self.builder, self.factors, *terms), ir.VectorType(kind, run * LANES)
        places = (self.tile.emit_column(self.builder, start, each, run * size) for each in self.columns)
        return [emit_load(self.builder, place, vector) for place in places]

    def _floats(self, offset: int) -> list[Any]:
        if self.layout.scale_dtype == "float32":
            return self._factors(simd.F32, 4, (1, offset))
        return [self.builder.fpext(each, FLOATS) for each in self._factors(ir.HalfType(), 2, (1, offset))]

    def _new_sums(self) -> dict[Cell, Any]:
        builder, cells = self.builder, self.tile.cells
        start = simd.emit_opaque(builder, cgutils.alloca_once(builder, FLOATS, len(cells)))
        sums = {cell: builder.gep(start, [I64(number)]) for number, cell in enumerate(cells)}
        for each in sums.values():
            builder.store(FLOATS(0), each)
        return sums
