"""Segments flattened into arrays, one entry a row, for either backend."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specserve.backends.base import BLOCK_SIZE, Segment, blocks_for, place
from specserve.core.arrays import Ints


class Rows(NamedTuple):
    tokens: Ints
    segment: Ints  # which segment the row belongs to
    slot: Ints
    position: Ints
    trunk: Ints  # the row sees every slot below this
    ancestors: NDArray[np.bool_]  # [rows, largest tree]: and slot `trunk + i` where entry i is set
    blocks: Ints  # [segments, most blocks]
    wanted: Ints  # the rows that need logits


def flatten(segments: Sequence[Segment]) -> Rows:
    lengths = [len(segment.tokens) for segment in segments]
    slot = np.concatenate([np.arange(segment.start, segment.end) for segment in segments])
    position, trunk = slot.copy(), slot + 1
    ancestors = np.zeros((len(slot), max(len(segment.tree) for segment in segments)), np.bool_)
    blocks = np.zeros((len(segments), blocks_for(max(segment.end for segment in segments))), np.int64)
    wanted: list[int] = []
    stop = 0
    for index, segment in enumerate(segments):
        stop += lengths[index]
        used = blocks_for(segment.end)
        blocks[index, :used] = segment.blocks[:used]
        wanted += range(stop - segment.num_logits, stop)
        nodes = len(segment.tree)
        if tuple(segment.tree) != tuple(range(-1, nodes - 1)):  # a chain is as good as more trunk
            new = min(nodes, lengths[index])  # an earlier pass may have cached the first nodes
            lineage, rows = _lineage(segment.tree)[-new:], slice(stop - new, stop)
            trunk[rows] = segment.end - nodes
            position[rows] = trunk[rows] + lineage.sum(axis=1) - 1
            ancestors[rows, :nodes] = lineage
    return Rows(
        tokens=np.array([token for segment in segments for token in segment.tokens], np.int64),
        segment=np.repeat(np.arange(len(segments)), lengths),
        slot=slot,
        position=position,
        trunk=trunk,
        ancestors=ancestors,
        blocks=blocks,
        wanted=np.array(wanted, np.int64),
    )


def places(rows: Rows) -> Ints:
    """Each row's `base.place`."""
    blocks: Ints = rows.blocks[rows.segment, rows.slot // BLOCK_SIZE]
    return blocks * BLOCK_SIZE + rows.slot % BLOCK_SIZE


def parent_places(segments: Sequence[Segment]) -> Ints:
    """For each row that is a tree node, its parent's place. For the trunk, -1."""
    found: list[int] = []
    for segment in segments:
        first = segment.end - len(segment.tree)
        found += [-1] * (first - segment.start)
        parents = segment.tree[max(0, segment.start - first) :]
        assert not parents or first + max(parents) < segment.start
        found += [place(segment.blocks, first + parent) for parent in parents]
    return np.array(found, np.int64)


def _lineage(parents: Sequence[int]) -> NDArray[np.bool_]:
    """[nodes, nodes]: whether the column is the row's node or one of its ancestors."""
    lineage = np.eye(len(parents), dtype=np.bool_)
    for node, parent in enumerate(parents):
        if parent >= 0:
            lineage[node] |= lineage[parent]
    return lineage
