"""Times a model's passes at start, since the best draft length depends on the host."""

import math
import time
from collections.abc import Sequence

from specserve.backends.base import Model, Segment

_ROUNDS = 5
_PATIENCE_SECONDS = 3.0  # no round starts after this long


def time_passes(model: Model, row_counts: Sequence[int], max_positions: int) -> dict[int, float]:
    """The best time for each number of rows. Writes in block 0, so call it before any request runs."""
    model.forward([Segment([0], 0, [0], num_logits=1)])  # the first pass compiles the kernels, or loads them
    best = dict.fromkeys(row_counts, math.inf)
    deadline = time.perf_counter() + _PATIENCE_SECONDS
    for _ in range(_ROUNDS):
        for rows in row_counts:
            count = min(rows, max_positions)
            started = time.perf_counter()
            model.forward([Segment([0] * count, 0, [0], num_logits=count)])
            best[rows] = min(best[rows], time.perf_counter() - started)
        if time.perf_counter() > deadline:
            break
    return best
