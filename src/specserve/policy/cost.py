"""What a model's pass costs on this host, by its number of rows."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from itertools import accumulate

import numpy as np

_MOST_ROWS = 4096  # Beyond its last point, the curve goes straight on.
# The truth may be so far from the timings, in logarithms: as a whole, in shape, and at a single row count.
_LEVEL, _SHAPE, _POINT = 0.3, 0.25, 0.06
_SHAPE_SPAN = 1.2  # in the logarithm of the rows
_NOISE = 0.1  # the standard deviation of one pass's logarithm
_LARGEST_ERROR = 0.3  # A stalled pass says little about the next.
_MEMORY = 0.9997  # Corrections fade by this in each pass, so a row count that looked dear is tried again.


class PassCost:
    """Seconds for a pass: timed at start at a few row counts, one among them, and corrected by every pass.

    The first few rows are nearly free, because reading the weights takes longer than computing them. Passes
    come at only a few row counts, so a Kalman filter carries what each shows over to the counts around it.
    """

    def __init__(self, timings: Mapping[int, float]) -> None:
        self._rows = rows = sorted(timings)
        self._seconds = seconds = _rising([timings[count] for count in rows])
        # The curve has a step at each tile, and between two of them rows look nearly free. So take the
        # steeper of two long spans.
        starts = (min(bisect_left(rows, rows[-1] // part), len(rows) - 2) for part in (2, 3))
        slope = max((seconds[-1] - seconds[at]) / (rows[-1] - rows[at]) for at in starts)
        while rows[-1] < _MOST_ROWS:
            seconds.append(seconds[-1] + slope * rows[-1])
            rows.append(2 * rows[-1])
        self._timed = np.array(seconds)
        apart = np.subtract.outer(np.log(rows), np.log(rows)) / _SHAPE_SPAN
        self._prior = _LEVEL**2 + _SHAPE**2 * np.exp(-(apart**2) / 2) + _POINT**2 * np.eye(len(rows))
        self._correction, self._covariance = np.zeros(len(rows)), self._prior

    def __call__(self, rows: int) -> float:
        high, share = self._locate(rows)
        return self._seconds[high - 1] * (1 - share) + self._seconds[high] * share

    def observe(self, rows: int, seconds: float) -> None:
        high, share = self._locate(min(rows, self._rows[-1]))
        near, weights = slice(high - 1, high + 1), np.array([1 - share, share])
        expected = weights @ (self._timed[near] * np.exp(self._correction[near]))
        error = min(max(math.log(max(seconds, 1e-9) / expected), -_LARGEST_ERROR), _LARGEST_ERROR)
        shared = self._covariance[:, near] @ weights  # [points]
        gain = shared / (weights @ shared[near] + _NOISE**2)
        self._correction = _MEMORY * (self._correction + gain * error)
        posterior = self._covariance - np.outer(gain, shared)
        self._covariance = self._prior + _MEMORY**2 * (posterior - self._prior)
        self._seconds = _rising((self._timed * np.exp(self._correction)).tolist())

    def _locate(self, rows: int) -> tuple[int, float]:
        """The point above `rows`, and how far towards it they are from the one before."""
        high = bisect_left(self._rows, rows, 1, len(self._rows) - 1)
        return high, (rows - self._rows[high - 1]) / (self._rows[high] - self._rows[high - 1])


def _rising(seconds: list[float]) -> list[float]:
    """Noise only adds time, so a pass costs at most what a larger one did."""
    return list(accumulate(reversed(seconds), min))[::-1]
