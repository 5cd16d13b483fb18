"""What each op means, in differentiable PyTorch. Values are [..., width], with any leading dimensions."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from specserve.backends.torch.parameters import Parameters
from specserve.models import graph
from specserve.models.graph import DeltaRule, Experts, Op, SelfAttention, schedule
from specserve.models.rope import Rope, rope_table
from specserve.models.spec import Attention

# This takes an op and its rotated heads, [..., queries + keys + values, head_dim], and attends.
Attend = Callable[[SelfAttention, Tensor], Tensor]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "": lambda x: x,
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


@dataclass(frozen=True)
class Tokens:
    """What ops read of a pass. Training brings the attention, since the cache is its own."""

    ids: Tensor
    positions: Tensor
    attend: Attend | None
    parent_slots: Tensor | None = None  # as in `Batch`
    # This takes an op, its queries, keys and values, their betas and their log decays, and gives its heads.
    recur: Callable[[DeltaRule, Tensor, Tensor, Tensor], Tensor] | None = None
    rotations: dict[Any, Tensor] = field(default_factory=dict)  # Layers with one RoPE share a lookup.


class Net:
    """The caller gives the values of `TargetState`, `Recurrent` and `Select`, which depend on its cache."""

    def __init__(self, parameters: Parameters, max_positions: int) -> None:
        self._parameters = parameters
        self._plan, self._rope_table = cache(_plan), cache(partial(_load_rope, parameters, max_positions))
        self._qk_norm = cache(partial(_load_norms, parameters))
        self._query_scales = cache(partial(_load_scales, parameters, max_positions))

    def run(self, outputs: Sequence[Op], known: Mapping[Op, Tensor], tokens: Any = None) -> list[Tensor]:
        """`tokens` is a `Tokens`, if any op needs one."""
        values = dict(known)
        for op, dead in self._plan(tuple(outputs), tuple(known)):
            values[op] = self._compute(op, tokens, *(values[each] for each in op.inputs))
            for each in dead:
                del values[each]
        return [values[op] for op in outputs]

    def _compute(self, op: Op, tokens: Tokens, *inputs: Tensor) -> Tensor:
        tensor, linear = self._parameters.tensor, self._parameters.linear
        match op, inputs:
            case graph.Embedding(), ():
                found = functional.embedding(tokens.ids, tensor(op.table))
                return found if op.scale == 1 else found * op.scale
            case graph.RMSNorm(), (x, *residual):
                return self._norm(x, tensor(op.weight), op.eps, residual[0] if residual else None)
            case graph.MatMul(), (x, *others):
                result = _ACTIVATIONS[op.activation](linear(x, op.linear))
                result = result * others[-1] if op.factor else result
                return others[0] + result if op.residual else result
            case graph.GatedMatMul(), (x,):
                return self._gate(linear(x, op.gate, op.up), op.activation)
            case Experts(), (x, scores, base, *shared):
                weights, chosen = scores.float().softmax(-1).topk(op.spec.top_k)
                weights = weights / weights.sum(-1, keepdim=True) if op.spec.renormalize else weights
                return self._mix(op, x, weights.to(x.dtype), chosen) + (
                    torch.addcmul(base, *shared) if shared else base
                )
            case DeltaRule(), (qkv, beta, decay, gate) if tokens.recur:
                rate, bias = (tensor(each).float() for each in (op.rate, op.decay_bias))
                heads = tokens.recur(
                    op, qkv, beta.float().sigmoid(), rate * functional.softplus(decay + bias)
                )
                normed = functional.rms_norm(heads, op.norm.shape, tensor(op.norm).float(), op.eps)
                return normed.flatten(-2).to(gate.dtype) * functional.silu(gate)
            case SelfAttention(), (x,):
                heads = torch.unflatten(linear(x, *op.qkv), -1, (-1, op.spec.head_dim))
                return self._attention(op, heads, tokens)
            case graph.Either(), (text, node) if tokens.parent_slots is not None:
                return torch.where(tokens.parent_slots[:, None] < 0, text, node)
            case graph.Concat(), parts:
                return torch.cat(parts, dim=-1)
            case graph.Stack(), parts:
                return torch.stack(parts, dim=-2).flatten(-3, -2)
        raise NotImplementedError(f"{type(op).__name__} has no definition in torch, and no value was given")

    def _norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> Tensor:
        wide = torch.promote_types(x.dtype, weight.dtype)
        result = functional.rms_norm(x.to(wide), weight.shape, weight.to(wide), eps).to(x.dtype)
        return result if residual is None else residual + result

    def _gate(self, both: Tensor, activation: str) -> Tensor:
        gate, up = both.chunk(2, dim=-1)
        return _ACTIVATIONS[activation](gate) * up

    def _attention(self, op: SelfAttention, heads: Tensor, tokens: Any) -> Tensor:
        attended: Tensor = tokens.attend(op, self._rotate(op, heads, tokens))
        return attended

    def _mix(self, op: Experts, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        """`x` is [rows, width]. Only the experts that some row has chosen are read."""
        gates, ups, downs = (
            self._parameters.tensor(n.weight).chunk(op.spec.num_experts) for n in (op.gate, op.up, op.down)
        )
        total = torch.zeros_like(x)
        for expert in set(chosen.flatten().tolist()):
            rows, ranks = torch.where(chosen == expert)
            hidden = functional.silu(x[rows] @ gates[expert].T) * (x[rows] @ ups[expert].T)
            total.index_add_(0, rows, hidden @ downs[expert].T * weights[rows, ranks, None])
        return total

    def _rotate(self, op: SelfAttention, heads: Tensor, tokens: Tokens) -> Tensor:
        """Applies the norms and RoPE to the queries and the keys, and any unusual scale to the queries."""
        spec, rope = op.spec, op.spec.rope
        rotated, values = heads[..., : -spec.num_kv_heads, :], heads[..., -spec.num_kv_heads :, :]
        turned, is_scaled = 2 * len(rope.frequencies) if rope else 0, spec.query_divisor or spec.query_growth
        # Without gradients this works in place, which spares a GPU a kernel in each layer.
        into = rotated if turned == spec.head_dim and not (heads.requires_grad or is_scaled) else None
        if op.qk_norm:
            scaled = functional.rms_norm(rotated, [spec.head_dim], eps=op.eps) * self._qk_norm(op)
            rotated = scaled.to(heads.dtype)
        if rope:
            if rope not in tokens.rotations:
                tokens.rotations[rope] = self._rope_table(rope)[:, tokens.positions]
            (cos, sin), part, rest = tokens.rotations[rope], rotated[..., :turned], rotated[..., turned:]
            part = torch.addcmul(part * cos, part.roll(turned // 2, -1), sin, out=into)
            rotated = part if turned == spec.head_dim else torch.cat([part, rest], dim=-1)
        if is_scaled:
            queries = rotated[..., : spec.num_heads, :] * self._query_scales(spec)[tokens.positions]
            rotated = torch.cat([queries, rotated[..., spec.num_heads :, :]], dim=-2)
        return heads if into is not None else torch.cat([rotated, values], dim=-2)


def _load_scales(parameters: Parameters, length: int, spec: Attention) -> Tensor:
    """[positions, 1, 1]. The attention itself divides by the root of `head_dim`."""
    return parameters.put(spec.query_scales(length)[:, None, None] * spec.head_dim**0.5)


def _load_norms(parameters: Parameters, op: SelfAttention) -> Tensor:
    counts = zip(op.qk_norm, (op.spec.num_heads, op.spec.num_kv_heads), strict=True)
    return torch.cat([parameters.tensor(param).expand(count, -1) for param, count in counts])


def _load_rope(parameters: Parameters, length: int, rope: Rope) -> Tensor:
    """[2, positions, 1, turned]: the factors of the features, and of those with their halves swapped."""
    cos, sin = rope_table(rope, length)
    return parameters.put(np.stack([np.hstack([cos, cos]), np.hstack([-sin, sin])])[:, :, None])


def _plan(outputs: Collection[Op], known: Collection[Op]) -> list[tuple[Op, set[Op]]]:
    """Each op comes with the values that nothing reads after it."""
    ops = schedule(outputs, known)
    last_reader = {each: op for op in ops for each in op.inputs if each not in outputs}
    return [(op, {each for each in op.inputs if last_reader.get(each) is op}) for op in ops]
