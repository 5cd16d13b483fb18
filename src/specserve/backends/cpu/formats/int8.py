"""8-bit weights with a scale for each output. They meet 16-bit inputs, so one instruction takes two k."""

from typing import Any

import numpy as np
from llvmlite import ir

from specserve.backends.cpu import simd
from specserve.backends.cpu.formats.base import Format, in_pairs
from specserve.backends.cpu.jit import kernel
from specserve.backends.cpu.simd import FLOATS, I8, I64, INTS, LANES, SHORTS, load, splat
from specserve.core.arrays import Array, Floats

_LARGEST_SUM = 0.99 * 2**31  # The rest is left for rounding.


def _pack(values: Array) -> tuple[Array, Floats]:
    exact = values.astype(np.float32)
    scale = np.maximum(np.abs(exact).max(axis=2) / np.float32(127), np.float32(1e-30))
    return in_pairs(np.rint(exact / scale[..., None]).astype(np.int8)), scale


def _emit_decode(builder: Any, source: Any) -> list[Any]:
    starts = (builder.gep(source, [I64(number * 2 * LANES)]) for number in range(2))
    pairs = (simd.emit_load(builder, start, ir.VectorType(I8, 2 * LANES)) for start in starts)
    return [builder.bitcast(builder.sext(each, SHORTS), FLOATS) for each in pairs]


def _emit_to_floats(builder: Any, sums: Any) -> Any:
    return builder.sitofp(builder.bitcast(sums, INTS), FLOATS)


def round_to_int16(source: Floats, items: int, target: Floats) -> None:
    """A row's result depends on that row alone."""
    unit = _finest_unit(source, 2 * items)
    for at in range(0, 2 * items, LANES):
        simd.store_int16(target, at, load(source, at) * splat(1 / unit))
    target[len(target) - 1] = unit


@kernel
def _finest_unit(source: Floats, size: int) -> np.float32:
    """Each value must fit an int16, and any sum of products with int8 weights an int32 (Cauchy-Schwarz)."""
    peaks = squares = splat(0)
    for at in range(0, size, LANES):
        square = load(source, at) * load(source, at)
        peaks, squares = simd.maximum(peaks, square), squares + square
    for_values = np.sqrt(simd.lane_max(peaks)) / 32766
    for_sums = np.sqrt(simd.lane_sum(squares) * size) * 127 / _LARGEST_SUM
    return np.float32(np.maximum(max(for_values, 1e-20), for_sums))  # A NaN goes on into the logits.


INT8 = Format("int8", 2, _pack, _emit_decode, simd.emit_int16_dot, round_to_int16, _emit_to_floats)
