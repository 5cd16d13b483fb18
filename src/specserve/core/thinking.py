"""Ends a model's reasoning once it has used its budget of tokens."""

from collections.abc import Sequence

from specserve.core.runtime import Thinking


class ThinkingBudget:
    """`branch` is as in `Sampler`. An answer has at most one stretch of reasoning."""

    def __init__(self, thinking: Thinking) -> None:
        self.close_id = thinking.close_id
        self._open_id, self._budget = thinking.open_id, thinking.budget or 0
        self._used = 0 if thinking.is_open else None  # It is None until the reasoning opens.
        self.has_closed = False

    def commit(self, tokens: Sequence[int]) -> None:
        self._used = self._used_after(tokens)
        self.has_closed = self.has_closed or self.close_id in tokens

    def is_spent(self, branch: Sequence[int]) -> bool:
        if self.has_closed or self.close_id in branch:
            return False
        used = self._used_after(branch)
        return used is not None and used >= self._budget

    def _used_after(self, tokens: Sequence[int]) -> int | None:
        if self._used is not None:
            return self._used + len(tokens)
        return len(tokens) - tokens.index(self._open_id) - 1 if self._open_id in tokens else None
