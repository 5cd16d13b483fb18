"""ggml's types of quantised rows, as blocks. Each function is given [blocks, words, outputs] of uint32."""

from collections.abc import Callable
from functools import partial

import numpy as np

from specserve.core.arrays import Array
from specserve.models.blocks import Blocks, Coding, Layout

_BYTES = 0x01010101  # Times a mask, this repeats it in each byte of a word.


def _field(words: Array, shift: int, bits: int) -> Array:
    """The same bits of each byte."""
    return (words >> shift if shift else words) & np.uint32((2**bits - 1) * _BYTES)


def _bytes(words: Array) -> Array:
    """Turns [blocks, words, outputs] into [blocks * words * 4, outputs] of int8."""
    split = np.ascontiguousarray(words).view(np.int8).reshape(-1, words.shape[-1], 4)
    return split.swapaxes(1, 2).reshape(-1, words.shape[-1])


def _simple(bits: int, words: Array, scales: Array, mins: Array | None = None) -> Blocks:
    """A byte holds the weights j and j + 16, after a word of fifth bits."""
    codes = np.concatenate([_field(words[:, -4:], shift, 4) for shift in (0, 4)], axis=1)
    if bits == 5:
        nibbles = words[:, :1] >> np.arange(0, 32, 4, dtype=np.uint32)[:, None] & np.uint32(15)
        codes |= _field(nibbles * np.uint32(0x204081), 0, 1) << 4  # The product gives each bit a byte.
    return Blocks(codes, scales, None if mins is None else -mins)


def _k(bits: int, words: Array, scales: Array, offsets: Array) -> Blocks:
    """Three words hold 6-bit subscales and suboffsets. Each 32 bytes of nibbles hold two subspans."""
    low = words[:, -32:].reshape(len(words), 4, 8, -1)
    codes = np.stack([_field(low, shift, 4) for shift in (0, 4)], axis=2).reshape(len(words), 8, 8, -1)
    for subspan in range(8 * (bits == 5)):
        codes[:, subspan] |= _field(words[:, 3:11], subspan, 1) << 4
    subscales, suboffsets = (
        _bytes(np.stack([_field(own, 0, 6), _field(words[:, 2], shift, 4) | _field(own, 6, 2) << 4], axis=1))
        for own, shift in ((words[:, 0], 0), (words[:, 1], 4))
    )
    return Blocks(codes, scales, offsets, subscales, suboffsets)


def _k6(bits: int, words: Array, scales: Array) -> Blocks:
    """Each half of a block has 64 bytes of nibbles and 32 of higher bits."""
    low, high = words[:, :32].reshape(len(words), 2, 2, 8, -1), words[:, 32:48].reshape(len(words), 2, 8, -1)
    quarters = [_field(low[:, :, n % 2], n // 2 * 4, 4) | _field(high, 2 * n, 2) << 4 for n in range(4)]
    return Blocks(np.stack(quarters, axis=2), scales, subscales=_bytes(words[:, 48:]))


def _unpack(convert: Callable[..., Blocks], bits: int, block: np.dtype[np.void], rows: Array) -> Blocks:
    stored = rows.view(block)
    words, halves = (np.ascontiguousarray(stored[name].transpose(1, 2, 0)) for name in ("words", "halves"))
    blocks = convert(bits, words, *halves.swapaxes(0, 1))
    return blocks._replace(codes=blocks.codes.reshape(-1, len(rows)))


def _coding(convert: Callable[..., Blocks], layout: Layout, words: int) -> Coding:
    """A block has a float16 scale, perhaps an offset, and so many words. Only Q6_K has the words first."""
    fields = [("halves", "<f2", (1 + layout.has_offsets,)), ("words", "<u4", (words,))]
    block = np.dtype(fields[::-1] if convert is _k6 else fields)
    return Coding(layout, partial(_unpack, convert, layout.bits, block))


def _q8(bits: int, words: Array, scales: Array) -> Blocks:
    return Blocks(words ^ np.uint32(128 * _BYTES), scales)


CODINGS = {
    "Q4_0": _coding(_simple, Layout(4, zero=8), words=4),
    "Q4_1": _coding(_simple, Layout(4, has_offsets=True), words=4),
    "Q5_0": _coding(_simple, Layout(5, zero=16), words=5),
    "Q5_1": _coding(_simple, Layout(5, has_offsets=True), words=5),
    "Q8_0": _coding(_q8, Layout(8, zero=128), words=8),
    "Q4_K": _coding(_k, Layout(4, has_offsets=True, span=256, subspan=32), words=35),
    "Q5_K": _coding(_k, Layout(5, has_offsets=True, span=256, subspan=32), words=43),
    "Q6_K": _coding(_k6, Layout(6, zero=32, span=256, subspan=16), words=52),
}
