"""Learns how often the target accepts a drafter's tokens, for one kind of traffic."""

import math

MOST_SCOPES = 4096  # So many records of recent traffic are kept, at about 2 KB each.
_USUAL_CHANCE = 0.65
_DOUBT = 0.4  # about the standard deviation of one outcome
_USUAL_WEIGHT = 6  # The usual chance is worth so many observations.
# A drafter's own log-odds are thought to be about so far off, in level and in slope. With wider doubts, a few
# chance misses would spoil the drafts that follow.
_LEVEL, _SLOPE = 0.45, 0.2
# The slope turns about a chance of a tenth, so that a sure token's miss raises no doubtful one.
_PIVOT = -2.2
_MEMORY = 0.99  # Each observation leaves this much of the weight of those before it.
_HALF_LIFE_SECONDS = 60  # Without this, a drafter that was given up would never be tried again.
_LEAST, _CERTAIN = 0.002, 0.99


class _Calibration:
    """A logistic regression of the outcomes on the drafter's log-odds, by one Newton step for each."""

    def __init__(self) -> None:
        self._level = self._slope = 0.0  # These correct the log-odds.
        self._weights, self._totals = (0.0, 0.0, 0.0), (0.0, 0.0)  # the sums of the normal equations

    def __call__(self, odds: float) -> float:
        """This is the logistic function, in a form that cannot overflow."""
        return (1 + math.tanh((odds + self._level + self._slope * (odds - _PIVOT)) / 2)) / 2

    def add(self, odds: float, was_right: bool) -> None:
        chance, (ones, cross, squares), (first, second) = self(odds), self._weights, self._totals
        weight, lever = chance * (1 - chance), odds - _PIVOT
        error = was_right - chance + weight * (self._level + self._slope * lever)
        self._weights = ones + weight, cross + weight * lever, squares + weight * lever * lever
        self._totals = first + error, second + error * lever
        self.fade(_MEMORY)

    def fade(self, factor: float) -> None:
        (ones, cross, squares), (first, second) = self._weights, self._totals
        self._weights = ones, cross, squares = factor * ones, factor * cross, factor * squares
        self._totals = first, second = factor * first, factor * second
        ones, squares = ones + _LEVEL**-2, squares + _SLOPE**-2
        self._slope = (second - first * cross / ones) / (squares - cross * cross / ones)
        self._level = (first - cross * self._slope) / ones


class Acceptance:
    def __init__(self, now: float) -> None:
        # The second is for first choices. Of tokens that a drafter finds alike, the first may always win.
        self._calibrations = _Calibration(), _Calibration()
        self._hits = self._tries = 0.0  # These count first choices.
        self._aged_at = now

    @property
    def expected(self) -> float:
        """The chance for a drafter's first choice, before it is made."""
        return min((self._hits + _USUAL_WEIGHT * _USUAL_CHANCE) / (self._tries + _USUAL_WEIGHT), _CERTAIN)

    @property
    def optimistic(self) -> float:
        """The expected chance plus a standard error, since a drafter that is given up cannot prove itself."""
        return min(self.expected + _DOUBT / math.sqrt(self._tries + _USUAL_WEIGHT), _CERTAIN)

    def chance(self, confidence: float, is_first_choice: bool = True) -> float:
        """The chance for a token to which the drafter gave `confidence`, if its parent is accepted."""
        return min(self._calibrations[is_first_choice](_log_odds(confidence)), _CERTAIN)

    def observe(self, confidence: float, is_first_choice: bool, was_right: bool) -> None:
        self._calibrations[is_first_choice].add(_log_odds(confidence), was_right)
        if is_first_choice:
            self._hits, self._tries = _MEMORY * self._hits + was_right, _MEMORY * self._tries + 1

    def age(self, now: float) -> None:
        if now - self._aged_at >= 1:
            factor = 0.5 ** ((now - self._aged_at) / _HALF_LIFE_SECONDS)
            for calibration in self._calibrations:
                calibration.fade(factor)
            self._hits, self._tries, self._aged_at = factor * self._hits, factor * self._tries, now


def _log_odds(chance: float) -> float:
    chance = _LEAST if chance < _LEAST else chance if chance < 1 - _LEAST else 1 - _LEAST
    return math.log(chance / (1 - chance))
