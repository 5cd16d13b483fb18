"""Attention for a group of one request's rows and one KV head. Each key and value is read once for all.

A row's bits do not depend on the group, nor on whether it is a tree node. A score is one chain over the
head's features. The softmax's total is summed in integers, so order does not matter. Values are summed in
order of slots, where ancestors come in order of position and any other slot has weight 0 and adds nothing.
"""

import numpy as np

from specserve.backends.base import BLOCK_SIZE
from specserve.backends.cpu.cache import KEYS, VALUES, page
from specserve.backends.cpu.product import ITEM_BYTES, STRIP, times_page
from specserve.backends.cpu.simd import LANES, exp, kernel, lane_max, load, maximum, splat, store
from specserve.backends.cpu.state import Buffers, Net
from specserve.backends.rows import Rows
from specserve.core.arrays import Floats

_ONE = np.float32(2**30)  # a weight of 1, in the fixed point of the total


@kernel
def attend(net: Net, rows: Rows, buffers: Buffers, layer: int, task: int, thread: int) -> None:
    group, kv_head = task % len(buffers.groups), task // len(buffers.groups)
    first, count = buffers.groups[group, 0], buffers.groups[group, 1]
    shared = net.num_heads // net.num_kv_heads
    num_queries, num_slots = count * shared, rows.slot[first + count - 1] + 1
    blocks = rows.blocks[rows.segment[first]]
    scores, sums = buffers.scores[thread], buffers.sums[thread]
    queries = buffers.queries[kv_head][first * shared :]
    form, line = net.cache_form, STRIP * ITEM_BYTES[net.cache_form]
    last_block = (num_slots - 1) // BLOCK_SIZE

    for slot in range(0, num_slots, STRIP):
        block, within = slot // BLOCK_SIZE, slot % BLOCK_SIZE * net.head_strips * line
        keys = page(net, blocks[block], layer, kv_head, KEYS)
        following = blocks[block + 1] if block < last_block else blocks[0]
        ahead = page(net, following, layer, kv_head, KEYS if block < last_block else VALUES) - keys
        times_page(queries, 0, num_queries, keys + within, ahead, form, net.head_dim, scores, slot, 0)

    for query in range(num_queries):
        _mask(scores[query], rows, first + query // shared, num_slots)
        _softmax(scores[query], num_slots)

    for block in range(last_block + 1):
        start, depth = block * BLOCK_SIZE, min(BLOCK_SIZE, num_slots - block * BLOCK_SIZE)
        values = page(net, blocks[block], layer, kv_head, VALUES)
        ahead = page(net, blocks[min(block + 1, last_block)], layer, kv_head, VALUES) - values
        for column in range(0, net.head_strips * STRIP, STRIP):
            times_page(scores, start, num_queries, values, ahead, form, depth, sums, column, block)
            values += BLOCK_SIZE * line

    for query in range(num_queries):
        attended = buffers.attended[first + query // shared]
        start = (kv_head * shared + query % shared) * net.head_dim
        share = scores[query, scores.shape[1] - 1]
        for feature in range(net.head_dim):
            attended[start + feature] = sums[query, feature] * share


@kernel
def _mask(scores: Floats, rows: Rows, row: int, num_slots: int) -> None:
    """Hides the slots that `row` may not see, up to the end of the last vector."""
    for slot in range(rows.trunk[row], (num_slots + LANES - 1) // LANES * LANES):
        node = slot - rows.trunk[row]
        if node >= rows.ancestors.shape[1] or not rows.ancestors[row, node]:
            scores[slot] = -np.inf


@kernel
def _softmax(scores: Floats, num_slots: int) -> None:
    """Turns scores into weights of at most 1, in place. Leaves 1 / their total in the spare last entry."""
    peak = load(scores, 0)
    for slot in range(LANES, num_slots, LANES):
        peak = maximum(peak, load(scores, slot))
    peak = splat(lane_max(peak))
    for slot in range(0, num_slots, LANES):
        store(scores, slot, exp(load(scores, slot) - peak))
    total = 0
    for slot in range(num_slots):
        total += np.int32(scores[slot] * _ONE + np.float32(0.5))  # type: ignore[assignment]
    scores[len(scores) - 1] = _ONE / total
