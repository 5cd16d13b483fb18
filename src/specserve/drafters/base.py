"""The one drafter interface."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from specserve.core.draft import Draft
from specserve.core.sampling import Sampler
from specserve.policy.length import DrafterProfile, Floors


@dataclass(frozen=True)
class Ask:
    """One request, as a drafter sees it in one step."""

    request_id: str
    tokens: Sequence[int]  # the prompt and the output; from step to step it only grows
    blocks: Sequence[int]  # the request's KV blocks, which index a drafter's own cache too
    sampler: Sampler
    floors: Floors  # empty if no draft is wanted now, but one may be soon


class Drafter(Protocol):
    window: int  # the longest sequence that it can draft for
    profile: DrafterProfile

    def propose(self, asks: Sequence[Ask], budget: int) -> list[Draft]:
        """A draft for each ask, of at most `len(ask.floors)` nodes.

        A drafter with a cache may spend `budget` rows on catching up. While it is behind, its draft is empty.
        """

    def release(self, request_id: str) -> None: ...
