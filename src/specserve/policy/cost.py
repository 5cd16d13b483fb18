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
        self._timed, self._corrected = np.array(seconds), seconds
        apart = np.subtract.outer(np.log(rows), np.log(rows)) / _SHAPE_SPAN
        prior = _LEVEL**2 + _SHAPE**2 * np.exp(-(apart**2) / 2) + _POINT**2 * np.eye(len(rows))
        self._correction, self._covariance = np.zeros(len(rows)), prior
        self._fading_towards = (1 - _MEMORY**2) * prior

    def __call__(self, rows: int) -> float:
        points, seconds = self._rows, self._seconds
        high = bisect_left(points, rows, 1, len(points) - 1)
        share = (rows - points[high - 1]) / (points[high] - points[high - 1])
        return seconds[high - 1] * (1 - share) + seconds[high] * share

    def observe(self, rows: int, seconds: float) -> None:
        rows, points = min(rows, self._rows[-1]), self._rows
        high = bisect_left(points, rows, 1, len(points) - 1)
        low, share = high - 1, (rows - points[high - 1]) / (points[high] - points[high - 1])
        expected = self._corrected[low] * (1 - share) + self._corrected[high] * share
        error = min(max(math.log(max(seconds, 1e-9) / expected), -_LARGEST_ERROR), _LARGEST_ERROR)
        shared = self._covariance[low : high + 1].T.dot((1 - share, share))  # [points]
        gain = shared / (shared.item(low) * (1 - share) + shared.item(high) * share + _NOISE**2)
        self._correction = _MEMORY * (self._correction + gain * error)
        self._covariance = _MEMORY**2 * (self._covariance - gain[:, None] * shared) + self._fading_towards
        self._corrected = (self._timed * np.exp(self._correction)).tolist()
        self._seconds = _rising(self._corrected)


def _rising(seconds: list[float]) -> list[float]:
    """Noise only adds time, so a pass costs at most what a larger one did."""
    return list(accumulate(reversed(seconds), min))[::-1]
