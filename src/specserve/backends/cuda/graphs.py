"""Replays a stage as one CUDA graph. Launching its kernels from Python takes longer than running them."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from specserve.backends.torch.device import Device, Inputs, Stage, Tensors, unpack
from specserve.core.arrays import Array

# Beyond so many graphs, or so much in their inputs and outputs, the least recently used are dropped.
_MOST_GRAPHS, _MOST_BYTES = 1024, 2**29

log = logging.getLogger(__name__)


@dataclass
class _Graph:
    staged: Tensor  # on the host
    arrays: dict[str, Array]  # views of that
    packed: Tensor  # its copy on the device
    given: Tensors  # These inputs are on the device already.
    replay: Callable[[], None]
    outputs: Sequence[Tensor]
    size: int  # the bytes of its inputs and outputs
    used_after: int = -1  # so many waits


class GraphedDevice(Device):
    """A stage is captured after its first call, which has compiled its kernels."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._graphs: OrderedDict[Hashable, _Graph] = OrderedDict()
        self._failed: set[Hashable] = set()
        self._bytes = 0

    def replay(self, stage: Stage, inputs: Inputs, *constants: Hashable) -> Sequence[Tensor]:
        key = stage, constants, *inputs, *[each.shape for each in inputs.values()]
        with self.current():
            if graph := self._graphs.get(key):
                self._graphs.move_to_end(key)
                self._fill(graph, inputs)
                graph.replay()
                # All graphs share their memory, so the next may write over these.
                return [each.clone() for each in graph.outputs]
            outputs = self.call(stage, inputs, *constants)
            size = sum(each.nbytes for each in [*inputs.values(), *outputs])
            if key not in self._failed and size <= _MOST_BYTES // 8:
                try:
                    self._keep(key, self._graph(stage, inputs, constants, size))
                except RuntimeError as error:  # Memory may have run out. The stage itself has its results.
                    if not self._failed:
                        log.warning("A CUDA graph could not be captured, so some steps are slower: %s", error)
                    self._failed.add(key)
            return outputs

    def _graph(self, stage: Stage, inputs: Inputs, constants: Sequence[Hashable], size: int) -> _Graph:
        packed = (staged := self.stage(inputs)).to(self.name, copy=True)
        given = {name: each.clone() for name, each in inputs.items() if isinstance(each, Tensor)}
        replay, outputs = self._capture(stage, unpack(packed, inputs) | given, constants)
        return _Graph(staged, self._views(staged, inputs), packed, given, replay, outputs, size)

    def _keep(self, key: Hashable, graph: _Graph) -> None:
        self._graphs[key], self._bytes = graph, self._bytes + graph.size
        while len(self._graphs) > _MOST_GRAPHS or self._bytes > _MOST_BYTES:
            self._bytes -= self._graphs.popitem(last=False)[1].size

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
