"""Ratios with their ranges. No advice may rest on a difference that lies inside one."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Rate = tuple[float, float]  # an amount, such as tokens, and the seconds that it took

MARGIN = 0.03  # A smaller difference is not worth a change, however sure it is.
_STUDENTS_T = {1: 12.71, 2: 4.303, 3: 3.182, 4: 2.776}  # for 95%, by the degrees of freedom
_NOTHING = 1e-9


class Ratio(NamedTuple):
    value: float | None
    range: Sequence[float] | None  # It holds the true ratio 19 times in 20. A single pair gives none.

    @property
    def inverse(self) -> "Ratio":
        return Ratio(1 / self.value, self.range and [1 / n for n in self.range[::-1]]) if self.value else self

    def is_gain(self, margin: float = MARGIN) -> bool:
        return bool(self.value and self.range and self.range[0] > 1 and self.value >= 1 + margin)

    def is_loss(self, margin: float = MARGIN) -> bool:
        return bool(self.value is not None and self.range and self.range[1] < 1 and self.value <= 1 - margin)

    def __str__(self) -> str:
        if self.value is None:
            return "-"
        if not self.range or self.range[1] > 10 * max(self.value, 1):
            return f"{self.value:.2f}x (no range)"
        return f"{self.value:.2f}x ({self.range[0]:.2f} to {self.range[1]:.2f})"


def compare(ours: Iterable[Rate], theirs: Iterable[Rate]) -> Ratio:
    """The rates pair up in order, each pair from the same work at about the same time.

    The ratio is one of sums. Its range comes from leaving out one pair at a time (the jackknife).
    """
    pairs = [(*one, *other) for one, other in zip(ours, theirs, strict=False) if one[1] and other[1]]
    sums = [sum(column) for column in zip(*pairs, strict=True)]
    if not pairs or not sums[2]:
        return Ratio(None, None)
    value, freedom = sums[0] / sums[1] / (sums[2] / sums[3]), len(pairs) - 1
    if not freedom:
        return Ratio(value, None)
    rests = [_log_ratio(*(whole - own for whole, own in zip(sums, pair, strict=True))) for pair in pairs]
    quantile = _STUDENTS_T.get(freedom, 1.96 + 2.4 / freedom + 3.2 / freedom**2)
    spread = math.exp(quantile * statistics.pstdev(rests) * math.sqrt(freedom))
    return Ratio(value, (value / spread, max(value, _NOTHING) * spread))


def _log_ratio(*rates: float) -> float:
    amount, seconds, other_amount, other_seconds = (max(each, _NOTHING) for each in rates)
    return math.log(amount / seconds / (other_amount / other_seconds))
