"""FP8: a `weight` of E4M3, times a scale for the tensor, for each output or for each block."""

from math import prod

import ml_dtypes
import numpy as np

from specserve.core.arrays import Array
from specserve.models.quantized.base import (
    SCALE_FORMATS,
    Layer,
    Method,
    Settings,
    block_size,
    choice,
    fit_span,
    refuse,
)
from specserve.models.weight import FLOAT8, FLOAT8_SPAN, Weight

FLOAT8_BITS = 8 + 32 / FLOAT8_SPAN
_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)


class Fp8(Method):
    bits = FLOAT8_BITS

    def __init__(self, config: Settings) -> None:
        for key in ("fmt", "format"):
            choice(config, key, "e4m3", "float8_e4m3fn")
        refuse(config, "weight_scale_semantics")  # GPTQModel may divide by its scales.
        self._block = block_size(config, "weight_block_size") if "weight_block_size" in config else None
        self.unapplied = ("activation_scheme", *(key for key in ["kv_cache_scheme"] if key in config))

    def merge(self, layer: Layer) -> Weight | None:
        # Despite its name, weight_scale_inv too is a factor.
        name = "weight_scale_inv" if layer.peek("weight_scale_inv") else "weight_scale"
        scales, weight = layer.peek(name), layer.peek("weight")
        if not scales and (not weight or weight.is_real):
            return None
        height = layer.outputs if scales and prod(scales.shape) == 1 else 1
        return float8_weight(layer, name, *self._block or (height, layer.inputs))


def float8_weight(layer: Layer, scale_name: str, height: int, width: int) -> Weight:
    """A block of `height` outputs and `width` inputs shares a scale."""
    stored = layer.take("weight", ["float8_e4m3fn"], (layer.outputs, layer.inputs))
    scales = layer.take_grid(scale_name, SCALE_FORMATS, height, width)
    span = fit_span(groups := layer.groups(width))
    spans = groups[::span]
    record = np.dtype([("values", np.uint8, (layer.inputs,)), ("scales", np.float32, spans.shape)])

    def read() -> Array:
        rows, values = np.empty(layer.outputs, record), stored.read().view(np.uint8)
        if values.max() == 0xFF or values.view(np.int8).max() == 0x7F:
            raise layer.error("weight", "holds NaN")
        rows["values"], rows["scales"] = values, layer.finite(scales())[:, spans]
        return rows

    def decode(rows: Array) -> Array:
        found: Array = _VALUES[rows["values"]].reshape(len(rows), len(spans), span)
        found *= rows["scales"][..., None]
        return found.reshape(len(rows), layer.inputs)

    format = FLOAT8 if span == FLOAT8_SPAN else f"float8_by_{span}"
    return Weight(stored.origin, format, stored.shape, read, decode)
