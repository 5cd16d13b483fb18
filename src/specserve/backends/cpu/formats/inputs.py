"""The inputs of an integer matmul, rounded to int8. A row's result depends on that row alone."""

from typing import Any

from llvmlite import ir

from specserve.backends.cpu import simd
from specserve.backends.cpu.formats.dot import choose_dot
from specserve.backends.cpu.simd import F32, I8, I16, I32, emit_address, emit_load, emit_store
from specserve.models.blocks import BLOCK, Layout

_FLOATS, _INTS = ir.VectorType(F32, BLOCK), ir.VectorType(I32, BLOCK)


class Record:
    """One span of a row. It starts with the int8s, and the other fields lie at these offsets."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.dot = layout, choose_dot(layout)
        self.group = min(layout.subspan or BLOCK, self.dot.most_inputs)  # So many inputs make an integer sum.
        # As in llama.cpp, a span with subscales has one unit, which saves a multiplication for each sum.
        self.unit_span = layout.span if layout.subspan else BLOCK
        self.starts = layout.span  # for each group: see `Dot.emit_start`
        self.units = self.starts + 4 * layout.span // self.group  # the float that an int8 counts in
        # The offsets meet an int16 sum for each subspan, or without those the span's sum as a float.
        self.sums = self.units + 4 * layout.span // self.unit_span
        self.size = self.sums + layout.has_offsets * (2 * layout.span // (layout.subspan or layout.span // 2))

    def emit_rounding(self, builder: Any, source: Any, target: Any) -> None:
        def store(offset: int, value: Any) -> None:
            emit_store(builder, emit_address(builder, target, (1, offset)), value)

        def pieces(first: int, values: Any, size: int) -> list[tuple[int, Any]]:
            starts = range(0, BLOCK, size)
            return [
                ((first + at) // size, simd.emit_lanes(builder, values, range(at, at + size)))
                for at in starts
            ]

        layout, total = self.layout, F32(0)
        for start in range(0, layout.span, self.unit_span):
            firsts = range(start, start + self.unit_span, BLOCK)
            blocks = [emit_load(builder, emit_address(builder, source, (at, 4)), _FLOATS) for at in firsts]
            unit, rounded = _emit_round(builder, blocks)
            store(self.units + 4 * start // self.unit_span, unit)
            for first, values in zip(firsts, rounded, strict=True):
                store(first, builder.trunc(values, ir.VectorType(I8, BLOCK)))
                for number, group in pieces(first, values, self.group):
                    store(self.starts + 4 * number, self.dot.emit_start(builder, group))
                for number, group in pieces(first, values, layout.subspan or BLOCK) * layout.has_offsets:
                    added = simd.emit_reduce(builder, "add", group)
                    if layout.subspan:
                        store(self.sums + 2 * number, builder.trunc(added, I16))
                    else:
                        total = builder.fadd(total, builder.fmul(builder.sitofp(added, F32), unit))
                        store(self.sums, total)


def _emit_round(builder: Any, blocks: list[Any]) -> tuple[Any, list[Any]]:
    """The peak is found among the floats' bits, where a NaN is the largest, and so goes on to the logits."""
    peaks = _INTS(2**26)  # The inverse of this least peak is still finite.
    for block in blocks:
        sizes = builder.and_(builder.bitcast(block, _INTS), _INTS(2**31 - 1))
        peaks = builder.select(builder.icmp_signed(">", sizes, peaks), sizes, peaks)
    peak = builder.bitcast(simd.emit_reduce(builder, "smax", peaks), F32)
    inverse, rounder = simd.emit_splat(builder, builder.fdiv(F32(127), peak), BLOCK), _FLOATS(simd.ROUNDER)
    shifted = (builder.fadd(builder.fmul(block, inverse), rounder) for block in blocks)
    rounded = [builder.sub(*(builder.bitcast(n, _INTS) for n in (each, rounder))) for each in shifted]
    return builder.fmul(peak, F32(1 / 127)), rounded
