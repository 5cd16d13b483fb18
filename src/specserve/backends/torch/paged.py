"""A `Net` over a paged KV cache. Its methods read tensors on the host, and define what the kernels do."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from specserve.backends.base import BLOCK_SIZE
from specserve.backends.torch.ops import Net, Tokens
from specserve.core.sampling import exponentials
from specserve.models.graph import SelfAttention
from specserve.models.spec import Attention


class Paging(NamedTuple):
    """Where a pass's rows lie, as in `Batch`. A row of no segment is padding, and may give anything."""

    slot_mapping: Tensor
    context_lens: Tensor
    ancestors: Tensor
    spans: Tensor  # [segments, 3]: the first row, the number of rows, and the first row's slot
    block_tables: Tensor


@dataclass(frozen=True, kw_only=True)
class PagedTokens(Tokens):
    cache: Tensor  # [layers, slots, 2, kv_heads, head_dim]
    paging: Paging
    views: dict[Any, list[tuple[slice, Tensor, Tensor]]] = field(default_factory=dict)


class PagedNet(Net):
    def gumbel(self, keys: Tensor, positions: Tensor, size: int) -> Tensor:
        """[rows, size]: the noise that `Sampler` has for each key and position."""
        pairs = zip(keys.tolist(), positions.tolist(), strict=True)
        noise = np.stack([-np.log(exponentials(key % 2**64, position, size)) for key, position in pairs])
        return torch.from_numpy(noise.astype(np.float32)).to(keys.device)

    def _attention(self, op: SelfAttention, heads: Tensor, tokens: Any) -> Tensor:
        heads, spec, cache = self._rotate(op, heads, tokens), op.spec, tokens.cache[op.layer]
        query, kept = heads[:, : spec.num_heads], heads[:, spec.num_heads :]
        cache[tokens.paging.slot_mapping] = kept.reshape(-1, *cache.shape[1:]).to(cache.dtype)
        if (kind := (spec.window, spec.is_causal)) not in tokens.views:
            tokens.views[kind] = _views(tokens, spec)
        result = query.new_zeros(len(query), spec.num_heads * spec.head_dim)
        for rows, slots, mask in tokens.views[kind]:
            result[rows] = _attend(query[rows], cache[slots], mask)
        return result


def _views(tokens: PagedTokens, spec: Attention) -> list[tuple[slice, Tensor, Tensor]]:
    """Each segment's rows, its keys' physical slots, and the mask [rows, keys]."""
    _, context_lens, ancestors, spans, tables = (each.cpu().numpy() for each in tokens.paging)
    positions, device, views = tokens.positions.cpu().numpy(), tokens.cache.device, []
    for (first, count, start), table in zip(spans.tolist(), tables, strict=True):
        if not count:
            continue
        rows, end = slice(first, first + count), start + count
        window, slots = spec.window or end, np.arange(end)
        lengths, starts = context_lens[rows] if spec.is_causal else np.full(count, end), positions[rows] + 1
        mask = (slots < lengths[:, None]) & (slots >= starts[:, None] - window)
        row, node = np.nonzero((ancestors[rows] > 0) & (ancestors[rows] <= window))
        mask[row, lengths[row] + node] = True
        seen = slots[max(0, starts.min() - window) :]
        physical = table[seen // BLOCK_SIZE] * BLOCK_SIZE + seen % BLOCK_SIZE
        views.append(
            (rows, torch.from_numpy(physical).to(device), torch.from_numpy(mask[:, seen]).to(device))
        )
    return views


def _attend(query: Tensor, cached: Tensor, mask: Tensor) -> Tensor:
    """[rows, heads, head_dim] over [keys, 2, kv_heads, head_dim], to [rows, heads * head_dim]."""
    query, keys, values = (part.to(query.dtype).transpose(0, 1)[None] for part in (query, *cached.unbind(1)))
    attended = functional.scaled_dot_product_attention(query, keys, values, attn_mask=mask, enable_gqa=True)
    return attended[0].transpose(0, 1).flatten(1)
