"""What a model's pass costs on this host, by its number of rows."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from itertools import accumulate
from operator import mul

_MOST_ROWS = 4096  # beyond its last point, the curve goes straight on
# The share of an error that is corrected. At a row count that is new, the curve was probably wrong there. At a
# familiar one, the host has probably changed speed, which moves the whole curve.
_LOCAL_STEP, _DRIFT_STEP = 0.6, 0.1
_VISIT_MEMORY = 0.98
_LARGEST_ERROR = 0.4  # as a logarithm; a stalled pass says little about the next
_MEMORY = 0.999  # a local correction fades, so that a row count which looked dear is tried again


class PassCost:
    """Seconds for a pass: timed at start at a few row counts, one among them, and corrected by every pass.

    The first few rows are nearly free, because reading the weights takes longer than computing them.
    """

    def __init__(self, timings: Mapping[int, float]) -> None:
        self._rows = rows = sorted(timings)
        self._timed = timed = _rising([timings[count] for count in rows])
        middle = min(bisect_left(rows, rows[-1] // 2), len(rows) - 2)  # a long span, for a steady slope
        slope = (timed[-1] - timed[middle]) / (rows[-1] - rows[middle])
        while rows[-1] < _MOST_ROWS:
            timed.append(timed[-1] + slope * rows[-1])
            rows.append(2 * rows[-1])
        self._drift = 0.0
        self._local = [0.0] * len(rows)
        self._visits = [0.0] * len(rows)
        self._seconds = list(timed)

    def __call__(self, rows: int) -> float:
        high, share = self._locate(rows)
        return self._seconds[high - 1] * (1 - share) + self._seconds[high] * share

    def observe(self, rows: int, seconds: float) -> None:
        error = min(max(math.log(max(seconds, 1e-9) / self(rows)), -_LARGEST_ERROR), _LARGEST_ERROR)
        high, share = self._locate(min(rows, self._rows[-1]))
        self._local = [_MEMORY * local for local in self._local]
        self._visits = [_VISIT_MEMORY * visits for visits in self._visits]
        for point, weight in ((high - 1, 1 - share), (high, share)):
            novelty = 1 / (1 + self._visits[point] / 3)
            self._local[point] += _LOCAL_STEP * novelty * weight * error
            self._drift += _DRIFT_STEP * (1 - novelty) ** 2 * weight * error
            self._visits[point] += weight
        factors = (math.exp(self._drift + local) for local in self._local)
        self._seconds = _rising(list(map(mul, self._timed, factors)))

    def _locate(self, rows: int) -> tuple[int, float]:
        """The point above `rows`, and how far towards it they are from the one before."""
        high = bisect_left(self._rows, rows, 1, len(self._rows) - 1)
        return high, (rows - self._rows[high - 1]) / (self._rows[high] - self._rows[high - 1])


def _rising(seconds: list[float]) -> list[float]:
    """Noise only adds time, so a pass costs at most what a larger one did."""
    return list(accumulate(reversed(seconds), min))[::-1]
