"""What the kernels are handed in one pass, and the buffers that it works in."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from specserve.backends.base import Segment
from specserve.backends.batch import Batch, flatten
from specserve.backends.cpu.jit import kernel
from specserve.backends.cpu.simd import PANEL
from specserve.backends.cpu.tile import TILE_ROWS, Rows
from specserve.core.arrays import Floats, Ints
from specserve.models.spec import Attention

_GROUP_QUERIES = 4 * TILE_ROWS  # So many queries share one reading of the keys, and their scores stay in L2.
_SKEW = 16  # Rows are so many floats longer, or those of a tile would compete for the same cache sets.


class Step(NamedTuple):
    batch: Batch
    groups: Ints  # [groups, 2]: the first and the count of some rows of one segment, which attend together
    tensors: Ints  # [tensors, 2]: each as `Rows`. A row is padded to whole panels, with zeros.
    sums: Floats  # [threads, rows or queries of a group, a head or two panels]
    scores: Floats  # [threads, queries of a group, slots]


class Buffer(NamedTuple):
    width: int
    repeat: int = 1  # It has so many rows for each row of the pass.


class Scratch(NamedTuple):
    threads: int = 1
    repeat: int = 1  # the most rows of a matmul, for each row of the pass


class Workspace:
    """It is kept from pass to pass, and serves those of up to `num_rows` rows and `num_slots` slots."""

    def __init__(
        self, tensors: list[Buffer | Floats], heads: list[Attention], scratch: Scratch, rows: int, slots: int
    ) -> None:
        """A tensor is a buffer to make, or an array of the model's."""
        head_dim = max((each.head_dim for each in heads), default=0)
        group_size = max((each.num_heads // each.num_kv_heads for each in heads), default=1)
        self.num_rows, self.num_slots = rows, slots
        self.arrays = [_zeros(rows * t.repeat, t.width) if isinstance(t, Buffer) else t for t in tensors]
        self._group_rows = max(1, _GROUP_QUERIES // group_size)
        threads, rows, queries = scratch.threads, rows * scratch.repeat, self._group_rows * group_size
        self._scratch = (
            np.array([(array.ctypes.data, array.strides[0]) for array in self.arrays], np.int64),
            _zeros(threads, max(rows, queries), max(head_dim, 2 * PANEL)),
            _zeros(threads, queries, slots),
        )

    def begin(self, segments: Sequence[Segment]) -> Step:
        groups, first = [], 0
        for segment in segments:
            stop, size = first + len(segment.tokens), self._group_rows
            groups += [(row, min(size, stop - row)) for row in range(first, stop, size)]
            first = stop
        return Step(flatten(segments), np.array(groups, np.int64), *self._scratch)


def padded(size: int) -> int:
    return -(-size // PANEL) * PANEL


def _zeros(*shape: int) -> Floats:
    """The system backs only the pages that are written."""
    return np.zeros((*shape[:-1], padded(shape[-1]) + _SKEW), np.float32)


@kernel
def rows_of(step: Step, tensor: int) -> Rows:
    return step.tensors[tensor, 0], step.tensors[tensor, 1]


@kernel
def row_address(step: Step, tensor: int, row: int) -> int:
    return int(step.tensors[tensor, 0] + row * step.tensors[tensor, 1])
