"""Times the models' passes at start, since the best draft length depends on the host."""

import math
import time
from collections.abc import Callable, Mapping, Sequence

from specserve.backends.base import BLOCK_SIZE, Model, Segment
from specserve.policy.cost import PassCost

_ROUNDS = 5
_PATIENCE_SECONDS = 3.0  # No round starts after this long.

RunPass = Callable[[int], object]  # It runs a pass of so many rows.


def trial_pass(model: Model, max_positions: int) -> RunPass:
    """Writes in block 0, so use it before any request runs."""
    longest = min(BLOCK_SIZE, max_positions)

    def run(rows: int) -> None:
        counts = [min(longest, rows - start) for start in range(0, rows, longest)]
        model.forward([Segment([0] * count, 0, [0], num_logits=count) for count in counts])

    return run


def time_passes(passes: Mapping[str, RunPass], row_counts: Sequence[int]) -> dict[str, PassCost]:
    """The models take turns, so that a busy spell on the host cannot make one look slow beside the others."""
    for run in passes.values():
        run(1)  # The first pass compiles the executor, or loads it.
    best = {name: dict.fromkeys(row_counts, math.inf) for name in passes}
    deadline = time.perf_counter() + _PATIENCE_SECONDS
    for _ in range(_ROUNDS):
        for name, run in passes.items():
            for rows in row_counts:
                started = time.perf_counter()
                run(rows)
                best[name][rows] = min(best[name][rows], time.perf_counter() - started)
        if time.perf_counter() > deadline:
            break
    return {name: PassCost(timings) for name, timings in best.items()}
