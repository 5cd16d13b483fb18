"""Learns how often the target accepts a drafter's tokens, for one kind of traffic."""

import math
from dataclasses import dataclass

MOST_SCOPES = 4096  # So many records of recent traffic are kept, at about 2 KB each.
_USUAL_CHANCE = 0.65
_DOUBT = 0.4  # about the standard deviation of one outcome
_PRIOR_WEIGHT = 6  # A drafter's own confidence is worth so many observations.
_MEMORY = 0.99  # Each observation leaves this much of the weight of those before it.
_HALF_LIFE_SECONDS = 60  # Without this, a drafter that was given up would never be tried again.
_BINS = 8
_CERTAIN = 0.99


@dataclass
class _Bias:
    """The mean of what happened less what was predicted, drawn towards 0 while there is little to go on."""

    total: float = 0.0
    weight: float = 0.0
    mean: float = 0.0

    def add(self, error: float, weight: float = 1) -> None:
        self.fade(_MEMORY**weight, error, weight)

    def fade(self, factor: float, error: float = 0, weight: float = 0) -> None:
        self.total, self.weight = self.total * factor + error, self.weight * factor + weight
        self.mean = self.total / (self.weight + _PRIOR_WEIGHT)


class Acceptance:
    def __init__(self, now: float) -> None:
        self._first_choice = _Bias()
        self._overall = _Bias()  # This is a factor on the confidence, and learns sooner than the bins can.
        self._bins = [_Bias() for _ in range(_BINS + 1)]  # They are narrower where siblings crowd.
        self._aged_at = now

    @property
    def expected(self) -> float:
        """The chance for a drafter's first choice, before it is made."""
        return min(_USUAL_CHANCE + self._first_choice.mean, _CERTAIN)

    @property
    def optimistic(self) -> float:
        """The expected chance plus a standard error, since a drafter that is given up cannot prove itself."""
        hope = _DOUBT / math.sqrt(self._first_choice.weight + _PRIOR_WEIGHT)
        return min(self.expected + hope, _CERTAIN)

    def chance(self, confidence: float) -> float:
        """The chance for a token to which the drafter gave `confidence`, if its parent is accepted."""
        chance = confidence * (1 + self._overall.mean) + self._bins[int(math.sqrt(confidence) * _BINS)].mean
        return 0.0 if chance < 0 else chance if chance < _CERTAIN else _CERTAIN

    def observe(self, confidence: float, is_first_choice: bool, was_right: bool) -> None:
        self._bins[int(math.sqrt(confidence) * _BINS)].add(was_right - confidence * (1 + self._overall.mean))
        self._overall.add(was_right - confidence, weight=confidence)
        if is_first_choice:
            self._first_choice.add(was_right - _USUAL_CHANCE)

    def age(self, now: float) -> None:
        if now - self._aged_at >= 1:
            for bias in (self._first_choice, self._overall, *self._bins):
                bias.fade(0.5 ** ((now - self._aged_at) / _HALF_LIFE_SECONDS))
            self._aged_at = now
