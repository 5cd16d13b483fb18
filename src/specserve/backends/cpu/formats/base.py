"""What a format of weights gives the tile."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from specserve.backends.cpu.simd import emit_fma
from specserve.core.arrays import Array, Floats


@dataclass(frozen=True)
class Format:
    """An *item* is what a lane multiplies at once: a weight, or in a paired format those of two k."""

    name: str
    item_bytes: int
    # This turns [panels, PANEL, K] floats into items of that shape, and a scale for each output or for all.
    pack: Callable[[Array], tuple[Array, Floats | float]]
    # This emits the loading of HALF items from an address, as two vectors. Every conversion must be exact.
    emit_decode: Callable[[Any, Any], list[Any]]
    emit_multiply_add: Callable[[Any, Any, Any, Any], Any] = emit_fma
    # This kernel takes a row of inputs, its length in items, and a row to write. It writes a word for each
    # item, and in the row's last entry the unit that they count in. Without it, the inputs stay fp32.
    quantize_inputs: Callable[[Floats, int, Floats], None] | None = None
    emit_to_floats: Callable[[Any, Any], Any] = lambda builder, sums: sums


def in_pairs(values: Array) -> Array:
    """Joins the integers of each two k into one item."""
    even = np.pad(values, ((0, 0), (0, 0), (0, 1))) if values.shape[2] % 2 else values
    return np.ascontiguousarray(even).view(f"u{2 * values.itemsize}")
