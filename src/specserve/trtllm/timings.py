"""Times the engines' calls as the BLS sees them. Nothing can be timed before the engines have loaded."""

import math
from itertools import accumulate

from specserve.policy.cost import PassCost

PLAIN_SAMPLE = 8  # This many streamed tokens are timed together, since they may arrive in bursts.
_FRESH_SECONDS = 0.02  # Many streams would otherwise spend more on timing than it is worth.
_STALE_SECONDS = 60
_UNJUDGED_PASSES = 32  # A plain sample is worth a request's time only after this many passes with drafts.
_FIRST_LENGTH = 4


class Timings:
    """All requests share the timings. Threads may race on a curve, which at worst loses one correction."""

    def __init__(self) -> None:
        self._plain: PassCost | None = None  # It gives a streamed token's time by the load.
        self._drafting: PassCost | None = None  # It gives a call's time on the draft engine by its tokens.
        self._round: PassCost | None = None  # It gives a round's time by the draft's length.
        self._plain_at = -math.inf
        self.drafted_passes = 0

    def plain_seconds(self, load: int) -> float:
        """Returns 0 while the time is unknown."""
        return self._plain(load) if self._plain else 0.0

    def claim_plain_sample(self, now: float) -> bool:
        """Returns whether the caller should stream a few tokens without drafts, to time them."""
        is_stale = now - self._plain_at >= _STALE_SECONDS and self.drafted_passes >= _UNJUDGED_PASSES
        if is_stale:
            self._plain_at = now
        return is_stale

    def observe_plain(self, now: float, load: int, seconds: float) -> None:
        if not self._plain or now - self._plain_at >= _FRESH_SECONDS:
            self._plain, self._plain_at = _observe(self._plain, load, seconds, growth=0), now

    def observe_drafting(self, count: int, seconds: float) -> None:
        self._drafting = _observe(self._drafting, count, seconds, growth=0.5)

    def observe_round(self, count: int, seconds: float) -> None:
        self._round = _observe(self._round, count, seconds, growth=0)

    def best_length(self, chance: float, longest: int) -> int:
        """Returns the draft length with the most tokens a second, if each is accepted with `chance`."""
        drafting, verifying = self._drafting, self._round
        if not (drafting and verifying):
            return min(_FIRST_LENGTH, longest)
        tokens = list(accumulate(chance**depth for depth in range(longest + 1)))
        return max(range(1, longest + 1), key=lambda n: tokens[n] / (drafting(n) + verifying(n)))


def _observe(cost: PassCost | None, count: int, seconds: float, growth: float) -> PassCost:
    """A new curve passes through the timing, and each further unit adds `growth` of the first one's time."""
    if cost is None:
        first = max(seconds, 1e-6) / (1 + growth * (count - 1))
        return PassCost({1: first, 2: first * (1 + growth)})
    cost.observe(count, seconds)
    return cost
