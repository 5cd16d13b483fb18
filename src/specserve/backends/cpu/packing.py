"""Matrices laid out for the tile, and the kernel that multiplies by some of their panels."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from specserve.backends.cpu import simd
from specserve.backends.cpu.formats import FORMATS
from specserve.backends.cpu.formats.base import Format
from specserve.backends.cpu.jit import cacheable, entry_point, invoke, kernel
from specserve.backends.cpu.simd import HALF, LANES, PANEL, address, floats_at, index, load, splat
from specserve.backends.cpu.step import Step, rows_of
from specserve.backends.cpu.tile import PLANES, compile_tile, multiply_panel
from specserve.core.arrays import Array, Floats
from specserve.models.graph import Linear
from specserve.models.network import Weights

_SKEW_BYTES = 1088  # Planes lie so far apart, or their streams would compete for the same cache sets.


class Matrix(NamedTuple):
    """What a kernel knows of a packed matrix. An output is its sum, times its scale, plus its bias."""

    tile: int
    quantize_inputs: int  # an entry point, or 0
    planes: int
    scale: int
    bias: int
    plane_stride: int
    panel_stride: int
    items: int  # along K


class Packed(NamedTuple):
    planes: Array  # [2 * PLANES, outputs / PANEL, K / PLANES, HALF]
    scale: Floats
    bias: Floats
    format: Format

    def describe(self) -> Matrix:
        """The addresses are good for as long as this object lives."""
        quantize = _compile_quantizer(self.format).address if self.format.quantize_inputs else 0
        addresses = (part.ctypes.data for part in (self.planes, self.scale, self.bias))
        sizes = (*self.planes.strides[:2], self.planes.shape[2] * PLANES)
        return Matrix._make((compile_tile(self.format).address, quantize, *addresses, *sizes))


def pack(parts: Sequence[Linear], weights: Weights, format: str, group: int = 0) -> Packed:
    """Joins `parts` into one matrix. Without a `format`, it keeps the weights' own if they share one.

    With a `group`, so many outputs (a head) are padded to whole panels, and the parts follow each other.
    Without, the parts take turns, panel by panel.
    """
    stored = [weights[part.weight.name] for part in parts]
    own = {weight.format for weight in stored}
    chosen = FORMATS[format or (own.pop() if len(own) == 1 and own <= FORMATS.keys() else "float32")]

    def to_panels(array: Array) -> Array:
        """Turns [outputs, K] into [panels, PANEL, K]."""
        groups = array.reshape(-1, group or len(array), array.shape[1])
        if spare := -groups.shape[1] % PANEL:
            groups = np.concatenate([groups, np.zeros((len(groups), spare, array.shape[1]), array.dtype)], 1)
        return groups.reshape(-1, PANEL, array.shape[1])

    def join(arrays: Sequence[Array]) -> Array:
        if len(arrays) == 1:
            return arrays[0]
        return np.concatenate(arrays) if group else np.stack(arrays, 1).reshape(-1, *arrays[0].shape[1:])

    items, scales, biases = [], [], []
    for part, weight in zip(parts, stored, strict=True):
        packed, scale = chosen.pack(to_panels(weight.dequantize()))
        bias = weights[part.bias.name].dequantize() if part.bias else np.zeros(part.outputs)
        items.append(packed)
        scales.append(np.full(packed.shape[:2], scale, np.float32))
        biases.append(to_panels(bias.astype(np.float32)[:, None]))
    return Packed(_split_into_planes(join(items)), join(scales).ravel(), join(biases).ravel(), chosen)


def _split_into_planes(items: Array) -> Array:
    if spare := -items.shape[2] % PLANES:
        items = np.pad(items, ((0, 0), (0, 0), (0, spare)))
    source = items.reshape(len(items), 2, HALF, -1, PLANES).transpose(1, 4, 0, 3, 2)
    size = items.nbytes // (2 * PLANES)
    stride = -(-size // 64) * 64 + _SKEW_BYTES  # With whole cache lines, no vector straddles two.
    raw = np.empty(2 * PLANES * stride + 64, np.uint8)
    planes = raw[-raw.ctypes.data % 64 :][: 2 * PLANES * stride].reshape(2, PLANES, stride)[:, :, :size]
    planes = planes.view(items.dtype).reshape(source.shape)
    planes[...] = source
    return planes.reshape(2 * PLANES, *source.shape[2:])


def _quantize_row(source: int, items: int, target: int, width: int) -> None:
    quantize(floats_at(source, 2 * items), items, floats_at(target, width))  # type: ignore  # noqa: F821


@cache
def _compile_quantizer(format: Format) -> Any:
    assert format.quantize_inputs
    function = cacheable(_quantize_row, format.name, quantize=kernel(format.quantize_inputs))
    return entry_point(function, *[index] * 4)


@kernel
def project(step: Step, matrix: Matrix, x: int, rows: int, first: int, panels: int, thread: int) -> None:
    """Multiplies the tensor `x` by some panels, into the thread's `sums`: [rows, panels * PANEL]."""
    left, sums, quantized = rows_of(step, x), step.sums[thread], step.quantized[thread]
    if matrix.quantize_inputs:  # Each thread quantises the inputs for itself, which spares a phase.
        if step.quantized_for[thread, 0] != matrix.planes:
            step.quantized_for[thread, 0] = matrix.planes
            for row in range(rows):
                source, target = left[0] + row * left[1], address(quantized[row])
                invoke(matrix.quantize_inputs, source, matrix.items, target, quantized.shape[1])
        left = address(quantized[0]), quantized.strides[0]
    for panel in range(first, first + panels):
        column, weights = (panel - first) * PANEL, matrix.planes + panel * matrix.panel_stride
        out, at = (address(sums[0]) + 4 * column, sums.strides[0]), 4 * panel * PANEL
        multiply_panel(matrix.tile, left, rows, weights, matrix.plane_stride, matrix.items // PLANES, out, 0)
        scales, biases = floats_at(matrix.scale + at, PANEL), floats_at(matrix.bias + at, PANEL)
        for row in range(rows):
            unit = splat(quantized[row, quantized.shape[1] - 1] if matrix.quantize_inputs else np.float32(1))
            for lane in range(0, PANEL, LANES):
                scale = load(scales, lane) * unit
                bias = load(biases, lane)
                total = load(sums[row], column + lane)
                simd.store(sums[row], column + lane, simd.fma(total, scale, bias))
