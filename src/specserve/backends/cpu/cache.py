"""The CPU's KV cache. Keys and values are stored as panels, so attention multiplies by them in place."""

import contextlib
import mmap
from collections.abc import Collection, Sequence
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from specserve.backends.base import BLOCK_SIZE, LoadOptions, physical_slot
from specserve.backends.cpu.formats.floats import FLOAT_FORMATS
from specserve.backends.cpu.jit import kernel
from specserve.backends.cpu.simd import PANEL, floats_at, store_half
from specserve.backends.cpu.step import padded
from specserve.backends.cpu.tile import compile_tile
from specserve.core.arrays import Array, Floats
from specserve.models.graph import DeltaRule, Graph

KEYS, VALUES = 0, 1


class Pages(NamedTuple):
    """What a kernel knows of one layer's cache."""

    tile: int
    start: int
    block_stride: int
    item_bytes: int
    num_kv_heads: int
    head_dim: int
    head_panels: int


class KVCache:
    """[blocks, layers, kv_heads, 2] pages. The system backs a block with memory when it is first written.

    A page of keys is [BLOCK_SIZE / PANEL, head, PANEL], so a panel's columns are slots.
    A page of values is [head / PANEL, BLOCK_SIZE, PANEL], so a panel's columns are features.
    After the pages come `Graph.kept_states`.
    The recurrent states are [states, layers, floats], in memory of their own.
    """

    def __init__(self, graph: Graph, options: LoadOptions) -> None:
        layers, heads, self._head_dim = graph.kv_shape
        self._num_blocks, self._dtype = options.num_blocks, options.precision.cache_dtype
        kept, head = graph.kept_states(options.aux_layers), padded(self._head_dim)
        outer = (self._num_blocks, layers, heads, 2)
        states = (self._num_blocks * BLOCK_SIZE, len(kept), padded(max((op.width for op in kept), default=0)))
        self._pages_bytes = prod(outer) * BLOCK_SIZE * head * np.dtype(self._dtype).itemsize
        self._memory = mmap.mmap(-1, max(1, self._pages_bytes + 4 * prod(states)), flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        self.states: Floats = np.ndarray(states, np.float32, self._memory, self._pages_bytes)
        keys, values = (BLOCK_SIZE // PANEL, head, PANEL), (head // PANEL, BLOCK_SIZE, PANEL)
        self._keys: Array = np.ndarray((*outer, *keys), self._dtype, self._memory)[:, :, :, KEYS]
        self._values: Array = np.ndarray((*outer, *values), self._dtype, self._memory)[:, :, :, VALUES]
        deltas = [op.spec for op in graph.find(DeltaRule)]
        sizes = (
            (n.conv_taps - 1) * padded(n.channels) + n.num_value_heads * n.key_dim * padded(n.value_dim)
            for n in deltas
        )
        shape = options.num_states, len(deltas), max(sizes, default=0)
        self._recurrent_memory = mmap.mmap(-1, max(1, 4 * prod(shape)), flags=mmap.MAP_PRIVATE)
        self.recurrent: Floats = np.ndarray(shape, np.float32, self._recurrent_memory)

    def pages(self, layer: int) -> Pages:
        own, tile = (
            self._keys[:, layer],
            compile_tile(f"cached_{self._dtype}", FLOAT_FORMATS[self._dtype].emit_cache_loop).address,
        )
        panels = padded(self._head_dim) // PANEL
        stride = self._pages_bytes // self._num_blocks
        return Pages(tile, own.ctypes.data, stride, own.itemsize, own.shape[1], self._head_dim, panels)

    def move_slots(self, block_table: Sequence[int], sources: Sequence[int], start: int) -> None:
        for slots in enumerate(sources, start):  # A source is never below its target, so this goes upwards.
            target, source = (physical_slot(block_table, slot) for slot in slots)
            (new, there), (old, here) = divmod(target, BLOCK_SIZE), divmod(source, BLOCK_SIZE)
            key = self._keys[old, :, :, here // PANEL, :, here % PANEL]
            self._keys[new, :, :, there // PANEL, :, there % PANEL] = key
            self._values[new, :, :, :, there] = self._values[old, :, :, :, here]
            self.states[target] = self.states[source]

    def release(self, kept: Collection[int]) -> None:
        if not kept:
            self._recurrent_memory.madvise(mmap.MADV_DONTNEED)
        for offset, size in (0, self._pages_bytes), (self._pages_bytes, self.states.nbytes):
            each = size // self._num_blocks
            for before, after in pairwise([-1, *sorted(kept), self._num_blocks]):
                start, stop = offset + (before + 1) * each, offset + after * each
                start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
                if start < stop:
                    self._memory.madvise(mmap.MADV_DONTNEED, start, stop - start)


@kernel
def page(pages: Pages, block: int, kv_head: int, kind: int) -> int:
    size = BLOCK_SIZE * pages.head_panels * PANEL * pages.item_bytes
    return pages.start + block * pages.block_stride + (2 * kv_head + kind) * size


@kernel
def write(pages: Pages, slot: int, kv_head: int, kind: int, head: Floats) -> None:
    """Stores one head's key or value in a physical slot."""
    base, offset = page(pages, slot // BLOCK_SIZE, kv_head, kind), slot % BLOCK_SIZE
    head_panels, is_half = pages.head_panels, pages.item_bytes == 2
    for feature in range(pages.head_dim):
        if kind == KEYS:
            item = (offset // PANEL * head_panels * PANEL + feature) * PANEL + offset % PANEL
        else:
            item = (feature // PANEL * BLOCK_SIZE + offset) * PANEL + feature % PANEL
        if is_half:
            store_half(base + 2 * item, min(max(head[feature], np.float32(-65504)), np.float32(65504)))
        else:
            floats_at(base + 4 * item, 1)[0] = head[feature]
