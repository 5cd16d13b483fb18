"""All that passes between the host and a device. Only `wait` waits for it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from specserve.core.arrays import Array

# Rows are padded to one of these counts, so that a few graphs serve all. More rows hide their own launches.
ROW_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_ALIGNMENT = 16

Inputs = Mapping[str, Array | Tensor]  # For one stage, a name always has the same type.
Tensors = dict[str, Tensor]
# It takes the inputs as tensors, and then its constants. It may neither read a tensor's values nor make a
# tensor from the host's, and whatever else it depends on must never change.
Stage = Callable[..., Sequence[Tensor]]


class Device:
    def __init__(self, name: str) -> None:
        self.name = torch.device(name)
        self._is_gpu, self._is_busy = self.name.type == "cuda", False
        self.num_waits = 0

    def call(self, stage: Stage, inputs: Inputs, *constants: Hashable) -> Sequence[Tensor]:
        """Launches the stage kernel by kernel."""
        with self.current():
            return stage(unpack(self.stage(inputs).to(self.name, non_blocking=True), inputs), *constants)

    def replay(self, stage: Stage, inputs: Inputs, *constants: Hashable) -> Sequence[Tensor]:
        """As `call`, for a stage that will come again with these constants and shapes."""
        return self.call(stage, inputs, *constants)

    def stage(self, inputs: Inputs) -> Tensor:
        """Gathers the arrays in the host's memory, from which one copy takes them without a wait."""
        arrays = [each for each in inputs.values() if isinstance(each, np.ndarray)]
        starts = list(accumulate([-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in arrays], initial=0))
        staged = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=self._is_gpu)
        memory = staged.numpy().data
        for array, start in zip(arrays, starts, strict=False):
            memory[start : start + array.nbytes] = array.tobytes()
        return staged

    def put(self, array: Array) -> Tensor:
        return unpack(self.stage({"": array}).to(self.name, non_blocking=True), {"": array})[""]

    def fetch(self, tensor: Tensor) -> Array:
        """The array has its values only after `wait`."""
        self._is_busy = True
        found = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=self._is_gpu)
        return found.copy_(tensor, non_blocking=True).numpy()

    def wait(self) -> None:
        if self._is_busy:
            self._is_busy, self.num_waits = False, self.num_waits + 1
            self._synchronize()

    def current(self) -> AbstractContextManager[object]:
        """Graphs and our own kernels go to the thread's current GPU, whichever one holds their tensors."""
        return torch.cuda.device(self.name) if self._is_gpu else nullcontext()

    def _synchronize(self) -> None:
        if self._is_gpu:
            torch.cuda.current_stream(self.name).synchronize()


def unpack(packed: Tensor, inputs: Inputs) -> Tensors:
    """Views of a copy of what `Device.stage` has gathered."""
    found, start = {}, 0
    for name, each in inputs.items():
        if isinstance(each, np.ndarray):
            dtype = getattr(torch, each.dtype.name)
            found[name] = packed[start : start + each.nbytes].view(dtype).view(each.shape)
            start += -(-each.nbytes // _ALIGNMENT) * _ALIGNMENT
        else:
            found[name] = each
    return found


def row_count(rows: int) -> int:
    return next((count for count in ROW_COUNTS if count >= rows), rows)


def power_above(size: int, least: int = 1, base: int = 2) -> int:
    """The first of `least`, `least * base` and so on that is `size` at least."""
    while least < size:
        least *= base
    return least


def pad(array: Array, *shape: int, fill: int = 0) -> Array:
    """`shape` may leave out the last dimensions."""
    if array.shape[: len(shape)] == shape:
        return array
    padded = np.empty((*shape, *array.shape[len(shape) :]), array.dtype)
    padded.fill(fill)
    padded[tuple(map(slice, array.shape))] = array
    return padded
