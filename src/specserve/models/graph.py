"""A model's forward pass as data: ops that name their inputs and their tensors. Each backend runs these.

Every op gives [rows, width]. A pass has a row for each of its tokens, until a `Select`.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from graphlib import TopologicalSorter
from math import prod
from typing import Any, TypeVar, dataclass_transform

from specserve.models.spec import Attention, GatedDelta, Routing

Kind = TypeVar("Kind")
ACTIVATIONS = ("", "silu", "gelu", "sigmoid")  # GELU is the approximation by tanh.


@dataclass(frozen=True)
class Param:
    """A tensor that the checkpoint must have."""

    name: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return prod(self.shape)


@dataclass(frozen=True)
class Linear:
    name: str
    inputs: int
    outputs: int
    has_bias: bool = False

    @cached_property
    def weight(self) -> Param:
        return Param(f"{self.name}.weight", (self.outputs, self.inputs))

    @property
    def bias(self) -> Param | None:
        return Param(f"{self.name}.bias", (self.outputs,)) if self.has_bias else None


@dataclass_transform(eq_default=False)
class _Fields:
    def __init_subclass__(cls) -> None:
        dataclass(cls, frozen=True, eq=False)


class Op(_Fields):
    width: int

    @cached_property
    def inputs(self) -> list["Op"]:
        return self._fields(Op)

    @property
    def params(self) -> list[Param]:
        pairs = ((linear.weight, linear.bias) for linear in self._fields(Linear))
        return [*self._fields(Param), *(param for pair in pairs for param in pair if param)]

    def _fields(self, kind: type[Kind]) -> list[Kind]:
        groups = (value if isinstance(value, tuple) else (value,) for value in vars(self).values())
        return [value for group in groups for value in group if isinstance(value, kind)]


class Embedding(Op):
    """The table's row for each token, times `scale`."""

    table: Param
    scale: float = 1


class TargetState(Op):
    """For a draft head, the target's hidden state in the row's slot: see `Graph.hidden_states`."""

    layer: int


class Recurrent(Op):
    """For a committed token, `first`. For a tree node, `Graph.carry` at its parent, from an earlier pass."""

    first: Op


class Either(Op):
    """For a committed token, `text`. For a tree node, `node`. A pass with nodes must need logits."""

    text: Op
    node: Op


class RMSNorm(Op):
    x: Op
    weight: Param
    eps: float
    residual: Op | None = None  # It is added to the result.


class MatMul(Op):
    """activation(linear(x)) * factor + residual, without those that it lacks."""

    x: Op
    linear: Linear
    residual: Op | None = None
    activation: str = ""
    factor: Op | None = None


class GatedMatMul(Op):
    """activation(gate(x)) * up(x)."""

    x: Op
    gate: Linear
    up: Linear
    activation: str = "silu"


class Experts(Op):
    """The gated MLPs that `scores` choose for each row, weighted and added to `residual`.

    Each of the three matrices holds all experts, one after another. `shared` is added too, times its gate.
    """

    x: Op
    scores: Op
    residual: Op
    spec: Routing
    gate: Linear
    up: Linear
    down: Linear
    shared: tuple[Op, ...] = ()  # an output, and its gate of width 1


class SelfAttention(Op):
    """Projects, norms and rotates, caches the keys and values, and attends."""

    x: Op
    spec: Attention
    layer: int  # the index of its layer in the KV cache
    qkv: tuple[Linear, ...]
    qk_norm: tuple[Param, ...]  # for the queries and for the keys, or none
    eps: float


class DeltaRule(Op):
    """A causal convolution, the gated delta rule, and a gated norm of each head.

    A request's state holds its text alone. Tree nodes leave it as it is, until `Model.advance`.
    """

    qkv: Op
    beta: Op  # For each value head, the sigmoid of this is how much of a correction is written.
    decay: Op  # The state shrinks by exp(rate * softplus(decay + decay_bias)).
    gate: Op
    spec: GatedDelta
    layer: int  # the index of its layer in the state
    conv: Param
    rate: Param
    decay_bias: Param
    norm: Param
    eps: float


class Concat(Op):
    """The parts side by side."""

    parts: tuple[Op, ...]


class Select(Op):
    """Keeps only the rows that need logits. A graph has one."""

    x: Op


class Stack(Op):
    """Turns each selected row into a row for each of the parts."""

    parts: tuple[Op, ...]


class Graph(_Fields):
    logits: Op
    hidden_states: tuple[Op, ...] = ()  # A draft head may read these: each layer's input, then the last norm.
    carry: Op | None = None  # see `Recurrent`

    @cached_property
    def ops(self) -> list[Op]:
        return schedule([self.logits])

    @cached_property
    def params(self) -> list[Param]:
        return [param for op in self.ops for param in op.params]

    @property
    def kv_shape(self) -> tuple[int, int, int]:
        """The KV cache's layers, heads and head_dim. All of its layers must be alike."""
        layers = [(op.spec.num_kv_heads, op.spec.head_dim) for op in self.find(SelfAttention)]
        (shape,) = set(layers) or {(0, 0)}
        return len(layers), *shape

    @property
    def state_size(self) -> int:
        """The floats of a request's recurrent state, but for any padding."""
        layers = [op.spec for op in self.find(DeltaRule)]
        return sum(
            n.num_value_heads * n.key_dim * n.value_dim + (n.conv_taps - 1) * n.channels for n in layers
        )

    def find(self, kind: type[Kind]) -> list[Kind]:
        return [op for op in self.ops if isinstance(op, kind)]

    def kept_states(self, aux_layers: Iterable[int]) -> list[Op]:
        """The values that each slot of the cache keeps beside its keys and values."""
        return [*(self.hidden_states[layer] for layer in aux_layers), *filter(None, [self.carry])]


def schedule(outputs: Iterable[Op], known: Collection[Any] = ()) -> list[Op]:
    """The ops that `outputs` need beyond the `known` ones, each after its inputs."""
    needs: dict[Op, list[Op]] = {}
    waiting = [op for op in outputs if op not in known]
    while waiting:
        if (op := waiting.pop()) not in needs:
            needs[op] = [each for each in op.inputs if each not in known]
            waiting += needs[op]
    return list(TopologicalSorter(needs).static_order())
