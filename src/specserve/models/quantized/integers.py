"""Matrices of integers, whose value is `scale * (code - zero point)` with both shared by a group."""

import numpy as np

from specserve.core.arrays import Array, Ints
from specserve.models.blocks import BLOCK, Blocks, Coding, Layout
from specserve.models.quantized.base import Layer, Reader, fit_span
from specserve.models.weight import Weight


def held_bits(bits: int, group: int, symmetric: bool) -> float:
    """What a weight takes as `Blocks`. A `group` of 0 is a whole row."""
    if group % BLOCK:  # It is widened.
        return 32
    return _width(bits) + (32 if symmetric else 64) / (BLOCK if group % 128 else 128)


def count_words(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def split_words(words: Array, bits: int, count: int) -> Array:
    """Each row of words is a stream of codes, lowest bit first. Returns uint8 [rows, count]."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data[:, :count]
    if bits == 4:
        pairs: Array = data.astype(np.uint16)
        pairs |= pairs << 4
        pairs &= 0x0F0F
        return pairs.view(np.uint8)[:, :count]
    # Eight codes fill `bits` bytes.
    data = np.pad(data, ((0, 0), (0, -data.shape[1] % bits))).reshape(len(data), -1, bits)
    codes: Array = np.empty((*data.shape[:2], 8), np.uint8)
    for place in range(8):
        byte, shift = divmod(place * bits, 8)
        codes[..., place] = data[..., byte] >> shift
        if shift + bits > 8:
            codes[..., place] |= data[..., byte + 1] << (8 - shift)
    codes &= 2**bits - 1
    return codes.reshape(len(data), -1)[:, :count]


def integer_weight(
    layer: Layer, origin: str, bits: int, groups: Ints, codes: Reader, scales: Reader, zeros: Reader | None
) -> Weight:
    """`codes` gives uint8 [outputs, inputs], and the other two [outputs, groups], with zero points as codes.

    Only the zero points are read now, since they decide the layout.
    """
    order = np.argsort(groups, kind="stable") if (np.diff(groups) < 0).any() else None
    span = fit_span(groups := np.sort(groups))
    middle, zero, spans = 2 ** (bits - 1), 2 ** (_width(bits) - 1), groups[::span]
    if zeros and (zeros() == middle).all():
        zeros = None
    # A shift is a zero point's distance from the middle of the codes.
    per_span = [(name, np.float32, spans.shape) for name in ("scales", "shifts")[: 2 if zeros else 1]]
    record = np.dtype([("codes", np.uint8, (layer.inputs,)), *per_span])

    def read() -> Array:
        rows, found = np.empty(layer.outputs, record), codes()
        np.add(found if order is None else found.take(order, axis=1), zero - middle, out=rows["codes"])
        rows["scales"] = layer.finite(scales().astype(np.float32))[:, spans]
        if zeros:
            rows["shifts"] = (zeros().astype(np.float32) - middle)[:, spans]
        return rows

    def decode(rows: Array) -> Array:
        found = rows["codes"].astype(np.float32).reshape(len(rows), len(spans), span)
        found -= rows["shifts"][..., None] + zero if zeros else zero
        found *= rows["scales"][..., None]
        found = found.reshape(len(rows), layer.inputs)
        return found if order is None else found.take(np.argsort(order), axis=1)

    def unpack(rows: Array) -> Blocks:
        offsets = (rows["scales"] * rows["shifts"]).T if zeros else None
        return Blocks(rows["codes"].view(np.uint32).T, rows["scales"].T, offsets)

    layout = Layout(_width(bits), zero, zeros is not None, span, scale_dtype="float32")
    coding = None if span % BLOCK else Coding(layout, unpack, order)
    return Weight(origin, f"grouped_int{bits}", (layer.outputs, layer.inputs), read, decode, coding)


def _width(bits: int) -> int:
    """Other codes are moved into the middle of one of these ranges, since each layout is a kernel."""
    return 4 if bits <= 4 else 8
