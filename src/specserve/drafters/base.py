"""The one drafter interface."""

from collections.abc import Collection, Sequence
from typing import Protocol

from specserve.drafters.tree import Ask, Tree
from specserve.policy.budget import Budget
from specserve.policy.cost import PassCost


class Drafter(Protocol):
    """The bodies here are for one that keeps nothing between steps."""

    window: int  # the longest sequence that it can draft for
    # Of one of its passes. None if drafting is so quick that a draft may be made and thrown away.
    cost: PassCost | None

    def lag(self, request_id: str, num_tokens: int) -> int:
        """How many rows it would have to catch up on, before it could draft for so many tokens."""
        return 0

    def propose(self, asks: Sequence[Ask], budget: Budget, catch_up_rows: int) -> list[Tree]:
        """Candidates for each ask. While a drafter is behind, its tree is empty."""

    def num_filled(self, request_id: str) -> int:
        """The slots of its cache that hold committed text."""
        return 0

    def resume(self, request_id: str, num_filled: int, num_tokens: int) -> None:
        """A new request of `num_tokens` has blocks in which it has filled so many slots already."""
        return

    def release(self, request_id: str) -> None:
        return

    def release_cache(self, kept: Collection[int]) -> None:
        """As `Model.release_cache`."""
        return
