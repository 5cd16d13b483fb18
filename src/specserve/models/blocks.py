"""The one form that every integer format of weights is unpacked to, without rounding."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from specserve.core.arrays import Array, Ints

BLOCK = 32  # A span is a multiple of so many inputs.


class Layout(NamedTuple):
    """A weight is `scale * subscale * (code - zero) - offset * suboffset`. An absent factor is 1."""

    bits: int  # of a code: 4, 5, 6 or 8
    zero: int = 0
    has_offsets: bool = False
    span: int = BLOCK  # So many inputs share a scale and an offset.
    subspan: int = 0  # So many, 16 or 32, share a subscale and a suboffset. With 0 there are neither.
    scale_dtype: str = "float16"  # or float32, for the offsets too


class Blocks(NamedTuple):
    """Some rows of a matrix. Outputs run along the last axis, as they do along a vector's lanes."""

    codes: Array  # [inputs / 4, outputs] of uint32: a byte for each of four inputs, the first lowest
    scales: Array  # [inputs / span, outputs]
    offsets: Array | None = None
    subscales: Array | None = None  # [inputs / subspan, outputs] of int8
    suboffsets: Array | None = None


@dataclass(frozen=True)
class Coding:
    """How a weight's stored rows become blocks."""

    layout: Layout
    unpack: Callable[[Array], Blocks]
    order: Ints | None = None  # If the blocks' columns are permuted, this has the input that each one meets.
