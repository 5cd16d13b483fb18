"""Drafts by prompt lookup."""

import sys
from collections.abc import Sequence

from specserve.core.draft import Draft
from specserve.core.lookup import look_up
from specserve.drafters.base import Ask
from specserve.policy.length import DrafterProfile


class NgramDrafter:
    window = sys.maxsize
    profile = DrafterProfile(seconds_per_token=0.0, usual_chance=0.25)

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest

    def propose(self, asks: Sequence[Ask], budget: int) -> list[Draft]:
        return [self._draft(ask) if ask.floors else Draft() for ask in asks]

    def release(self, request_id: str) -> None:
        """It keeps nothing between steps."""

    def _draft(self, ask: Ask) -> Draft:
        match = look_up(ask.tokens, self._shortest, self._longest, len(ask.floors))
        confidence: list[float] = []
        survival = 1.0
        for depth, floor in enumerate(ask.floors[: len(match.tokens)]):
            survival *= (chance := _chance(match.length + depth))  # each accepted token lengthens the match
            if survival < floor:
                break
            confidence.append(chance)
        return Draft.chain(match.tokens[: len(confidence)], confidence=confidence)


def _chance(length: int) -> float:
    """How often the token after a match of this length is right. Fitted to SmolLM2-1.7B's answers."""
    return 0.88 * (1 - 0.73**length)
