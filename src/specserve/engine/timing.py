"""Times the models' passes at start, since the best draft length depends on the host."""

import math
import time
from collections.abc import Mapping, Sequence
from itertools import product

from specserve.backends.base import BLOCK_SIZE, Segment
from specserve.drafters.base import LoadedModel
from specserve.policy.cost import PassCost

_ROUNDS = 5
_PATIENCE_SECONDS = 3.0  # Each further round adds less, so after n of them the limit is this over n.


def time_passes(models: Mapping[str, LoadedModel], row_counts: Sequence[int]) -> dict[str, PassCost]:
    """The models take turns, so that a busy spell on the host cannot make one look slow beside the others."""
    for loaded in models.values():  # A first pass compiles what it needs, and a device captures each size.
        for rows in row_counts if loaded.grower_of else [1]:
            _time_pass(loaded, rows)
    best = {name: dict.fromkeys(row_counts, math.inf) for name in models}
    started = time.perf_counter()
    for done in range(1, _ROUNDS + 1):
        for name, rows in product(models, row_counts):
            best[name][rows] = min(best[name][rows], _time_pass(models[name], rows))
        if time.perf_counter() - started > _PATIENCE_SECONDS / done:
            break
    return {name: PassCost(timings) for name, timings in best.items()}


def _time_pass(loaded: LoadedModel, rows: int) -> float:
    """It writes in block 0, so no request may be running."""
    longest, started = min(BLOCK_SIZE, loaded.max_positions), time.perf_counter()
    counts = [min(longest, rows - start) for start in range(0, rows, longest)]
    # Equal tokens would all wake the same experts of a mixture.
    texts = ([7 * at % loaded.network.spec.vocab_size for at in range(count)] for count in counts)
    loaded.model.rehearse([Segment(text, 0, [0], num_logits=len(text)) for text in texts])
    return time.perf_counter() - started
