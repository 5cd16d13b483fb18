"""Holds a request's tokens so far, and turns what the engines return into step events."""

import logging
from collections.abc import Sequence

import numpy as np

from specserve.core.arrays import Array
from specserve.core.errors import SpecserveError
from specserve.core.runtime import DraftCounts, Request, StepEvent, cut_at_end

log = logging.getLogger(__name__)


class Answer:
    def __init__(self, request: Request, max_model_len: int) -> None:
        self.request = request
        self.gate_reason = ""
        self.is_finished = False
        self.failed_methods: set[str] = set()
        self._length = len(request.prompt)
        self._buffer = np.empty(min(self._length + request.max_tokens, max_model_len), np.int32)
        self._buffer[: self._length] = request.prompt
        self._counts = DraftCounts()

    @property
    def tokens(self) -> Array:
        """Returns the prompt and the output."""
        return self._buffer[: self._length]

    @property
    def num_output_tokens(self) -> int:
        return self._length - len(self.request.prompt)

    @property
    def remaining(self) -> int:
        return len(self._buffer) - self._length

    def note_fault(self, method: str, error: SpecserveError) -> None:
        log.warning("The %s engine failed, so a request goes on without it: %s", method, error)
        self.failed_methods.add(method)
        self.gate_reason = "fault"

    def extend(
        self, tokens: list[int], method: str, drafted: int, accepted: int, log_probs: Sequence[float] = ()
    ) -> StepEvent:
        """The first `accepted` tokens came from the draft. Each of the others took a pass."""
        kept, reason = cut_at_end(tokens, self.request.stop_ids, self.remaining)
        self._buffer[self._length : self._length + len(kept)] = kept
        self._length += len(kept)
        self.is_finished = bool(reason)
        accepted = min(accepted, len(kept))
        self._counts = self._counts.plus(max(1, len(kept) - accepted), drafted, accepted)
        ids, values = tuple(kept), tuple(log_probs[: len(kept)])
        return StepEvent(ids, self._counts, values, self.gate_reason, reason, method if drafted else "")
