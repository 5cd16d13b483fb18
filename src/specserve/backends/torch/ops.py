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
from specserve.models.graph import Op, SelfAttention, schedule
from specserve.models.rope import rope_table

# This takes an op and its rotated heads, [..., queries + keys + values, head_dim], and attends.
Attend = Callable[[SelfAttention, Tensor], Tensor]


@dataclass(frozen=True)
class Tokens:
    """What ops read of a pass. The caller brings the attention, since the cache is its own."""

    ids: Tensor
    positions: Tensor
    attend: Attend
    parent_slots: Tensor | None = None  # as in `Batch`
    rotations: dict[Any, Tensor] = field(default_factory=dict)  # Layers with one RoPE share a lookup.


class Net:
    """The caller gives the values of `TargetState`, `Recurrent` and `Select`, which depend on its cache."""

    def __init__(self, parameters: Parameters, max_positions: int) -> None:
        self._parameters = parameters
        self._plan, self._rope_table = cache(_plan), cache(partial(_load_rope, parameters, max_positions))
        self._qk_norm = cache(partial(_load_norms, parameters))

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
                return functional.embedding(tokens.ids, tensor(op.table))
            case graph.RMSNorm(), (x,):
                return functional.rms_norm(x, op.weight.shape, tensor(op.weight).to(x.dtype), op.eps)
            case graph.MatMul(), (x, *residual):
                result = functional.silu(linear(x, op.linear)) if op.silu else linear(x, op.linear)
                return residual[0] + result if residual else result
            case graph.GatedMatMul(), (x,):
                gate, up = linear(x, op.gate, op.up).chunk(2, dim=-1)
                return functional.silu(gate) * up
            case SelfAttention(), (x,):
                heads = torch.unflatten(linear(x, *op.qkv), -1, (-1, op.spec.head_dim))
                return tokens.attend(op, self._rotate(op, heads, tokens))
            case graph.Either(), (text, node) if tokens.parent_slots is not None:
                return torch.where(tokens.parent_slots[:, None] < 0, text, node)
            case graph.Concat(), parts:
                return torch.cat(parts, dim=-1)
            case graph.Stack(), parts:
                return torch.stack(parts, dim=-2).flatten(-3, -2)
        raise NotImplementedError(f"{type(op).__name__} has no definition in torch, and no value was given")

    def _rotate(self, op: SelfAttention, heads: Tensor, tokens: Tokens) -> Tensor:
        """Applies the norms and RoPE to the queries and the keys."""
        rope, num_values = op.spec.rope, op.spec.num_kv_heads
        rotated = heads[..., :-num_values, :]
        # Without gradients this works in place, which spares a GPU a kernel in each layer.
        into = rotated if rope and not heads.requires_grad else None
        if op.qk_norm:
            rotated = functional.rms_norm(rotated, [op.spec.head_dim], eps=op.eps) * self._qk_norm(op)
        if rope:
            if rope not in tokens.rotations:
                tokens.rotations[rope] = self._rope_table(rope)[:, tokens.positions]
            cos, sin = tokens.rotations[rope]
            rotated = torch.addcmul(rotated * cos, rotated.roll(len(rope), -1), sin, out=into)
        return heads if into is not None else torch.cat([rotated, heads[..., -num_values:, :]], dim=-2)


def _load_norms(parameters: Parameters, op: SelfAttention) -> Tensor:
    counts = zip(op.qk_norm, (op.spec.num_heads, op.spec.num_kv_heads), strict=True)
    return torch.cat([parameters.tensor(param).expand(count, -1) for param, count in counts])


def _load_rope(parameters: Parameters, length: int, frequencies: tuple[float, ...]) -> Tensor:
    """[2, positions, 1, head_dim]: the factors of a head, and of the head with its halves swapped."""
    cos, sin = rope_table(frequencies, length)
    return parameters.put(np.stack([np.hstack([cos, cos]), np.hstack([-sin, sin])])[:, :, None])


def _plan(outputs: Collection[Op], known: Collection[Op]) -> list[tuple[Op, set[Op]]]:
    """Each op comes with the values that nothing reads after it."""
    ops = schedule(outputs, known)
    last_reader = {each: op for op in ops for each in op.inputs if each not in outputs}
    return [(op, {each for each in op.inputs if last_reader.get(each) is op}) for op in ops]
