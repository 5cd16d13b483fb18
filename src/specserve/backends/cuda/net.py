"""`PagedNet` with kernels in place of all that it reads on the host, and of its runs of small ops."""

from typing import Any

import torch
import triton
from torch import Tensor
from torch.nn import functional

from specserve.backends.cuda import kernels
from specserve.backends.cuda.attention import attend
from specserve.backends.torch.paged import PagedNet
from specserve.models.graph import Experts, Linear, SelfAttention

_WIDTH = 1024  # A program of an elementwise kernel takes so many values.


class FusedNet(PagedNet):
    def gumbel(self, keys: Tensor, positions: Tensor, size: int) -> Tensor:
        result = keys.new_empty((len(keys), size), dtype=torch.float32)
        grid = len(keys), triton.cdiv(size, _WIDTH)
        kernels.gumbel[grid](result, keys.contiguous(), positions.contiguous(), SIZE=size, WIDTH=_WIDTH // 4)
        return result

    def _norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> Tensor:
        x, residual = x.contiguous(), None if residual is None else residual.contiguous()
        result, width = torch.empty_like(x), triton.next_power_of_2(len(weight))
        sizes = {"SIZE": len(weight), "WIDTH": width, "num_warps": min(max(width // 512, 1), 16)}
        kernels.norm[(x.numel() // len(weight),)](result, x, weight, residual, eps, **sizes)
        return result

    def _gate(self, both: Tensor, activation: str) -> Tensor:
        result, size = both.new_empty(len(both), both.shape[1] // 2), both.shape[1] // 2
        grid = len(both), triton.cdiv(size, _WIDTH)
        kernels.gate[grid](result, both, SIZE=size, IS_GELU=activation == "gelu", WIDTH=_WIDTH)
        return result

    def _attention(self, op: SelfAttention, heads: Tensor, tokens: Any) -> Tensor:
        spec, cache, paging = op.spec, tokens.cache[op.layer], tokens.paging
        query = heads.new_empty(len(heads), spec.num_heads, spec.head_dim)
        norms, turns = (
            self._qk_norm(op) if op.qk_norm else None,
            self._rope_table(spec.rope) if spec.rope else (None,) * 2,
        )
        scales = self._query_scales(spec) if spec.query_divisor or spec.query_growth else None
        kernels.rotate[heads.shape[:2]](
            *(query, cache, heads, tokens.positions, paging.slot_mapping, norms, *turns, scales, op.eps),
            HEADS=spec.num_heads,
            KV_HEADS=spec.num_kv_heads,
            HEAD_DIM=spec.head_dim,
            TURNED=2 * len(spec.rope.frequencies) if spec.rope else 0,
            WIDTH=triton.next_power_of_2(spec.head_dim),
            num_warps=1,
        )
        return attend(spec, query, cache, tokens.positions, paging)

    def _mix(self, op: Experts, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        experts, order = chosen.flatten().sort(stable=True)
        bounds = torch.searchsorted(experts, torch.arange(op.spec.num_experts + 1, device=x.device))

        def multiply(rows: Tensor, linear: Linear) -> Tensor:
            result = rows.new_empty(len(rows), outputs := linear.outputs // op.spec.num_experts)
            sizes = {"INPUTS": linear.inputs, "OUTPUTS": outputs, "ROWS": 32, "WIDTH": 64}
            grid, weight = (
                (op.spec.num_experts, triton.cdiv(outputs, 64)),
                self._parameters.tensor(linear.weight),
            )
            kernels.by_expert[grid](result, rows, weight, bounds, **sizes)
            return result

        rows = x[order // op.spec.top_k]
        found = multiply(functional.silu(multiply(rows, op.gate)) * multiply(rows, op.up), op.down)
        in_order = torch.empty_like(found).index_copy_(0, order, found).view(*chosen.shape, -1)
        return (in_order * weights[..., None]).sum(1)
