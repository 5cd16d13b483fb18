"""Rounds a product's inputs to 16 bits, for the paired formats. A row's result depends on that row alone."""

import numpy as np

from specserve.backends.cpu.product import BF16_PAIRS
from specserve.backends.cpu.simd import (
    LANES,
    kernel,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store_bf16,
    store_int16,
)
from specserve.core.arrays import Floats

_LARGEST_SUM = 0.99 * 2**31  # the rest is for rounding


@kernel
def narrow(form: int, source: Floats, size: int, target: Floats) -> None:
    """`target` gets two values in each word, and in its spare last entry the unit that they count in."""
    if form == BF16_PAIRS:
        unit = np.float32(1)
        for at in range(0, size, LANES):
            store_bf16(target, at, load(source, at))
    else:
        unit = _finest_unit(source, size)
        for at in range(0, size, LANES):
            store_int16(target, at, load(source, at) * splat(1 / unit))
    target[len(target) - 1] = unit


@kernel
def _finest_unit(source: Floats, size: int) -> np.float32:
    """Each value must fit an int16, and any sum of products with int8 weights an int32 (Cauchy-Schwarz)."""
    peaks = squares = splat(0)
    for at in range(0, size, LANES):
        square = load(source, at) * load(source, at)
        peaks, squares = maximum(peaks, square), squares + square
    for_values = np.sqrt(lane_max(peaks)) / 32766
    for_sums = np.sqrt(lane_sum(squares) * size) * 127 / _LARGEST_SUM
    return np.float32(np.maximum(max(for_values, 1e-20), for_sums))  # a NaN goes on into the logits
