"""Matrices laid out for the tile, and the kernel that multiplies by some of their panels."""

from typing import NamedTuple

import numpy as np

from specserve.backends.cpu.formats.base import Format
from specserve.backends.cpu.jit import kernel
from specserve.backends.cpu.simd import LANES, PANEL, address, floats_at, load, store
from specserve.backends.cpu.step import Step, row_address, rows_of
from specserve.backends.cpu.tile import compile_tile, multiply_panel
from specserve.core.arrays import Array
from specserve.models.weight import Weight


class Matrix(NamedTuple):
    """What a kernel knows of a packed matrix."""

    x: int = 0  # the tensor that it multiplies
    tile: int = 0
    planes: int = 0
    plane_stride: int = 0
    panel_stride: int = 0
    scales: int = 0
    scale_stride: int = 0
    turns: int = 0
    bias: int = 0  # or 0


class PendingMatrix:
    """Stands for a `Matrix` in a kernel's params. The addresses are good for as long as this object lives."""

    def __init__(self, x: int, weight: Weight, bias: Weight | None, format: Format, group: int) -> None:
        """With a `group`, each so many outputs (a head) are padded to whole panels."""
        self.weight, self._x, self._stored_bias, self._format, self._group = weight, x, bias, format, group

    def pack(self) -> None:
        bias = self._stored_bias
        self._packed = self._format.pack(self._padded(self.weight.read()), self.weight)
        self._bias = self._padded(bias.dequantize().astype(np.float32)) if bias else None

    def describe(self) -> Matrix:
        (planes, scales, turns), format = self._packed, self._format
        tile, bias = compile_tile(format.name, format.emit_loop), self._bias
        places = planes.ctypes.data, *planes.strides[1:3], scales.ctypes.data, scales.strides[0]
        return Matrix._make((self._x, tile.address, *places, turns, 0 if bias is None else bias.ctypes.data))

    def _padded(self, rows: Array) -> Array:
        groups = rows.reshape(-1, self._group or len(rows), *rows.shape[1:])
        if spare := -groups.shape[1] % PANEL:
            groups = np.concatenate([groups, np.zeros((len(groups), spare, *rows.shape[1:]), rows.dtype)], 1)
        return groups.reshape(-1, *rows.shape[1:])


@kernel
def project(step: Step, matrix: Matrix, first: int, rows: int, panel: int, column: int, thread: int) -> None:
    """Multiplies some rows from `first` on by one panel, into the thread's `sums` from `column` on."""
    left, sums = (row_address(step, matrix.x, first), rows_of(step, matrix.x)[1]), step.sums[thread]
    weights, scales = matrix.planes + panel * matrix.panel_stride, matrix.scales + panel * matrix.scale_stride
    out = address(sums[0]) + 4 * column, sums.strides[0]
    multiply_panel(matrix.tile, left, rows, weights, matrix.plane_stride, matrix.turns, out, scales)
    biases = floats_at(matrix.bias + 4 * panel * PANEL, PANEL)
    for row in range(rows if matrix.bias else 0):
        for lane in range(0, PANEL, LANES):
            store(sums[row], column + lane, load(sums[row], column + lane) + load(biases, lane))
