"""The backend seam: a whole forward pass over a ragged batch, on a KV cache in blocks."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from specserve.core import host
from specserve.core.arrays import Floats
from specserve.core.config import GIB, Config
from specserve.models.decoder import LM_HEAD
from specserve.models.graph import Experts, Param
from specserve.models.network import Network
from specserve.models.weight import FLOAT_BYTES, Weight

if TYPE_CHECKING:
    from specserve.backends.growth import GrowerOf

BLOCK_SIZE = 64  # slots in a KV cache block
INTEGER_BITS = {"int8": 8, "int5": 5, "int4": 4}  # by `Precision.weight_format`
_SENSITIVE = {LM_HEAD: "int8", "v_proj.weight": "int5", "down_proj.weight": "int5"}
# These matrices are small, and decide which experts run or what a state keeps.
_NEVER_ROUNDED = ("mlp.gate.weight", "shared_expert_gate.weight", "in_proj_a.weight", "in_proj_b.weight")


@dataclass(frozen=True)
class Segment:
    """One request's rows in a pass: a chunk of its prompt, or its last token and a draft.

    A request's cache is a list of slots, and slot s lies in `block_table[s // BLOCK_SIZE]`. The rows fill the
    slots from `start` on. A slot of the text is also a position, and sees all slots before it. The last
    `len(tree)` slots are tree nodes instead: a node sees the text, its ancestors and itself.
    """

    tokens: Sequence[int]
    start: int
    block_table: Sequence[int]
    num_logits: int  # how many of the last rows need logits
    tree: Sequence[int] = ()  # each node's parent: an earlier node, or -1 for the text's last slot
    state: int = 0  # If the model has recurrent layers, this one of its states holds the text before `start`.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Precision(NamedTuple):
    dtype: str
    cache_dtype: str
    weight_format: str = ""  # Matrices are converted to this format of the backend's, if one is named.

    def format_of(self, matrix: Param) -> str:
        """As in llama.cpp's mixtures, the matrices that suffer most from 4 bits get more."""
        if matrix.name.endswith(_NEVER_ROUNDED):
            return ""
        if self.weight_format != "int4":
            return self.weight_format
        return next((more for ending, more in _SENSITIVE.items() if matrix.name.endswith(ending)), "int4")


@dataclass(frozen=True)
class LoadOptions:
    precision: Precision
    vocab_size: int  # Logits are cut to this, which drops an embedding's padding.
    max_positions: int
    num_blocks: int
    aux_layers: tuple[int, ...] = ()  # Each slot keeps these of `Graph.hidden_states`, for draft heads.
    num_states: int = 1


class Model(Protocol):
    """A loaded network with its KV cache. One thread uses it at a time.

    A drafter's model shares its target's block tables.
    """

    def forward(self, segments: Sequence[Segment]) -> Floats:
        """Caches every row's keys and values. Returns the logits asked for, in order: [rows, vocab]."""

    def rehearse(self, segments: Sequence[Segment]) -> None:
        """Runs a pass as a step would, only to be timed."""

    def move_slots(self, block_table: Sequence[int], sources: Sequence[int], start: int) -> None:
        """Copies the slots `sources` to `start` and after, which makes an accepted path part of the text."""

    def advance(self, paths: Sequence[Sequence[int]]) -> None:
        """Adds to the states the accepted nodes of the last pass, which has a path for each segment."""

    def copy_state(self, source: int, target: int) -> None: ...

    def release_cache(self, kept: Collection[int]) -> None:
        """The memory of all other blocks may go back to the system. If none is kept, so may the states'."""


class Backend(ABC):
    """The launcher plans with this too, so it imports neither torch nor numba. Its defaults are for a CPU."""

    prefill_budget = 64  # A CPU is at full speed by then, and more would only stall the other streams.
    timed_rows: tuple[int, ...] = (1, 2, 3, 4, 5, 6, 7, 8, 12, 18)

    def __init__(self, config: Config) -> None:
        self.config, self.num_threads = config, config.num_threads or host.usable_cores()

    @abstractmethod
    def target_precision(self, target: Network) -> Precision: ...

    @abstractmethod
    def draft_precision(self, draft: Network, target: Precision, quantization: str) -> Precision: ...

    @abstractmethod
    def weight_bytes(self, network: Network, precision: Precision) -> int: ...

    @abstractmethod
    def load(self, network: Network, options: LoadOptions, target: Any = None) -> Model:
        """A drafter is given its `target`, a model of the same backend."""

    def grower(self, model: Any, companion: Any, vocab_size: int) -> "GrowerOf | None":
        """A backend that has none grows its trees on the host, level by level."""
        return None

    def slot_bytes(self, network: Network, precision: Precision, aux_layers: Sequence[int]) -> int:
        """What one token takes in the cache."""
        states = sum(op.width for op in network.graph.kept_states(aux_layers))
        cached = 2 * prod(network.graph.kv_shape) * FLOAT_BYTES[precision.cache_dtype]
        return cached + states * FLOAT_BYTES[precision.dtype if self.config.uses_torch else "float32"]

    def prefill_rows(self, target: Network) -> int:
        """Each expert gets only a few of a pass's rows, so a mixture needs more to be at full speed."""
        return max(self.prefill_budget, 512 * bool(target.graph.find(Experts)))

    def widening(self, weight: Weight, precision: Precision) -> str:
        """The float type in which a quantised matrix is held, or "" if the backend has a kernel for it."""
        return precision.dtype

    def free_memory(self) -> int:
        return host.available_memory()

    def default_cache_bytes(self, free: int) -> int:
        return min(4 * GIB, free)


def physical_slot(block_table: Sequence[int], slot: int) -> int:
    """Where a request's slot lies, counting through all blocks."""
    return block_table[slot // BLOCK_SIZE] * BLOCK_SIZE + slot % BLOCK_SIZE


def blocks_for(num_slots: int) -> int:
    return -(-num_slots // BLOCK_SIZE)
