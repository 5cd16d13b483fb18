"""The CPU's KV cache. Keys and values are stored as strips, so attention multiplies by them in place."""

import contextlib
import mmap
from collections.abc import Collection, Sequence
from itertools import pairwise

import numpy as np

from specserve.backends.base import BLOCK_SIZE, place
from specserve.backends.cpu.packing import padded
from specserve.backends.cpu.product import FP16, ITEM_BYTES, STRIP
from specserve.backends.cpu.simd import kernel, store_float, store_half
from specserve.backends.cpu.state import Net
from specserve.core.arrays import Floats
from specserve.models.spec import ModelSpec

KEYS, VALUES = 0, 1


class KVCache:
    """[blocks, layers, kv_heads, 2] pages. The system backs a block with memory when it is first written.

    A page of keys is [BLOCK_SIZE / STRIP, head, STRIP]: a strip's columns are slots.
    A page of values is [head / STRIP, BLOCK_SIZE, STRIP]: a strip's columns are features.
    After the pages come the hidden states that are kept for heads.
    """

    def __init__(self, spec: ModelSpec, num_blocks: int, dtype: str, num_states: int) -> None:
        head = padded(spec.head_dim)
        outer = (num_blocks, spec.num_layers, spec.num_kv_heads)
        states = (num_blocks * BLOCK_SIZE, num_states, padded(spec.hidden_size))
        items = int(np.prod(outer)) * 2 * BLOCK_SIZE * head
        size = items * np.dtype(dtype).itemsize + 4 * int(np.prod(states))
        self._memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        pages = np.frombuffer(self._memory, dtype, items)
        self.states: Floats = np.frombuffer(self._memory, np.float32)[pages.nbytes // 4 :].reshape(states)
        self._num_blocks, self._pages_bytes = num_blocks, pages.nbytes
        self.address = pages.ctypes.data
        self._keys = pages.reshape(*outer, 2, BLOCK_SIZE // STRIP, head, STRIP)[:, :, :, KEYS]
        self._values = pages.reshape(*outer, 2, head // STRIP, BLOCK_SIZE, STRIP)[:, :, :, VALUES]

    def move_slots(self, blocks: Sequence[int], sources: Sequence[int], start: int) -> None:
        for target, source in enumerate(sources, start):  # upwards: a source is never below its target
            old, new = blocks[source // BLOCK_SIZE], blocks[target // BLOCK_SIZE]
            here, there = source % BLOCK_SIZE, target % BLOCK_SIZE
            key = self._keys[old, :, :, here // STRIP, :, here % STRIP]
            self._keys[new, :, :, there // STRIP, :, there % STRIP] = key
            self._values[new, :, :, :, there] = self._values[old, :, :, :, here]
            self.states[place(blocks, target)] = self.states[place(blocks, source)]

    def release(self, kept: Collection[int]) -> None:
        for offset, size in (0, self._pages_bytes), (self._pages_bytes, self.states.nbytes):
            each = size // self._num_blocks
            for before, after in pairwise([-1, *sorted(kept), self._num_blocks]):
                start, stop = offset + (before + 1) * each, offset + after * each
                start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
                if start < stop:
                    self._memory.madvise(mmap.MADV_DONTNEED, start, stop - start)


@kernel
def page(net: Net, block: int, layer: int, kv_head: int, kind: int) -> int:
    number = ((block * net.num_layers + layer) * net.num_kv_heads + kv_head) * 2 + kind
    return net.cache + number * BLOCK_SIZE * net.head_strips * STRIP * ITEM_BYTES[net.cache_form]


@kernel
def write(net: Net, base: int, kind: int, offset: int, head: Floats) -> None:
    """Stores one head's key or value in slot `offset` of the page at `base`."""
    for feature in range(net.head_dim):
        if kind == KEYS:
            item = (offset // STRIP * net.head_strips * STRIP + feature) * STRIP + offset % STRIP
        else:
            item = (feature // STRIP * BLOCK_SIZE + offset) * STRIP + feature % STRIP
        if net.cache_form == FP16:
            store_half(base + 2 * item, min(max(head[feature], np.float32(-65504)), np.float32(65504)))
        else:
            store_float(base + 4 * item, head[feature])
