"""Holds a CPU to a GPU's rules: what a CUDA graph may do, and when a result has reached the host."""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode

from specserve.backends.cuda.graphs import GraphedDevice
from specserve.backends.torch.paged import PagedNet

_READS = {
    "item",
    "tolist",
    "numpy",
    "cpu",
    "nonzero",
    "unique",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
}
_FROM_THE_HOST = {"tensor", "as_tensor", "new_tensor", "__array__"}
_FACTORIES = {"arange", "empty", "zeros", "ones", "full", "eye", "rand", "randn"}


class Rules(TorchFunctionMode):
    """On a GPU, each call that it notes would wait, or would mix the host's tensors with the device's."""

    def __init__(self):
        super().__init__()
        self.broken, self._is_lifted = [], False

    @contextmanager
    def lifted(self):
        before, self._is_lifted = self._is_lifted, True
        yield
        self._is_lifted = before

    def __torch_function__(self, function, types, arguments=(), named=None):
        name, named = function.__name__, named or {}
        is_broken = name in _READS | _FROM_THE_HOST or (name in _FACTORIES and "device" not in named)
        is_broken |= name == "where" and len(arguments) == 1
        if name in ("__getitem__", "__setitem__"):
            indices = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
            is_broken |= any(
                hasattr(n, "__len__") and getattr(n, "dtype", None) != torch.int64 for n in indices
            )
            is_broken |= name == "__setitem__" and not torch.is_tensor(arguments[2])
        if is_broken and not self._is_lifted:
            self.broken.append(name)
        return function(*arguments, **named)


RULES = Rules()


class WatchedDevice(GraphedDevice):
    """A graph keeps the tensors that it was captured with, and a fetched array is rubbish until the wait."""

    def __init__(self):
        super().__init__("cpu")
        self.fetched_bytes = 0
        self.stages, self._on_their_way = [], []

    def call(self, stage, inputs, *constants):
        self._outputs = super().call(stage, inputs, *constants)
        return self._outputs

    def replay(self, stage, inputs, *constants):
        self.stages.append(getattr(stage, "__name__", "verify"))
        return super().replay(stage, inputs, *constants)

    def stage(self, inputs):
        with RULES.lifted():
            return super().stage(inputs)

    def _views(self, staged, inputs):
        with RULES.lifted():
            return super()._views(staged, inputs)

    def fetch(self, tensor):
        with RULES.lifted():
            array = super().fetch(tensor)
        self._on_their_way.append((array, array.copy()))
        self.fetched_bytes += array.nbytes
        array[...] = 12345
        return array

    def _synchronize(self):
        while self._on_their_way:
            array, values = self._on_their_way.pop()
            array[...] = values

    def _capture(self, stage, tensors, constants):
        outputs = [torch.empty_like(each) for each in self._outputs]

        def replay():
            for kept, found in zip(outputs, stage(tensors, *constants), strict=True):
                kept.copy_(found)

        return replay, outputs


def _as_kernel(method):
    def run(*arguments):
        with RULES.lifted():
            return method(*arguments)

    return run


class QuickNet(PagedNet):
    """These three are kernels on a GPU, which take too long under their interpreter for most tests."""

    gumbel, _attention, _mix = map(_as_kernel, (PagedNet.gumbel, PagedNet._attention, PagedNet._mix))
