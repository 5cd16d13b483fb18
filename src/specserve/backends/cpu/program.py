"""Compiles a graph to a table of phases. Each kind of op has a function in `ops` that adds its own."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple, get_type_hints

import numba
import numpy as np
from numba import types

from specserve.backends.base import LoadOptions, Segment
from specserve.backends.cpu.cache import KVCache
from specserve.backends.cpu.executor import ALWAYS, IF_LOGITS, IF_TEXT, SELECTED, Phase, Tasks
from specserve.backends.cpu.jit import cacheable, entry_point, kernel
from specserve.backends.cpu.packing import PendingMatrix
from specserve.backends.cpu.simd import index
from specserve.backends.cpu.step import Buffer, Scratch, Workspace, padded
from specserve.core.arrays import Array, Floats
from specserve.models.graph import DeltaRule, Either, Op, Param, Recurrent, Select, SelfAttention, schedule
from specserve.models.network import Network

LOGITS = 0  # This tensor is made anew for each pass.
_PER_ROW = Tasks(per_row=1)


class Value(NamedTuple):
    """Where an op's result lies."""

    tensor: int
    rows: int  # as `Phase.rows`
    repeat: int = 1


class Program:
    def __init__(
        self, network: Network, options: LoadOptions, target_states: Mapping[int, Floats], threads: int
    ) -> None:
        self.graph = graph = network.graph
        self.threads = threads
        self.options, self.cache, self.target_states = options, KVCache(graph, options), target_states
        self.tensors: list[Buffer | Floats] = [np.empty((0, 0), np.float32)]
        self.values: dict[Op, Value] = {}
        self.constants: dict[Any, Any] = {}  # The table holds their addresses, so they must live with it.
        self.weights = network.weights()
        self._phases: list[tuple[Callable[..., None], Any, tuple[int, int, Tasks]]] = []
        self.recurrent_phases: list[int] = []
        # These values outlast their pass, so that its accepted rows can be added to the states.
        self.lasting = [each for op in graph.find(DeltaRule) for each in (op.qkv, op.beta, op.decay)]
        self._free: dict[Buffer, list[int]] = defaultdict(list)
        self._borrowed: list[int] = []
        self._readers = Counter(each for op in graph.ops for each in op.inputs)
        # The middle of a prompt needs only what is cached, and a tree's level nothing of the target's.
        cached, forks = [op.x for op in graph.find(SelfAttention)], graph.find(Either)
        kept = [*graph.find(DeltaRule), *(graph.hidden_states[layer] for layer in options.aux_layers)]
        self._always = set(schedule(cached + kept, known=[op.node for op in forks]))
        self._if_text = set(
            schedule([*(op.first for op in graph.find(Recurrent)), *(op.text for op in forks)])
        )

    def output(self, op: Op, repeat: int = 1, reusable: bool = True) -> Value:
        """Finds a buffer for `op`, and decides on which rows it runs."""
        inputs = [self.values[each] for each in op.inputs]
        if isinstance(op, Select) or any(each.rows == SELECTED for each in inputs):
            rows = SELECTED
        else:
            rows = IF_TEXT if op in self._if_text else ALWAYS if op in self._always else IF_LOGITS
        repeat *= inputs[0].repeat if inputs else 1
        buffer, reusable = Buffer(padded(op.width), repeat), reusable and op not in self.lasting
        self._readers[op] += not reusable
        tensor = LOGITS if op is self.graph.logits else self.take(buffer) if reusable else self.add(buffer)
        self.values[op] = Value(tensor, rows, repeat)
        return self.values[op]

    def add(self, tensor: Buffer | Floats) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def take(self, buffer: Buffer) -> int:
        return self._free[buffer].pop() if self._free[buffer] else self.add(buffer)

    def borrow(self, buffer: Buffer) -> int:
        """A buffer for the current op alone."""
        self._borrowed.append(self.take(buffer))
        return self._borrowed[-1]

    def retire(self, op: Op) -> None:
        """Frees what `op` borrowed, and the inputs that it was the last to read."""
        freed, self._borrowed = self._borrowed, []
        for each in op.inputs:
            self._readers[each] -= 1
            freed += [self.values[each].tensor] * (not self._readers[each])
        for tensor in freed:
            if isinstance(buffer := self.tensors[tensor], Buffer):
                self._free[buffer].append(tensor)

    def vector(self, *params: Param) -> int:
        """The address of the params as rows of fp32, each padded to whole panels."""
        array = self.constants[params] = np.zeros((len(params), padded(params[0].size)), np.float32)
        array[:, : params[0].size] = [self.weights[param.name].dequantize() for param in params]
        return array.ctypes.data

    def run(
        self,
        function: Callable[..., None],
        params: Any,
        on: Value,
        tasks: Tasks = _PER_ROW,
        is_recurrent: bool = False,
    ) -> None:
        """Adds a phase: `function(params, step, rows, task, thread)`. `params` is a NamedTuple of numbers."""
        self.recurrent_phases += [len(self._phases)] * is_recurrent
        self._phases.append((function, params, (on.rows, on.repeat, tasks)))

    def link(self) -> tuple[Array, Scratch]:
        """The table, whose addresses are good for as long as this object lives, and what its phases need."""
        fields = (each for _, params, _ in self._phases for each in params)
        matrices = dict.fromkeys(each for each in fields if isinstance(each, PendingMatrix))
        # Packing makes copies, so the output layers go first, while there is room, and one by one.
        for matrix in [each for each in matrices if each.weight.shape[0] >= self.graph.logits.width]:
            matrix.pack()
            del matrices[matrix]
        with ThreadPoolExecutor(min(self.threads, 4)) as pool:
            list(pool.map(PendingMatrix.pack, matrices))
        phases = []
        for number, (function, params, counts) in enumerate(self._phases):
            values = tuple(n.describe() if isinstance(n, PendingMatrix) else n for n in params)
            record = self.constants[number] = np.array(values, _dtype(type(params)))
            phases.append((_compile(function, record.dtype).address, record.ctypes.data, *counts))
        repeat = max(value.repeat for value in self.values.values())
        return np.array(phases, _dtype(Phase)), Scratch(self.threads, repeat)


def _dtype(kind: Any) -> np.dtype[Any]:
    """A NamedTuple's fields as a record, which kernels read by the same names."""
    if kind in (int, float):
        return np.dtype(kind)
    return np.dtype([(name, _dtype(hint)) for name, hint in get_type_hints(kind).items()])


def _run_task(params: Any, step: Any, rows: int, task: int, thread: int) -> None:
    run(params, step[0], rows, task, thread)  # type: ignore[name-defined]  # noqa: F821 (given below)


@cache
def _compile(function: Callable[..., None], params: np.dtype[Any]) -> Any:
    step = numba.typeof(Workspace([Buffer(1)], [], Scratch(), 1, 1).begin([Segment([0], 0, [0], 1)]))
    arguments = numba.from_dtype(params), types.CPointer(step), index, index, index
    return entry_point(cacheable(_run_task, function.__qualname__, run=kernel(function)), *arguments)
