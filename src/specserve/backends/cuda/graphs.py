"""Replays a stage as one CUDA graph. Launching its kernels from Python takes longer than running them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from specserve.backends.torch.device import Device, Inputs, Stage, Tensors, unpack
from specserve.core.arrays import Array

# Beyond so many graphs, or so much in their inputs and outputs, new shapes are launched kernel by kernel.
_MOST_GRAPHS, _MOST_BYTES = 1024, 2**29


@dataclass
class _Graph:
    staged: Tensor  # on the host
    arrays: dict[str, Array]  # views of that
    packed: Tensor  # its copy on the device
    given: Tensors  # These inputs are on the device already.
    replay: Callable[[], None]
    outputs: Sequence[Tensor]
    used_after: int = -1  # so many waits


class GraphedDevice(Device):
    """A stage is captured after its first call, which has compiled its kernels."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._graphs: dict[Hashable, _Graph] = {}
        self._bytes = 0

    def replay(self, stage: Stage, inputs: Inputs, *constants: Hashable) -> Sequence[Tensor]:
        key = stage, constants, *inputs, *[each.shape for each in inputs.values()]
        with self.current():
            if graph := self._graphs.get(key):
                self._fill(graph, inputs)
                graph.replay()
                # All graphs share their memory, so the next may write over these.
                return [each.clone() for each in graph.outputs]
            outputs = self.call(stage, inputs, *constants)
            size = sum(each.nbytes for each in [*inputs.values(), *outputs])
            if len(self._graphs) < _MOST_GRAPHS and self._bytes + size <= _MOST_BYTES:
                self._bytes += size
                packed = (staged := self.stage(inputs)).to(self.name, copy=True)
                given = {name: each.clone() for name, each in inputs.items() if isinstance(each, Tensor)}
                captured = self._capture(stage, unpack(packed, inputs) | given, constants)
                self._graphs[key] = _Graph(staged, self._views(staged, inputs), packed, given, *captured)
            return outputs

    def _fill(self, graph: _Graph, inputs: Inputs) -> None:
        if graph.used_after == self.num_waits:  # Its last inputs may not have been copied yet.
            staged = self.stage(inputs)
        else:
            staged, graph.used_after = graph.staged, self.num_waits
            for name, array in graph.arrays.items():
                array[...] = inputs[name]
        graph.packed.copy_(staged, non_blocking=True)
        for name, tensor in graph.given.items():
            tensor.copy_(inputs[name])  # type: ignore[arg-type]

    def _views(self, staged: Tensor, inputs: Inputs) -> dict[str, Array]:
        views = unpack(staged, inputs)
        return {name: views[name].numpy() for name, each in inputs.items() if not isinstance(each, Tensor)}

    @cached_property
    def _pool(self) -> Any:
        return torch.cuda.graph_pool_handle()

    def _capture(
        self, stage: Stage, tensors: Tensors, constants: Sequence[Hashable]
    ) -> tuple[Callable[[], None], Sequence[Tensor]]:
        """It runs nothing. Other threads, such as Triton's, may go on using the GPU."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            outputs = stage(tensors, *constants)
        return graph.replay, outputs
