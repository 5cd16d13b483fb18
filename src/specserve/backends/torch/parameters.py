"""Where a `Net` finds the tensors that its ops name."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from specserve.core.arrays import Array
from specserve.models.graph import Linear, Param
from specserve.models.network import Weights
from specserve.models.weight import BFLOAT16, Weight


class Parameters:
    """A checkpoint's, frozen, and loaded at their first use. Equal weights are `held` once."""

    def __init__(self, weights: Weights, device: torch.device, dtype: torch.dtype) -> None:
        self._weights, self.device, self.dtype = weights, device, dtype
        self.held: dict[tuple[Weight, ...], Tensor] = {}

    def put(self, *arrays: Array, dtype: torch.dtype | None = None) -> Tensor:
        """They are converted and joined on the host, since a GPU may have no room for the copies."""
        return torch.cat([_as_tensor(each).to(dtype or self.dtype) for each in arrays]).to(self.device)

    def tensor(self, *params: Param) -> Tensor:
        """Several are joined along their first dimension. What was computed from stored weights is fp32."""
        if (key := tuple(self._weights[param.name] for param in params)) not in self.held:
            dtype = torch.float32 if key[0].is_computed else None
            self.held[key] = self.put(*(weight.dequantize() for weight in key), dtype=dtype)
        return self.held[key]

    def linear(self, x: Tensor, *parts: Linear) -> Tensor:
        """The parts' outputs side by side, from one matmul."""
        bias = self.tensor(*(part.bias for part in parts if part.bias)) if parts[0].has_bias else None
        return functional.linear(x, self.tensor(*(part.weight for part in parts)), bias)


def _as_tensor(array: Array) -> Tensor:
    """It is a copy, since the array may be read-only. torch takes numpy's bfloat16 only as its bits."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16)
    return torch.from_numpy(array.astype(np.float32))


class ModuleParameters(Parameters):
    """Those of a module that is being trained, whose submodules have the checkpoint's names."""

    def __init__(self, module: nn.Module, device: torch.device, dtype: torch.dtype, **others: Tensor) -> None:
        super().__init__({}, device, dtype)
        self._module, self._others = module, others

    def tensor(self, *params: Param) -> Tensor:
        (name,) = (param.name for param in params)
        return self._others[name] if name in self._others else self._module.get_parameter(name)

    def linear(self, x: Tensor, *parts: Linear) -> Tensor:
        outputs: list[Tensor] = [self._module.get_submodule(part.name)(x) for part in parts]
        return outputs[0] if len(parts) == 1 else torch.cat(outputs, dim=-1)
