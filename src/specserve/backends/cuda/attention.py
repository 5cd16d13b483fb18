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

_TILE_ROWS = 16  # The matrix units take no fewer.


def plan_tiles(batch: Batch) -> Ints:
    """[rows, 4]: first row, row count, segment and key count. Rows that begin no tile have a count of 0."""
    tiles = np.zeros((len(batch.slots), 4), np.int64)
    stop = 0
    for segment, length in enumerate(np.bincount(batch.segments).tolist()):
        start, stop = stop, stop + length
        for first in range(start, stop, _TILE_ROWS):
            count = min(_TILE_ROWS, stop - first)
            tiles[first] = first, count, segment, batch.slots[first + count - 1] + 1
    return tiles


def attend(
    tiles: Tensor, context_lens: Tensor, ancestors: Tensor, block_tables: Tensor, query: Tensor, cache: Tensor
) -> Tensor:
    """[rows, heads, head_dim] over [slots, 2, kv_heads, head_dim], to [rows, heads * head_dim]."""
    num_rows, heads, head_dim = query.shape
    result = torch.empty((num_rows, heads * head_dim), dtype=query.dtype, device=query.device)
    _kernel[num_rows, heads](
        *(result, query, cache, tiles, context_lens, ancestors, block_tables),
        *(query.stride(0), tiles.stride(0), context_lens.stride(0)),
        *(ancestors.shape[1], block_tables.shape[1]),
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
    tiles: tl.tensor,
    context_lens: tl.tensor,
    ancestors: tl.tensor,
    block_tables: tl.tensor,
    query_stride: tl.tensor,
    tile_stride: tl.tensor,
    context_stride: tl.tensor,
    max_nodes: tl.tensor,
    max_blocks: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tile, head = tiles + tl.program_id(0) * tile_stride, tl.program_id(1)
    first, count, segment, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    if count == 0:
        return
    row, is_row = first + tl.arange(0, TILE), tl.arange(0, TILE) < count
    dim = tl.arange(0, WIDTH)[None, :]
    is_entry = is_row[:, None] & (dim < HEAD_DIM)
    queries = tl.load(query + row[:, None] * query_stride + head * HEAD_DIM + dim, is_entry, other=0)
    context_len = tl.load(context_lens + row * context_stride, is_row, other=1)[:, None]

    # The softmax is taken block by block, rescaling what was summed whenever the maximum rises.
    best = tl.full((TILE,), -1e30, tl.float32)
    total = tl.zeros((TILE,), tl.float32)
    summed = tl.zeros((TILE, WIDTH), tl.float32)
    for index in range(tl.cdiv(end, BLOCK)):
        slot = index * BLOCK + tl.arange(0, BLOCK)
        physical = tl.load(block_tables + segment * max_blocks + index) * BLOCK + tl.arange(0, BLOCK)
        at = cache + (physical[:, None] * 2 * KV_HEADS + head // (HEADS // KV_HEADS)) * HEAD_DIM + dim
        is_written = (slot < end)[:, None] & (dim < HEAD_DIM)  # The rest may be NaN.
        keys = tl.load(at, is_written, other=0).to(queries.dtype)
        values = tl.load(at + KV_HEADS * HEAD_DIM, is_written, other=0).to(queries.dtype)

        node = slot[None, :] - context_len  # [TILE, BLOCK]
        in_tree = is_row[:, None] & (node >= 0) & (node < max_nodes)
        is_seen = (node < 0) | (tl.load(ancestors + row[:, None] * max_nodes + node, in_tree, other=0) != 0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * HEAD_DIM**-0.5
        scores = tl.where(is_seen, scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_best[:, None]), tl.exp(best - new_best)
        total = total * shrink + tl.sum(weights, 1)
        summed = summed * shrink[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        best = new_best
    tl.store(result + (row[:, None] * HEADS + head) * HEAD_DIM + dim, summed / total[:, None], is_entry)
