"""Plain arithmetic for what the integer kernels compute."""

import numpy as np

from specserve.backends.cpu.formats.quantize import quantized
from specserve.models.weight import Weight


def plain(values):
    return Weight(str(id(values)), values.dtype.name, values.shape, lambda: values)


def values_of(blocks, layout):
    def spread(factor, absent):
        if factor is None:
            return absent
        return np.repeat(factor.T.astype(float), codes.shape[1] // len(factor), 1)

    codes = np.ascontiguousarray(blocks.codes.T).view(np.uint8).astype(float)
    assert codes.max() < 2**layout.bits
    scaled = spread(blocks.scales, 1) * spread(blocks.subscales, 1) * (codes - layout.zero)
    return scaled - spread(blocks.offsets, 0) * spread(blocks.suboffsets, 1)


def as_quantized(values, bits):
    """A matrix after `quantization`."""
    coding = quantized(plain(values), bits).coding
    blocks = coding.unpack(np.pad(values, ((0, -len(values) % 64), (0, 0))))
    rounded = values_of(blocks._replace(scales=blocks.scales.astype(np.float16)), coding.layout)
    return rounded[: values.shape[0], : values.shape[1]]


def as_int8(x, span=32):
    """Rows of inputs, as an integer matmul rounds them."""
    blocks = np.pad(x, ((0, 0), (0, -x.shape[1] % span))).reshape(len(x), -1, span)
    peaks = np.maximum(np.abs(blocks).max(axis=2, keepdims=True), np.float32(1e-30))
    rounded = np.rint(blocks * (np.float32(127) / peaks)) * (peaks.astype(float) / 127)
    return rounded.reshape(len(x), -1)[:, : x.shape[1]]
