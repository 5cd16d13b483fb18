"""Replays a pass as one CUDA graph. Launching its kernels from Python takes longer than running them."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from specserve.core.arrays import Array

_ROW_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)


class Graphs:
    """`run` takes two-dimensional inputs that have at most a line for each row, and returns [rows, ...].

    `paddings` has, for each input, a line as wide as it can be. `run` must take such lines without harm.
    """

    def __init__(self, run: Callable[..., Tensor], paddings: Sequence[Array], device: torch.device) -> None:
        self._run, self._paddings, self._device = run, paddings, device
        tiled = (np.tile(line, (_ROW_COUNTS[-1], 1)) for line in paddings)
        self._staged = [torch.from_numpy(lines).pin_memory() for lines in tiled]
        self._inputs = [staged.to(device) for staged in self._staged]
        self._copied = torch.cuda.Event()  # type: ignore[no-untyped-call]
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        pool = torch.cuda.graph_pool_handle()
        for count in reversed(_ROW_COUNTS):  # The smaller ones then fit into the first one's memory.
            inputs, graph = [tensor[:count] for tensor in self._inputs], torch.cuda.CUDAGraph()
            run(*inputs)  # This compiles the kernels, which cannot be captured.
            with torch.cuda.graph(graph, pool):
                self._graphs[count] = graph, run(*inputs)

    def __call__(self, arrays: Sequence[Array]) -> Tensor:
        """The result may have more rows than were given, and is good until the next call."""
        rows = len(arrays[0])
        too_wide = any(array.shape[1] > len(line) for array, line in zip(arrays, self._paddings, strict=True))
        if too_wide or rows > _ROW_COUNTS[-1]:
            return self._run(*(torch.from_numpy(array).to(self._device) for array in arrays))
        count = _ROW_COUNTS[bisect_left(_ROW_COUNTS, rows)]
        self._copied.synchronize()  # A pass that returned no logits may not have read its inputs yet.
        for array, line, staged, tensor in zip(
            arrays, self._paddings, self._staged, self._inputs, strict=True
        ):
            lines = staged.numpy()
            lines[:count] = line
            lines[: len(array), : array.shape[1]] = array
            tensor[:count].copy_(staged[:count], non_blocking=True)
        self._copied.record()
        graph, result = self._graphs[count]
        graph.replay()
        return result
