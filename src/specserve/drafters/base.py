"""The one drafter interface."""

from collections.abc import Sequence
from typing import Protocol

from specserve.drafters.tree import Ask, Tree
from specserve.policy.budget import Budget
from specserve.policy.cost import PassCost


class Drafter(Protocol):
    window: int  # the longest sequence that it can draft for
    # Of one of its passes. None if drafting is so quick that a draft may be made and thrown away.
    cost: PassCost | None

    def lag(self, request_id: str, num_tokens: int) -> int:
        """How many rows it would have to catch up on, before it could draft for so many tokens."""

    def propose(self, asks: Sequence[Ask], budget: Budget, catch_up_rows: int) -> list[Tree]:
        """Candidates for each ask. While a drafter is behind, its tree is empty."""

    def release(self, request_id: str) -> None: ...
