"""Weights laid out for `product.times_weights`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from specserve.backends.cpu.product import BF16_PAIRS, FORMATS, HALF, INT8_PAIRS, PLANES, STRIP
from specserve.backends.cpu.simd import LANES
from specserve.core.arrays import Array, Floats
from specserve.models.weights import BFLOAT16, Linear

# What a kernel knows of a packed matrix. Addresses, since numba has no list of arrays of mixed types.
_FIELDS = ("planes", "scale", "bias", "plane_stride", "strip_stride", "form", "depth")
MATRIX = np.dtype([(name, np.int64) for name in _FIELDS])

# In bf16, columns j and j + LANES sit side by side: see `product._emit_decode`.
_BF16_ORDER = np.arange(STRIP).reshape(2, 2, LANES).transpose(0, 2, 1).ravel()

_SKEW_BYTES = 1088  # between planes, or their streams would compete for the same cache sets


class Packed(NamedTuple):
    """An output is its sum of products, times its scale, plus its bias."""

    planes: Array  # [2 * PLANES, outputs / STRIP, depth / PLANES, HALF]
    scale: Floats
    bias: Floats
    form: int

    def describe(self) -> tuple[int, ...]:
        """A MATRIX record, good for as long as this object lives."""
        addresses = (part.ctypes.data for part in (self.planes, self.scale, self.bias))
        return (*addresses, *self.planes.strides[:2], self.form, self.planes.shape[2] * PLANES)


def padded(size: int) -> int:
    return -(-size // STRIP) * STRIP


def pack(
    parts: Sequence[Linear], pairs: int | None, group: int | None = None, interleave: bool = False
) -> Packed:
    """Joins `parts` into one matrix, with each `group` of outputs (a head) padded to whole strips.

    `pairs` is a paired format, or None to keep the weights' own.
    With `interleave` the parts take turns, strip by strip.
    """
    dtypes = {BFLOAT16} if pairs == BF16_PAIRS else {part.weight.dtype for part in parts}
    dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)

    def arrange(arrays: Sequence[Array]) -> Array:
        """[outputs, depth] each, to [strips, STRIP, depth]."""
        strips = []
        for array in arrays:
            groups = array.reshape(-1, group or len(array), array.shape[1])
            if spare := -groups.shape[1] % STRIP:
                groups = np.pad(groups, ((0, 0), (0, spare), (0, 0)))
            strips.append(groups.reshape(-1, STRIP, array.shape[1]))
        return (
            np.stack(strips, axis=1).reshape(-1, *strips[0].shape[1:])
            if interleave
            else np.concatenate(strips)
        )

    bits = f"u{dtype.itemsize}"  # numpy moves its own types much faster than bfloat16
    weight = arrange([part.weight.astype(dtype, copy=False).view(bits) for part in parts])
    biases = [np.zeros(len(part.weight)) if part.bias is None else part.bias for part in parts]
    bias = arrange([values.astype(np.float32)[:, None] for values in biases]).ravel()
    scale = np.ones_like(bias)
    if pairs == INT8_PAIRS:
        exact = weight.view(dtype).astype(np.float32)
        scale = np.maximum(np.abs(exact).max(axis=2) / np.float32(127), np.float32(1e-30))
        weight = np.rint(exact / scale[..., None]).astype(np.int8)
    if pairs is not None:
        even = np.pad(weight, ((0, 0), (0, 0), (0, 1))) if weight.shape[2] % 2 else weight
        weight = np.ascontiguousarray(even).view(f"u{2 * weight.itemsize}")
    elif dtype == BFLOAT16:
        weight = weight[:, _BF16_ORDER]
    return Packed(_split_into_planes(weight), scale.ravel(), bias, pairs or FORMATS[dtype.name])


def _split_into_planes(weight: Array) -> Array:
    if spare := -weight.shape[2] % PLANES:
        weight = np.pad(weight, ((0, 0), (0, 0), (0, spare)))
    source = weight.reshape(len(weight), 2, HALF, -1, PLANES).transpose(1, 4, 0, 3, 2)
    size = weight.nbytes // (2 * PLANES)
    stride = -(-size // 64) * 64 + _SKEW_BYTES  # whole cache lines, so that no vector straddles two
    raw = np.empty(2 * PLANES * stride + 64, np.uint8)
    planes = raw[-raw.ctypes.data % 64 :][: 2 * PLANES * stride].reshape(2, PLANES, stride)[:, :, :size]
    planes = planes.view(weight.dtype).reshape(source.shape)
    planes[...] = source
    return planes.reshape(2 * PLANES, *source.shape[2:])
