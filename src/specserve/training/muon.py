"""Muon: momentum whose update is made nearly orthogonal. Small heads learn faster with it than with Adam.

PyTorch's own, from 2.9, always iterates in bfloat16, which most CPUs only emulate.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM, _WEIGHT_DECAY = 0.95, 0.03


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], lr: float, dtype: torch.dtype) -> None:
        super().__init__(matrices, {"lr": lr})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if "momentum" not in self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
                momentum = self.state[weight]["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
                update = _orthogonalise(weight.grad.lerp(momentum, _MOMENTUM).to(self._dtype))
                rate = group["lr"] * max(len(weight) / weight.shape[1], 1) ** 0.5
                weight.mul_(1 - group["lr"] * _WEIGHT_DECAY).sub_(update, alpha=rate)


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps, with Keller Jordan's coefficients, bring the singular values near 1."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalise(matrix.T).T
    matrix = matrix / (matrix.square().sum().sqrt() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=3.4445)
    return matrix
