"""The gated delta rule in PyTorch. Many rows are solved at once, whether they are a text or a tree."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from specserve.backends.base import Segment
from specserve.backends.batch import accepted_rows, lineage_of
from specserve.backends.torch.device import Device
from specserve.backends.torch.parameters import Parameters
from specserve.models.graph import DeltaRule, Graph

_CHUNK = 64  # The work grows with the square of the rows that are solved together.


class RecurrentStates:
    """Each state has, for each layer, the convolution's last inputs and every head's matrix."""

    def __init__(self, graph: Graph, parameters: Parameters, count: int, device: Device) -> None:
        self._parameters, self._put, self._inputs, self._matrices = parameters, device.put, {}, {}
        for op in graph.find(DeltaRule):
            spec = op.spec
            self._inputs[op] = torch.empty((count, spec.conv_taps - 1, spec.channels), device=device.name)
            shape = count, spec.num_value_heads, spec.key_dim, spec.value_dim
            self._matrices[op] = torch.empty(shape, device=device.name)
        self._segments: Sequence[Segment] = ()
        self._last_pass: dict[DeltaRule, tuple[Tensor, ...]] = {}

    def begin(self, segments: Sequence[Segment]) -> None:
        self._segments, self._last_pass = segments, {}

    def run(self, op: DeltaRule, *inputs: Tensor) -> Tensor:
        """Takes what `Tokens.recur` does, and gives [rows, heads, value_dim]."""
        if any(segment.tree for segment in self._segments):
            self._last_pass[op] = inputs
        parts = (torch.split(each, [len(segment.tokens) for segment in self._segments]) for each in inputs)
        return torch.cat([self._run(op, *each) for each in zip(self._segments, *parts, strict=True)])

    def advance(self, paths: Sequence[Sequence[int]]) -> None:
        for text, rows in accepted_rows(self._segments, paths) if self._last_pass else ():
            own = self._put(np.array(rows))
            for op, inputs in self._last_pass.items():
                self._run(op, text, *(each[own] for each in inputs))

    def copy(self, source: int, target: int) -> None:
        for states in (*self._inputs.values(), *self._matrices.values()):
            states[target] = states[source]

    def _run(self, op: DeltaRule, segment: Segment, qkv: Tensor, beta: Tensor, decay: Tensor) -> Tensor:
        spec, matrices = op.spec, self._matrices[op][segment.state]
        if not segment.start:
            self._inputs[op][segment.state].zero_()
            matrices.zero_()
        keys, ratio = spec.num_key_heads * spec.key_dim, spec.num_value_heads // spec.num_key_heads
        *both, values = torch.split(self._convolve(op, segment, qkv), [keys, keys, op.width], dim=1)
        units = (_unit(each.view(len(qkv), -1, spec.key_dim)) for each in both)
        query, key = (
            n.repeat(1, ratio, 1) if spec.is_tiled else n.repeat_interleave(ratio, 1) for n in units
        )
        parts = query * spec.key_dim**-0.5, key, values.view(len(qkv), -1, spec.value_dim), beta, decay
        heads, length, outputs = [each.transpose(0, 1) for each in parts], len(qkv) - len(segment.tree), []
        for start in range(0, length, _CHUNK):
            count = min(_CHUNK, length - start)
            sees = torch.ones(count, count, dtype=torch.bool, device=qkv.device).tril()
            output, matrices[:] = _solve(matrices, sees, *(each[:, start : start + count] for each in heads))
            outputs.append(output)
        if segment.tree:
            sees = self._put(lineage_of(segment.tree) > 0)
            outputs.append(_solve(matrices, sees, *(each[:, length:] for each in heads))[0])
        return torch.cat(outputs, dim=1).transpose(0, 1)

    def _convolve(self, op: DeltaRule, segment: Segment, qkv: Tensor) -> Tensor:
        earlier, back = self._inputs[op][segment.state], op.spec.conv_taps - 1
        inputs, text = torch.cat([earlier, qkv.float()]), back + len(qkv) - len(segment.tree)
        previous = self._put(np.array([*range(-1, text - 1), *(text + parent for parent in segment.tree)]))
        rows, total = torch.arange(back, len(inputs), device=qkv.device), torch.zeros_like(inputs[back:])
        for weights in self._parameters.tensor(op.conv).T.flip(0):
            total, rows = total + inputs[rows] * weights, previous[rows]
        earlier[:] = inputs[text - back : text]
        return functional.silu(total)


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _solve(
    state: Tensor, sees: Tensor, query: Tensor, key: Tensor, value: Tensor, beta: Tensor, decay: Tensor
) -> tuple[Tensor, Tensor]:
    """Gives the rows' outputs, and the state after the last row. `sees` marks each row and its ancestors.

    A row's correction depends on its ancestors' alone, so all are one triangular system for each head.
    """
    logs = torch.where(sees, decay[:, None], 0).sum(-1)  # [heads, rows], from `state` to each row
    kept = logs.exp()[..., None]
    between = torch.where(sees, logs[:, :, None] - logs[:, None], -torch.inf).exp()
    system = beta[..., None] * between * (key @ key.mT)
    wanted = beta[..., None] * (value - kept * (key @ state))
    fixes = torch.linalg.solve_triangular(system, wanted, upper=False, unitriangular=True)
    outputs = kept * (query @ state) + (between * (query @ key.mT)) @ fixes
    return outputs, kept[:, -1:] * state + (key * between[:, -1, :, None]).mT @ fixes
