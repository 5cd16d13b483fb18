"""Segments flattened into arrays, with an entry for each row, for either backend."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specserve.backends.base import BLOCK_SIZE, Segment, blocks_for, physical_slot
from specserve.core.arrays import Ints

_ONE_FURTHER = bytes([0, *range(2, 256), 255])


class Batch(NamedTuple):
    token_ids: Ints
    positions: Ints
    slot_mapping: Ints  # the row's physical slot
    parent_slots: Ints  # the physical slot of a tree node's parent, and -1 for a row of the text
    segments: Ints  # which segment the row belongs to
    slots: Ints  # the row's slot within its request
    context_lens: Ints  # The row sees every slot below this.
    ends: Ints  # The row's segment ends before this slot.
    previous_rows: Ints  # the row before it in its text, which is one below the segment for its first row
    states: Ints
    # [rows, largest tree]. The row also sees slot `context_len + i` if i is set, to 1 for its own slot,
    # 2 for its parent's, and so on.
    ancestors: NDArray[np.int16]
    block_tables: Ints  # [segments, most blocks]
    logits_indices: Ints  # the rows that need logits


def flatten(segments: Sequence[Segment]) -> Batch:
    """The columns are gathered as lists, since numpy's calls would cost a small pass more."""
    columns: list[list[int]] = [[] for _ in range(10)]
    token_ids, positions, slot_mapping, parent_slots, owners = columns[:5]
    slots, context_lens, ends, previous, states = columns[5:]
    ancestors = np.zeros((sum(len(s.tokens) for s in segments), max(len(s.tree) for s in segments)), np.int16)
    block_tables = np.zeros((len(segments), blocks_for(max(each.end for each in segments))), np.int64)
    logits_indices: list[int] = []
    for index, segment in enumerate(segments):
        own, table, tree = range(segment.start, segment.end), segment.block_table, segment.tree
        block_tables[index, : blocks_for(own.stop)] = table[: blocks_for(own.stop)]
        first_node = own.stop - len(tree)
        parents = tree[max(0, own.start - first_node) :]  # An earlier pass may have cached the first nodes.
        previous += range(len(slots) - 1, len(slots) - 1 + len(own) - len(parents))
        previous += [len(slots) + first_node + parent - own.start for parent in parents]
        states += [segment.state] * len(own)
        token_ids += segment.tokens
        positions += own
        slot_mapping += [table[slot // BLOCK_SIZE] * BLOCK_SIZE + slot % BLOCK_SIZE for slot in own]
        parent_slots += [-1] * (len(own) - len(parents))
        parent_slots += [physical_slot(table, first_node + parent) for parent in parents]
        owners += [index] * len(own)
        slots += own
        context_lens += range(own.start + 1, own.stop + 1)
        ends += [own.stop] * len(own)
        logits_indices += range(len(slots) - segment.num_logits, len(slots))
        if tuple(tree) != tuple(range(-1, len(tree) - 1)):  # A chain attends just as more text would.
            nodes, lineage = slice(len(slots) - len(parents), len(slots)), lineage_of(tree)[-len(parents) :]
            context_lens[nodes] = [first_node] * len(parents)
            positions[nodes] = (first_node + lineage.max(axis=1).astype(int) - 1).tolist()
            ancestors[nodes, : len(tree)] = lineage
    arrays = (*np.array(columns, np.int64), ancestors, block_tables, np.array(logits_indices, np.int64))
    return Batch._make(arrays)


def accepted_rows(
    segments: Sequence[Segment], paths: Sequence[Sequence[int]]
) -> list[tuple[Segment, list[int]]]:
    """For each path that has nodes: those as more text of their segment, and their rows in its pass."""
    found, stop = [], 0
    for segment, path in zip(segments, paths, strict=True):
        stop, nodes = stop + len(segment.tokens), len(segment.tree)
        if path:
            text = Segment([0] * len(path), segment.end - nodes, segment.block_table, 0, state=segment.state)
            found.append((text, [stop - nodes + node for node in path]))
    return found


def lineage_of(parents: Sequence[int]) -> NDArray[np.int16]:
    """[nodes, nodes], as `Batch.ancestors`."""
    size, lines = len(parents), list[bytes]()
    for node, parent in enumerate(parents):  # As bytes, since numpy's calls would take five times as long.
        above = lines[parent].translate(_ONE_FURTHER) if parent >= 0 else b""
        lines.append(above.ljust(node, b"\0") + b"\1")
    joined = b"".join([line.ljust(size, b"\0") for line in lines])
    return np.frombuffer(joined, np.uint8).reshape(size, size).astype(np.int16)
