"""What a format of weights gives the matmul."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from specserve.backends.cpu.tile import Tile
from specserve.core.arrays import Array
from specserve.models.weight import Weight


class Packed(NamedTuple):
    planes: Array  # see `tile.new_planes`
    scales: Array  # [panels, bytes]
    turns: int  # of the tile's loop


class Rounding(NamedTuple):
    """How a format wants its inputs: each `span` of a row's floats becomes a record of `size` bytes."""

    name: str
    span: int
    size: int
    emit: Callable[[Any, Any, Any], None]  # It is given the builder, and the addresses of those two.
    is_interleaved: bool  # The rows of a tile take turns, span by span.


class Format(ABC):
    name: str  # Compiled code is kept on disk under it.
    rounding: Rounding | None = None  # Without one, the inputs stay fp32.

    @abstractmethod
    def pack(self, rows: Array, weight: Weight) -> Packed:
        """`rows` are the weight's, as it stores them, and rows of zeros that make whole panels."""

    @abstractmethod
    def emit_loop(self, builder: Any, tile: Tile) -> None:
        """Emits `tile.out = tile.left x tile.panel`. Every conversion of a weight must be exact."""
