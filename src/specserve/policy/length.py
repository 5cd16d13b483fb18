"""How long a draft may grow: for as long as the next token is likely enough to repay its time."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

_LONGEST = 15
_FIRST_FLOOR = 0.7  # at most, so that a likely first token is tried at any load that the gate allows

# For each depth that a draft may reach, the least chance of being emitted for which a token there is worth
# drafting. A floor of 0 makes the length fixed.
Floors = tuple[float, ...]


class DrafterProfile(NamedTuple):
    seconds_per_token: float  # 0 if drafting is so quick that a draft may be made and thrown away
    usual_chance: float  # that a token is accepted, before anything is known of it


class PassCost:
    """Seconds for a target pass by its number of rows, from two or more timings that include one row.

    The first few rows are nearly free, because reading the weights takes longer than computing them.
    """

    def __init__(self, timings: Mapping[int, float]) -> None:
        rows = sorted(timings)
        # Noise only adds time, so a pass costs at most what a larger one did.
        seconds = list(accumulate((timings[count] for count in reversed(rows)), min))[::-1]
        self._spans = list(pairwise(zip(rows, seconds, strict=True)))

    def __call__(self, rows: int) -> float:
        (low, quick), (high, slow) = next(
            (span for span in self._spans if rows <= span[1][0]), self._spans[-1]
        )
        return quick + (slow - quick) * (rows - low) / (high - low)


def dynamic_floors(cost: PassCost, drafter: DrafterProfile, num_decoding: int) -> Floors:
    """Supposes that all decoding requests draft alike, and prices time at the best rate that gives them."""
    seconds = [
        cost(num_decoding * (1 + depth)) + depth * drafter.seconds_per_token for depth in range(_LONGEST + 1)
    ]
    tokens = accumulate(drafter.usual_chance**depth for depth in range(_LONGEST + 1))
    rate = max(count / time for count, time in zip(tokens, seconds, strict=True))
    first, *rest = (rate * (after - before) for before, after in pairwise(seconds))
    return (min(first, _FIRST_FLOOR), *rest)
