"""`quantization`, for targets and drafters: rounds a matrix to blocks, with a scale for each."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from specserve.backends.cpu import simd
from specserve.backends.cpu.jit import cacheable, kernel, python_entry
from specserve.backends.cpu.simd import LANES, ROUNDER, fma, load, maximum, splat, store
from specserve.core.arrays import Array, Floats
from specserve.core.errors import ConfigError
from specserve.models.blocks import BLOCK, Blocks, Coding, Layout
from specserve.models.weight import Weight


def quantized(weight: Weight, bits: int) -> Weight:
    coding = Coding(Layout(bits, zero=2 ** (bits - 1)), partial(_to_blocks, weight.origin, bits))
    return replace(weight, format=f"int{bits}", read=weight.dequantize, decode=None, coding=coding)


def _to_blocks(origin: str, bits: int, rows: Array) -> Blocks:
    outputs, inputs = rows.shape
    values = np.zeros((inputs + -inputs % BLOCK, outputs), np.float32)
    values[:inputs] = rows.view(f"u{rows.itemsize}").T.copy().view(rows.dtype)
    scales = np.empty((len(values) // BLOCK, outputs), np.float32)
    codes = np.empty((len(values) // 4, outputs), np.uint32)
    _compiled()(values, np.float32(2 ** (bits - 1)), scales, codes)
    if not np.abs(scales).max() <= np.finfo(np.float16).max:
        raise ConfigError(f"quantization: {origin} has weights that are too large, or are not numbers")
    return Blocks(codes, scales)


def _round_blocks(values: Floats, zero: np.float32, scales: Floats, codes: Array) -> None:
    """Each lane has an output's block, whose largest weight gets the lowest code.

    The scale is then fitted to the codes by least squares. An error counts by the square of its weight, since
    a model suffers most if its large weights shrink.
    """
    for block in range(len(scales)):
        own = values[block * BLOCK : (block + 1) * BLOCK]
        for at in range(0, values.shape[1], LANES):
            most = least = splat(0)
            for row in range(BLOCK):
                most, least = maximum(most, load(own[row], at)), maximum(least, splat(0) - load(own[row], at))
            peak = simd.if_greater(most, least, most, splat(0) - maximum(least, splat(1e-30)))
            products, squares, unit = splat(0), splat(1e-30), splat(1) / peak
            for row in range(BLOCK):
                share = load(own[row], at) * unit
                code = _nearest(share * splat(-zero), zero)
                term = code * share * share
                products, squares = fma(term, load(own[row], at), products), fma(term, code, squares)
                store(own[row], at, code + splat(zero))
            store(scales[block], at, products / squares)
    for word in range(len(codes)):
        for at in range(codes.shape[1]):
            packed = 0
            for byte in range(4):
                packed |= int(np.int32(values[4 * word + byte, at])) << 8 * byte
            codes[word, at] = packed


@kernel
def _nearest(value: Any, zero: np.float32) -> Any:
    whole, highest = value + splat(ROUNDER) - splat(ROUNDER), splat(zero - np.float32(1))
    return simd.if_greater(whole, highest, highest, whole)


@cache
def _compiled() -> Any:
    return python_entry(cacheable(_round_blocks))
