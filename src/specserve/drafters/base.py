"""The one drafter interface. A drafter scores candidates, and the engine decides which are worth a row."""

import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from specserve.backends.base import Model
from specserve.backends.growth import Grower, GrowerOf
from specserve.core.arrays import Array
from specserve.core.runtime import Request
from specserve.core.sampling import Sampler
from specserve.models.network import Network
from specserve.models.tokenizer import Tokenizer
from specserve.policy.cost import PassCost

Branch = tuple[int, ...]  # the drafted tokens that lead from the committed text to a node


class DraftRequest(Protocol):
    """A running request. It may be a dict's key, and a drafter changes none of it."""

    request: Request
    tokens: list[int]  # the prompt and the output so far
    block_table: list[int]  # The request's KV blocks index a drafter's own cache too.
    num_computed: int  # The target has read so many tokens, and has their hidden states.
    sampler: Sampler

    @property
    def text(self) -> Array: ...


class Query(NamedTuple):
    """Asks for the tokens that may follow each of `branches`, whose last ones a guide may have forced."""

    request: DraftRequest
    branches: Sequence[Branch]
    max_depth: int
    max_width: int
    is_shaped: bool  # The tree's shape is configured, so it needs `max_width` candidates however unlikely.

    def text(self, branch: Branch) -> Array:
        return np.concatenate([self.request.text, branch]) if branch else self.request.text


class Candidate(NamedTuple):
    token: int
    confidence: float  # the drafter's own chance for it, given its parent
    children: Sequence["Candidate"] = ()
    # A token that was drawn at random must have its distribution here, and no siblings. It is never dropped.
    probs: Any = None
    is_predicted: bool = False  # It was copied from the request's prediction.


Answers = Iterable[Sequence[Candidate] | None]


class LoadedModel(NamedTuple):
    model: Model
    network: Network
    max_positions: int
    # The next three are for a model that reads a text of its own.
    num_blocks: int = 0
    caches_prefixes: bool = False
    target: tuple[Tokenizer, int] | None = None  # The number is that of its ids in use.
    companion: Model | None = None  # This is `Network.companion`, loaded.
    grower_of: GrowerOf | None = None


class Drafter:
    """Only `propose` must be written. The other bodies are for a drafter without weights or state.

    Such a drafter is taken to cost nothing, and is asked only at the root and after forced tokens. One
    with weights is timed, and is asked again for as long as another level of the tree is worth its pass.
    """

    max_model_len = max_depth = sys.maxsize
    is_parallel = False  # Its first pass in a step does the work of all levels.
    reads_ahead = False  # One pass may take a branch along with its ancestors, and a row more costs little.
    prefill_share = 1.0  # To prefill a token costs so much of what expanding a node does.
    grower: Grower | None = None  # With one, it is asked only through `propose_whole`.

    @staticmethod
    def open(config: Any, target: Network, tokenizer: Tokenizer) -> Network | None:
        """Checks the drafter's own model against the target. The engine plans its memory, and loads it."""
        return None

    def __init__(self, config: Any, loaded: LoadedModel | None) -> None:
        """`config` is of the method's class in `core.methods`."""
        self.config = config

    def propose(self, queries: Sequence[Query]) -> Answers:
        """Gives each branch's candidates, best first, or None if it has failed for that request."""
        raise NotImplementedError

    def propose_whole(self, queries: Sequence[Query]) -> Answers:
        """Starts to grow each query's one branch to its depth. Only reading the result waits."""
        raise NotImplementedError

    def price(self, by_rows: PassCost) -> PassCost:
        """What its pass costs by the number of nodes expanded, of which each is usually one row."""
        return by_rows

    def start(self, request: DraftRequest, num_computed: int) -> None:
        """The request has got its blocks, perhaps not for the first time. It has filled so many slots."""

    def commit(self, request: DraftRequest, tokens: Sequence[int]) -> None:
        """The target has emitted `tokens`, with which `request.tokens` now ends."""

    def finish(self, request: DraftRequest) -> None:
        """The request has ended, or was cancelled, whether it had started or not."""

    def lag(self, request: DraftRequest) -> int:
        """How many tokens it must `prefill` before it can draft."""
        return 0

    def prefill(self, requests: Sequence[DraftRequest], max_rows: int) -> None:
        """Catches up with the requests' texts, in order of urgency."""

    def num_computed(self, request: DraftRequest) -> int:
        """How many slots of its cache hold committed text."""
        return 0

    def release_cache(self, kept: Collection[int]) -> None:
        """The memory of all other blocks may go back to the system."""
