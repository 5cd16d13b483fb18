"""Attention in two phases. The first projects a head a task. The second attends, for a group and a KV head.

A row's bits do not depend on its group, nor on whether it is a tree node. A score is one chain over the
head's features. The softmax's total is summed in integers, so order does not matter. Values are summed in
order of slots, where ancestors come in order of position and any other slot has weight 0 and adds nothing.
"""

from typing import NamedTuple

import numpy as np

from specserve.backends.base import BLOCK_SIZE
from specserve.backends.batch import Batch
from specserve.backends.cpu import cache, simd
from specserve.backends.cpu.cache import KEYS, VALUES, Pages, page
from specserve.backends.cpu.executor import ALWAYS, IF_LOGITS, Tasks
from specserve.backends.cpu.jit import kernel
from specserve.backends.cpu.ops.linear import matrices
from specserve.backends.cpu.packing import Matrix, project
from specserve.backends.cpu.program import Program, Value
from specserve.backends.cpu.simd import LANES, PANEL, address, floats_at, load
from specserve.backends.cpu.step import Buffer, Step, row_address, rows_of
from specserve.backends.cpu.tile import multiply_panel
from specserve.core.arrays import Floats
from specserve.models.graph import SelfAttention
from specserve.models.rope import rope_table

_ONE = np.float32(2**30)  # a weight of 1, in the fixed point of the total


class _Attention(NamedTuple):
    q: Matrix
    k: Matrix
    v: Matrix
    pages: Pages
    queries: int  # [kv_heads * rows * heads per kv head, head_dim]
    out: int
    num_heads: int
    cos: int  # the address of [positions, turned]
    sin: int
    turned: int  # RoPE turns twice so many features.
    scales: int  # the address of `Attention.query_scales`
    qk_norm: int  # the address of [2, padded head_dim], or 0
    eps: float
    window: int
    is_causal: int
    only_caches: int  # If so, it attends only in a pass that needs logits.


def lower_attention(program: Program, op: SelfAttention) -> None:
    spec, pages, out = op.spec, program.cache.pages(op.layer), program.output(op)
    queries, length = program.borrow(Buffer(spec.head_dim, spec.num_heads)), program.options.max_positions
    if spec not in program.constants:
        program.constants[spec] = spec.query_scales(length)
    rope = 0, 0, 0, program.constants[spec].ctypes.data
    if spec.rope:
        if spec.rope not in program.constants:
            program.constants[spec.rope] = rope_table(spec.rope, length)
        cos, sin = program.constants[spec.rope]
        rope = cos.ctypes.data, sin.ctypes.data, cos.shape[1], rope[-1]
    qk_norm, x = program.vector(*op.qk_norm) if op.qk_norm else 0, Value(program.values[op.x].tensor, ALWAYS)
    q, k, v = matrices(program, x.tensor, op.qkv, x, spec.head_dim)
    sight = spec.window or length, spec.is_causal, out.rows == IF_LOGITS
    params = _Attention(q, k, v, pages, queries, out.tensor, spec.num_heads, *rope, qk_norm, op.eps, *sight)
    program.run(project_head, params, x, Tasks(spec.num_heads + 2 * spec.num_kv_heads))
    program.run(attend, params, out, Tasks(per_group=spec.num_kv_heads))


def project_head(op: _Attention, step: Step, rows: int, head: int, thread: int) -> None:
    """Projects one head of the queries, keys or values, rotates it, and puts it where attention reads."""
    pages, batch, head_dim = op.pages, step.batch, op.pages.head_dim
    kind, kv_head = divmod(head - op.num_heads, pages.num_kv_heads)
    if kind < 0 and op.only_caches and not len(batch.logits_indices):
        return
    matrix, own = (op.q, head) if kind < 0 else (op.k if kind == KEYS else op.v, kv_head)
    for panel in range(pages.head_panels):
        project(step, matrix, 0, rows, own * pages.head_panels + panel, panel * PANEL, thread)
    shared, half = op.num_heads // pages.num_kv_heads, op.turned
    for row in range(rows):
        features = step.sums[thread, row]
        if kind != VALUES and op.qk_norm:
            weight = op.qk_norm + 4 * PANEL * pages.head_panels * (kind == KEYS)
            _norm_head(features, floats_at(weight, head_dim), op.eps)
        if kind != VALUES and half:
            cos = floats_at(op.cos + 4 * half * batch.positions[row], half)
            sin = floats_at(op.sin + 4 * half * batch.positions[row], half)
            for at in range(half):
                first, second = features[at], features[half + at]
                features[at] = first * cos[at] - second * sin[at]
                features[half + at] = second * cos[at] + first * sin[at]
        if head < op.num_heads:
            index = (head // shared * rows + row) * shared + head % shared
            query = floats_at(row_address(step, op.queries, index), head_dim)
            scale = floats_at(op.scales + 4 * batch.positions[row], 1)[0]
            for at in range(head_dim):
                query[at] = features[at] * scale
        else:
            cache.write(pages, batch.slot_mapping[row], kv_head, kind, features)


def attend(op: _Attention, step: Step, rows: int, task: int, thread: int) -> None:
    pages, batch, scores, sums = op.pages, step.batch, step.scores[thread], step.sums[thread]
    group, kv_head = task % len(step.groups), task // len(step.groups)
    first, count, shared = step.groups[group, 0], step.groups[group, 1], op.num_heads // pages.num_kv_heads
    num_queries = count * shared
    num_slots = batch.slots[first + count - 1] + 1 if op.is_causal else batch.ends[first]
    first_block = _first_seen(batch, first, count, op.window) // BLOCK_SIZE
    first_slot = first_block * BLOCK_SIZE
    blocks, last_block = batch.block_tables[batch.segments[first]], (num_slots - 1) // BLOCK_SIZE
    start, stride = rows_of(step, op.queries)
    queries, line = (start + (kv_head * rows + first) * shared * stride, stride), PANEL * pages.item_bytes

    for slot in range(first_slot, num_slots, PANEL):
        block, within = slot // BLOCK_SIZE, slot % BLOCK_SIZE * pages.head_panels * line
        keys = page(pages, blocks[block], kv_head, KEYS)
        following = blocks[block + 1] if block < last_block else blocks[first_block]
        ahead = page(pages, following, kv_head, KEYS if block < last_block else VALUES) - keys
        out = address(scores[0]) + 4 * slot, scores.strides[0]
        multiply_panel(pages.tile, queries, num_queries, keys + within, ahead, pages.head_dim, out, 0)

    for query in range(num_queries):
        _mask(scores[query], batch, first + query // shared, first_slot, num_slots, op.window, op.is_causal)
        _softmax(scores[query, first_slot:], num_slots - first_slot)

    for block in range(first_block, last_block + 1):
        weights = address(scores[0]) + 4 * block * BLOCK_SIZE, scores.strides[0]
        values = page(pages, blocks[block], kv_head, VALUES)
        size = min(BLOCK_SIZE, num_slots - block * BLOCK_SIZE)
        ahead = page(pages, blocks[min(block + 1, last_block)], kv_head, VALUES) - values
        for column in range(0, pages.head_panels * PANEL, PANEL):
            out = address(sums[0]) + 4 * column, sums.strides[0]
            multiply_panel(pages.tile, weights, num_queries, values, ahead, size, out, block - first_block)
            values += BLOCK_SIZE * line

    for query in range(num_queries):
        head, share = kv_head * shared + query % shared, scores[query, scores.shape[1] - 1]
        start = row_address(step, op.out, first + query // shared) + 4 * head * pages.head_dim
        attended = floats_at(start, pages.head_dim)
        for at in range(pages.head_dim):
            attended[at] = sums[query, at] * share
        for at in range(-op.num_heads * pages.head_dim % PANEL if head == op.num_heads - 1 else 0):
            attended[pages.head_dim + at] = 0


@kernel
def _norm_head(features: Floats, weight: Floats, eps: float) -> None:
    squares = np.float32(0)
    for at in range(len(weight)):
        squares += features[at] * features[at]
    scale = np.float32(1 / np.sqrt(squares / len(weight) + eps))
    for at in range(len(weight)):
        features[at] = features[at] * scale * weight[at]


@kernel
def _first_seen(batch: Batch, first: int, count: int, window: int) -> int:
    """No earlier slot is in the window of any of these rows, since no slot's position is above the slot."""
    position = batch.positions[first]
    for row in range(first + 1, first + count):
        position = min(position, batch.positions[row])
    return max(0, int(position) - window + 1)


@kernel
def _mask(scores: Floats, batch: Batch, row: int, start: int, stop: int, window: int, is_causal: int) -> None:
    """Hides the slots that `row` may not see, up to the end of the last vector."""
    context_len = batch.context_lens[row] if is_causal else stop
    for slot in range(start, min(batch.positions[row] - window + 1, context_len)):
        scores[slot] = -np.inf
    for slot in range(max(start, context_len), (stop + LANES - 1) // LANES * LANES):
        node = slot - context_len
        if node >= batch.ancestors.shape[1] or not 0 < batch.ancestors[row, node] <= window:
            scores[slot] = -np.inf


@kernel
def _softmax(scores: Floats, num_slots: int) -> None:
    """Turns scores into weights of at most 1, in place. Leaves 1 / their total in the spare last entry."""
    peak = load(scores, 0)
    for slot in range(LANES, num_slots, LANES):
        peak = simd.maximum(peak, load(scores, slot))
    peak = simd.splat(simd.lane_max(peak))
    for slot in range(0, num_slots, LANES):
        simd.store(scores, slot, simd.exp(load(scores, slot) - peak))
    total = 0
    for slot in range(num_slots):
        total += np.int32(scores[slot] * _ONE + np.float32(0.5))  # type: ignore[assignment]
    scores[len(scores) - 1] = _ONE / total
