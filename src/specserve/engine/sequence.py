"""A request inside the engine."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from specserve.core.arrays import Array
from specserve.core.errors import SpecserveError
from specserve.core.runtime import DraftCounts, Request, StepEvent, TopLogProbs
from specserve.core.sampling import Sampler

# A sink gets a request's step events. The last has a finish reason, or is an error, or None if cancelled.
Sink = Callable[[StepEvent | SpecserveError | None], None]


@dataclass(eq=False)
class Sequence:
    request: Request
    sink: Sink
    sampler: Sampler
    tokens: list[int]  # the prompt and the output
    max_length: int  # `tokens` may grow to this.
    block_table: list[int] = field(default_factory=list)
    num_computed: int = 0  # tokens whose keys and values are in the target's cache
    num_cached_tokens: int | None = None  # tokens of the prompt that were there when it was first admitted
    block_hashes: list[bytes] = field(default_factory=list)  # see `blocks.extend_hashes`
    num_cached_blocks: int = 0  # leading blocks that have been offered to the prefix cache
    drafted_blocks: dict[str, int] = field(default_factory=dict)  # Each drafter has filled so many of those.
    state: int = 0  # as in `Segment`
    checkpoints: list[int] = field(default_factory=list)  # Its state is to be saved after so many tokens.
    counts: DraftCounts = field(default_factory=DraftCounts)
    gate_reason: str = ""
    failed_methods: set[str] = field(default_factory=set)
    prompt_log_probs: list[TopLogProbs] = field(default_factory=list)  # Entry i comes from row i's logits.
    _text: Array = field(default_factory=lambda: np.empty(0, np.int32))

    @property
    def text(self) -> Array:
        """`tokens` as an array. Only the new ones are converted."""
        if len(self._text) != len(self.tokens):
            self._text = np.concatenate([self._text, np.array(self.tokens[len(self._text) :], np.int32)])
        return self._text

    @property
    def is_scoring(self) -> bool:
        """True while some of the prompt's log-probabilities are wanted and still to come."""
        is_wanted = self.request.prompt_log_probs is not None
        return is_wanted and len(self.prompt_log_probs) < len(self.request.prompt) - 1

    @property
    def is_decoding(self) -> bool:
        """False while it reads its prompt, or reads its whole text again after giving way."""
        return len(self.request.prompt) <= self.num_computed == len(self.tokens) - 1

    @property
    def is_ready(self) -> bool:
        """False while it waits for its guide's mask, and so sits steps out."""
        return not self.sampler.grammar or self.sampler.grammar.is_ready

    @property
    def room(self) -> int:
        """How many draft tokens could still be emitted, given that the target adds one of its own."""
        return self.max_length - len(self.tokens) - 1
