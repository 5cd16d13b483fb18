"""Attention for a whole ragged batch in one launch, reading keys in place from the cache's blocks.

It is written in Triton, the kernel language that comes with PyTorch's CUDA build (no relation to the server).
All lengths are data, so one CUDA graph serves any mix of requests with the same number of rows.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from specserve.backends.base import BLOCK_SIZE
from specserve.backends.batch import Batch
from specserve.core.arrays import Ints
from specserve.models.spec import Attention

PLAN_COLUMNS = 7
_TILE_ROWS = 16  # The matrix units take no fewer.


def plan_rows(batch: Batch) -> Ints:
    """[rows, PLAN_COLUMNS]: a row's position and context length, and then five for a tile that it begins.

    They are its row count, which is 0 in other rows, its segment, its least position, the slots that causal
    attention reads, and those that the segment has.
    """
    plan = np.zeros((len(batch.slots), PLAN_COLUMNS), np.int64)
    plan[:, 0], plan[:, 1], stop = batch.positions, batch.context_lens, 0
    for segment, length in enumerate(np.bincount(batch.segments).tolist()):
        start, stop = stop, stop + length
        for first in range(start, stop, _TILE_ROWS):
            last = min(first + _TILE_ROWS, stop)
            least = batch.positions[first:last].min()
            plan[first, 2:] = last - first, segment, least, batch.slots[last - 1] + 1, batch.ends[first]
    return plan


def attend(
    plan: Tensor, ancestors: Tensor, block_tables: Tensor, spec: Attention, query: Tensor, cache: Tensor
) -> Tensor:
    """[rows, heads, head_dim] over [slots, 2, kv_heads, head_dim], to [rows, heads * head_dim]."""
    num_rows, heads, head_dim = query.shape
    result = torch.empty((num_rows, heads * head_dim), dtype=query.dtype, device=query.device)
    _kernel[num_rows, heads](
        *(result, query, cache, plan, ancestors, block_tables),
        *(query.stride(0), plan.stride(0), ancestors.shape[1], block_tables.shape[1]),
        WINDOW=spec.window or 0,
        IS_CAUSAL=spec.is_causal,
        HEADS=heads,
        KV_HEADS=cache.shape[2],
        HEAD_DIM=head_dim,
        WIDTH=max(16, triton.next_power_of_2(head_dim)),
        TILE=_TILE_ROWS,
        BLOCK=BLOCK_SIZE,
    )
    return result


# Sizes that change from pass to pass must not each compile a variant.
@triton.jit(do_not_specialize=["max_nodes", "max_blocks"])  # type: ignore[untyped-decorator]
def _kernel(
    result: tl.tensor,
    query: tl.tensor,
    cache: tl.tensor,
    plan: tl.tensor,
    ancestors: tl.tensor,
    block_tables: tl.tensor,
    query_stride: tl.tensor,
    plan_stride: tl.tensor,
    max_nodes: tl.tensor,
    max_blocks: tl.tensor,
    WINDOW: tl.constexpr,
    IS_CAUSAL: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tile = plan + first * plan_stride + 2
    count, segment, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + (3 if IS_CAUSAL else 4))
    if count == 0:
        return
    row, is_row = first + tl.arange(0, TILE), tl.arange(0, TILE) < count
    dim = tl.arange(0, WIDTH)[None, :]
    is_entry = is_row[:, None] & (dim < HEAD_DIM)
    queries = tl.load(query + row[:, None] * query_stride + head * HEAD_DIM + dim, is_entry, other=0)
    position = tl.load(plan + row * plan_stride, is_row, other=0)[:, None]
    context_len = tl.load(plan + row * plan_stride + 1, is_row, other=end)[:, None]
    if not IS_CAUSAL:
        context_len = tl.maximum(context_len, end)
    start = tl.maximum(tl.load(tile + 2) - WINDOW + 1, 0) // BLOCK if WINDOW else 0

    # The softmax is taken block by block, rescaling what was summed whenever the maximum rises.
    best = tl.full((TILE,), -1e30, tl.float32)
    total = tl.zeros((TILE,), tl.float32)
    summed = tl.zeros((TILE, WIDTH), tl.float32)
    for index in range(start, tl.cdiv(end, BLOCK)):
        slot = index * BLOCK + tl.arange(0, BLOCK)
        physical = tl.load(block_tables + segment * max_blocks + index) * BLOCK + tl.arange(0, BLOCK)
        at = cache + (physical[:, None] * 2 * KV_HEADS + head // (HEADS // KV_HEADS)) * HEAD_DIM + dim
        is_written = (slot < end)[:, None] & (dim < HEAD_DIM)  # The rest may be NaN.
        keys = tl.load(at, is_written, other=0).to(queries.dtype)
        values = tl.load(at + KV_HEADS * HEAD_DIM, is_written, other=0).to(queries.dtype)

        node = slot[None, :] - context_len  # [TILE, BLOCK]
        in_tree = is_row[:, None] & (node >= 0) & (node < max_nodes)
        lineage = tl.load(ancestors + row[:, None] * max_nodes + node, in_tree, other=0)
        is_seen = (node < 0) | (lineage != 0)
        if WINDOW:
            is_seen &= tl.where(node < 0, position - slot[None, :] + 1, lineage) <= WINDOW
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * HEAD_DIM**-0.5
        scores = tl.where(is_seen, scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_best[:, None]), tl.exp(best - new_best)
        total = total * shrink + tl.sum(weights, 1)
        summed = summed * shrink[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        best = new_best
    tl.store(result + (row[:, None] * HEADS + head) * HEAD_DIM + dim, summed / total[:, None], is_entry)
