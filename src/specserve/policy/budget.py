"""Spends one step's rows where they bring the most tokens a second, across the whole batch.

A node's *survival* is the chance that it is emitted, which is what its row is worth in tokens. Time is priced
in tokens too, at the rate that the server is achieving. The best plan has the most tokens less that price.
"""

import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from specserve.policy.cost import PassCost

LEAST_SURVIVAL = 0.02  # a less likely node is not even offered
_PACE_MEMORY = 0.95  # for each step
_PLAIN_PERIOD = 128  # steps; costs under half a percent
_PROHIBITIVE_RATE = 1e9
_SPARE_SHARE = 0.15  # how much longer a pass may take for the sake of background work


class Offer(NamedTuple):
    pinned: int  # nodes that are submitted whatever they cost
    survivals: Sequence[float]  # of the others


class Budget:
    def __init__(
        self, cost: PassCost, rows: int, rate: float, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        """`rows` are in the pass without any draft. `rate` is in tokens a second."""
        self.rate = rate
        self.clock = clock  # for timing the drafters' passes
        self.offers: dict[Hashable, Offer] = {}
        self._cost = cost
        self._rows = rows

    @property
    def is_yardstick(self) -> bool:
        """Whether this step leaves out drafts only to time a plain pass."""
        return self.rate == _PROHIBITIVE_RATE

    def worth_expanding(self, prospects: Sequence[float], level: PassCost) -> int:
        """How many of the nodes that a further drafter pass could add are worth that pass and their rows.

        `prospects` are their expected survivals, best first. `level` prices the pass by the nodes expanded.
        """
        offered = [survival for offer in self.offers.values() for survival in offer.survivals]
        merged = sorted(
            [*((value, False) for value in offered), *((value, True) for value in prospects)], reverse=True
        )
        best, chosen = self._best_prefix(sorted(offered, reverse=True))[0], 0
        rows, tokens, count, drafting = self._fixed_rows(), 0.0, 0, 0.0
        for survival, is_prospect in merged:
            rows, tokens = rows + 1, tokens + survival
            if is_prospect:
                count += 1
                drafting = level(count)
            if count and (worth := tokens - self.rate * (self._cost(rows) + drafting)) > best:
                best, chosen = worth, count
        return chosen

    def allot(self) -> dict[Hashable, int]:
        """How many of each offer's survivals, best first, get a row."""
        entries = [(survival, key) for key, offer in self.offers.items() for survival in offer.survivals]
        entries.sort(key=lambda entry: -entry[0])
        counts = dict.fromkeys(self.offers, 0)
        for _, key in entries[: self._best_prefix([survival for survival, _ in entries])[1]]:
            counts[key] += 1
        return counts

    def _best_prefix(self, survivals: Sequence[float]) -> tuple[float, int]:
        """Every length is tried: the cost curve has steps, and a dear row may come before cheap ones."""
        rows, tokens = self._fixed_rows(), 0.0
        best, chosen = -self.rate * self._cost(rows), 0
        for count, survival in enumerate(survivals, 1):
            tokens += survival
            if (worth := tokens - self.rate * self._cost(rows + count)) > best:
                best, chosen = worth, count
        return best, chosen

    def _fixed_rows(self) -> int:
        return self._rows + sum(offer.pinned for offer in self.offers.values())


class Pace:
    """The rate that drafts have lately achieved at each load. It is the price of time in the next step."""

    def __init__(self, cost: PassCost) -> None:
        self._cost = cost
        self._steps: Counter[int] = Counter()
        self._recent: dict[int, tuple[float, float]] = {}  # by load: tokens, and time in plain tokens' worth

    def rate(self, load: int) -> float:
        """Now and then prohibitive: without a plain pass, dear drafts would look like a slower host."""
        self._steps[load] += 1
        if self._steps[load] % _PLAIN_PERIOD == _PLAIN_PERIOD // 8:
            return _PROHIBITIVE_RATE
        tokens, spent = self._recent.get(load, (1, 1))
        return max(1, tokens / spent) * load / self._cost(load)

    def observe(self, load: int, tokens: int, passes: int, extra_seconds: float) -> None:
        before, spent = self._recent.get(load, (3 * load, 3 * load))
        took = passes + extra_seconds * load / self._cost(load)
        self._recent[load] = _PACE_MEMORY * before + tokens, _PACE_MEMORY * spent + took


class Outlook(NamedTuple):
    gain: float  # throughput over plain decoding's
    takers: int  # how many of the requests draft. Cheap rows may be too few for all


def foresee(cost: PassCost, level: PassCost, chance: float, load: int, depth: int) -> Outlook:
    """The best that chains can do at this load, if each drafted token is accepted with `chance`."""
    best, plain = Outlook(1.0, 0), load / cost(load)
    tokens, drafting = float(load), 0.0
    for done in range(depth):
        before, survival = best, chance ** (done + 1)
        for count in range(1, load + 1):  # the last level may be for only some of the requests
            seconds = cost(load * (1 + done) + count) + drafting + level(count)
            best = max(best, Outlook((tokens + count * survival) / seconds / plain, load if done else count))
        if best == before and done:
            break
        tokens, drafting = tokens + load * survival, drafting + level(load)
    return best


def spare_rows(cost: PassCost, rows: int, most: int) -> int:
    """Rows that background work may add to a pass of `rows`. At least one, so that it is never starved."""
    limit = (1 + _SPARE_SHARE) * cost(rows)
    return next((extra for extra in range(1, most) if cost(rows + extra + 1) > limit), most)
