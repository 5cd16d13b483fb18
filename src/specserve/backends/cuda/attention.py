"""Attention for a whole ragged batch, reading keys in place from the cache's blocks.

A program takes up to 16 rows of a segment, up to four heads that share their keys, and one *split* of those
keys, so that even a single row keeps the whole GPU reading. A second kernel joins the splits. All lengths
are data, so one CUDA graph serves any mix of requests.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specserve.backends.base import BLOCK_SIZE
from specserve.backends.torch.paged import Paging
from specserve.models.spec import Attention

_TILE_ROWS = 16  # The matrix units take no fewer.
_MOST_SPLITS, _PROGRAMS = 32, 512  # Keys are split until there are about so many programs.
_KEY_BYTES = 2**14  # So many are read at a time, which any GPU's shared memory holds.


def attend(spec: Attention, query: Tensor, cache: Tensor, positions: Tensor, paging: Paging) -> Tensor:
    """[rows, heads, head_dim] over [slots, 2, kv_heads, head_dim], to [rows, heads * head_dim]."""
    (rows, heads, head_dim), (segments, blocks) = query.shape, paging.block_tables.shape
    group, width = heads // spec.num_kv_heads, max(16, triton.next_power_of_2(head_dim))
    packed = min(triton.next_power_of_2(group), 4, max(1, 2**10 // (width * query.element_size())))
    tiles, packs = triton.cdiv(rows, _TILE_ROWS), spec.num_kv_heads * triton.cdiv(group, packed)
    splits = max(1, min(_PROGRAMS // (max(segments, tiles) * packs), _MOST_SPLITS, blocks // 2))
    # Each split has its weighted mean of the values, and then the logarithm of its weights' total.
    means = query.new_empty((rows, heads, splits, head_dim), dtype=torch.float32)
    logs, result = means.new_empty((rows, heads, splits)), query.new_empty((rows, heads * head_dim))
    _split[segments * tiles, packs, splits](
        *(means, logs, query, cache, positions, *paging[1:]),
        *(tiles, paging.ancestors.shape[1], blocks),
        WINDOW=spec.window or 0,
        IS_CAUSAL=spec.is_causal,
        GROUP=group,
        PACKED=packed,
        KV_HEADS=spec.num_kv_heads,
        HEAD_DIM=head_dim,
        WIDTH=width,
        TILE=_TILE_ROWS,
        KEYS=min(max(_KEY_BYTES // (width * query.element_size()), 16), BLOCK_SIZE),
        BLOCK=BLOCK_SIZE,
        num_stages=2,
    )
    _join[(rows * heads,)](result, means, logs, splits, HEAD_DIM=head_dim, WIDTH=width, MOST=_MOST_SPLITS)
    return result


# Sizes that change from pass to pass must not each compile a variant.
@triton.jit(do_not_specialize=["tiles", "max_nodes", "max_blocks"])  # type: ignore[untyped-decorator]
def _split(
    means: tl.tensor,
    logs: tl.tensor,
    query: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    context_lens: tl.tensor,
    ancestors: tl.tensor,
    spans: tl.tensor,
    block_tables: tl.tensor,
    tiles: tl.tensor,
    max_nodes: tl.tensor,
    max_blocks: tl.tensor,
    WINDOW: tl.constexpr,
    IS_CAUSAL: tl.constexpr,
    GROUP: tl.constexpr,
    PACKED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    segment, skipped = tl.program_id(0) // tiles, tl.program_id(0) % tiles * TILE
    count, start = tl.load(spans + 3 * segment + 1), tl.load(spans + 3 * segment + 2)
    if skipped >= count:
        return
    packs, line = (GROUP + PACKED - 1) // PACKED, tl.arange(0, TILE * PACKED)
    kv_head, member = tl.program_id(1) // packs, tl.program_id(1) % packs * PACKED + line % PACKED
    is_line = (skipped + line // PACKED < count) & (member < GROUP)
    row = tl.load(spans + 3 * segment) + skipped + line // PACKED
    head, dim = (row * KV_HEADS + kv_head) * GROUP + member, tl.arange(0, WIDTH)[None, :]
    is_entry = is_line[:, None] & (dim < HEAD_DIM)
    queries = tl.load(query + head[:, None] * HEAD_DIM + dim, is_entry, other=0)
    end = start + (tl.minimum(count, skipped + TILE) if IS_CAUSAL else count)
    position = tl.load(positions + row, is_line, other=end)[:, None]
    context_len = tl.load(context_lens + row, is_line, other=end)[:, None]
    if not IS_CAUSAL:
        context_len = tl.maximum(context_len, end)
    lowest = tl.maximum(tl.min(position) - WINDOW + 1, 0) // KEYS if WINDOW else 0
    share = tl.cdiv(tl.cdiv(end, KEYS) - lowest, tl.num_programs(2))
    first = lowest + tl.program_id(2) * share

    # The softmax is taken piece by piece, rescaling what was summed whenever the maximum rises.
    best = tl.full((TILE * PACKED,), -1e30, tl.float32)
    total = tl.zeros((TILE * PACKED,), tl.float32)
    summed = tl.zeros((TILE * PACKED, WIDTH), tl.float32)
    for index in range(first, tl.minimum(first + share, tl.cdiv(end, KEYS))):
        slot = index * KEYS + tl.arange(0, KEYS)
        physical = tl.load(block_tables + segment * max_blocks + index * KEYS // BLOCK) * BLOCK + slot % BLOCK
        at = cache + (physical[:, None] * 2 * KV_HEADS + kv_head) * HEAD_DIM + dim
        is_written = (slot < end)[:, None] & (dim < HEAD_DIM)  # The rest may be NaN.
        keys = tl.load(at, is_written, other=0).to(queries.dtype)
        values = tl.load(at + KV_HEADS * HEAD_DIM, is_written, other=0).to(queries.dtype)

        node = slot[None, :] - context_len  # [lines, KEYS]
        in_tree = is_line[:, None] & (node >= 0) & (node < max_nodes)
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
    own, total = head * tl.num_programs(2) + tl.program_id(2), tl.maximum(total, 1e-30)
    tl.store(means + own[:, None] * HEAD_DIM + dim, summed / total[:, None], is_entry)
    tl.store(logs + own, best + tl.log(total), is_line)


@triton.jit(do_not_specialize=["splits"])  # type: ignore[untyped-decorator]
def _join(
    result: tl.tensor,
    means: tl.tensor,
    logs: tl.tensor,
    splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    MOST: tl.constexpr,
) -> None:
    head, split, dim = tl.program_id(0).to(tl.int64), tl.arange(0, MOST), tl.arange(0, WIDTH)
    own = tl.load(logs + head * splits + split, split < splits, other=float("-inf"))
    is_entry = (split < splits)[:, None] & (dim < HEAD_DIM)[None, :]
    parts = tl.load(means + (head * splits + split)[:, None] * HEAD_DIM + dim[None, :], is_entry, other=0)
    weights = tl.exp(own - tl.max(own))
    tl.store(
        result + head * HEAD_DIM + dim, tl.sum(parts * weights[:, None], 0) / tl.sum(weights), dim < HEAD_DIM
    )
