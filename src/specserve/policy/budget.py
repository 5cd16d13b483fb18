"""Spends one step's rows where they bring the most tokens a second, across the whole batch.

A node's *survival* is the chance that it is emitted, which is what its row is worth in tokens. Time is priced
in tokens too, at the rate that the server is achieving. The best plan has the most tokens less that price.
"""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from specserve.policy.acceptance import MOST_SCOPES
from specserve.policy.cost import PassCost

LEAST_SURVIVAL = 0.02  # A less likely node is not even offered.
_MEMORY = 0.95  # Each step leaves this much of the weight of those before it.
_PLAIN_PERIOD = 128  # One step in so many has no drafts, which costs under half a percent.
_PROHIBITIVE_RATE = 1e9
_DEPTHS = (1, 2, 3, 4, 6, 8, 11, 15)  # A device has a graph for each that is used.
_SPARE_SHARE = 0.15  # A pass may take so much longer for the sake of background work.
_PAUSE_SECONDS = 0.15  # A step that reads prompts should hold up the other streams for about so long.
_LEAST_CHUNK = 16  # With fewer rows, a prompt would wait for the weights more than for the arithmetic.


class Offer(NamedTuple):
    pinned: int  # nodes that are submitted whatever they cost
    survivals: Sequence[float]  # of the other nodes, best first


class Budget:
    def __init__(self, cost: PassCost, rows: int, rate: float) -> None:
        """`rows` are in the pass without any draft. `rate` is in tokens a second."""
        self.cost, self.rate, self._rows = cost, rate, rows

    @property
    def is_plain(self) -> bool:
        """Whether this step leaves out drafts only to time a plain pass."""
        return self.rate == _PROHIBITIVE_RATE

    def worth_expanding(self, offers: Sequence[Offer], prospects: Sequence[float], level: PassCost) -> int:
        """How many of the nodes that a further drafter pass could add are worth that pass and their rows.

        `prospects` are their expected survivals, best first. `level` prices the pass by the nodes expanded.
        """
        offered = sorted((survival for offer in offers for survival in offer.survivals), reverse=True)
        merged = [*((value, False) for value in offered), *((value, True) for value in prospects)]
        rows = self._rows + sum(offer.pinned for offer in offers)
        best, chosen, tokens, count, drafting = self._best_prefix(rows, offered)[0], 0, 0.0, 0, 0.0
        for survival, is_prospect in sorted(merged, reverse=True):
            rows, tokens = rows + 1, tokens + survival
            if is_prospect:
                count += 1
                drafting = level(count)
            if count and (worth := tokens - self.rate * (self.cost(rows) + drafting)) > best:
                best, chosen = worth, count
        return chosen

    def worth_depth(self, chance: float, count: int, level: PassCost) -> int:
        """How deep `count` trees should be, if that must be said before any is grown."""
        depth = 0
        for deeper in _DEPTHS:
            tokens = count * sum(chance**each for each in range(depth + 1, deeper + 1))
            rows = self.cost(self._rows + count * deeper) - self.cost(self._rows + count * depth)
            if self.is_plain or (depth and tokens < self.rate * (rows + (deeper - depth) * level(count))):
                break
            depth = deeper
        return depth

    def allot(self, offers: Sequence[Offer]) -> list[int]:
        """How many nodes of each offer get a row, the pinned ones included."""
        entries = [(survival, at) for at, offer in enumerate(offers) for survival in offer.survivals]
        entries.sort(key=lambda entry: -entry[0])
        counts = [offer.pinned for offer in offers]
        for _, at in entries[: self._best_prefix(self._rows + sum(counts), [each[0] for each in entries])[1]]:
            counts[at] += 1
        return counts

    def _best_prefix(self, rows: int, survivals: Sequence[float]) -> tuple[float, int]:
        """Every length is tried: the cost curve has steps, and a dear row may come before cheap ones."""
        best, chosen, tokens = -self.rate * self.cost(rows), 0, 0.0
        for count, survival in enumerate(survivals, 1):
            tokens += survival
            if (worth := tokens - self.rate * self.cost(rows + count)) > best:
                best, chosen = worth, count
        return best, chosen


class Traffic(NamedTuple):
    load: int
    scope: str | None = None  # A lone request's cache scope is named, so that no other's text sets its price.


class Throughput:
    """The rate that drafts have lately achieved for such traffic. It is the next step's price of time."""

    def __init__(self, cost: PassCost) -> None:
        self._cost = cost
        self._steps: Counter[int] = Counter()
        # A record has tokens, and time in plain tokens' worth.
        self._recent = lru_cache(MOST_SCOPES)(lambda traffic: [3.0 * traffic.load] * 2)

    def rate(self, traffic: Traffic) -> float:
        """It is now and then prohibitive: without a plain pass, dear drafts would look like a slower host."""
        load, (tokens, spent) = traffic.load, self._recent(traffic)
        self._steps[load] += 1
        if self._steps[load] % _PLAIN_PERIOD == _PLAIN_PERIOD // 8:
            return _PROHIBITIVE_RATE
        return max(1, tokens / spent) * load / self._cost(load)

    def observe(self, traffic: Traffic, tokens: int, passes: int, extra_seconds: float) -> None:
        record, took = self._recent(traffic), passes + extra_seconds * traffic.load / self._cost(traffic.load)
        record[:] = _MEMORY * record[0] + tokens, _MEMORY * record[1] + took


def estimate_gain(cost: PassCost, level: PassCost, chance: float, load: int, depth: int) -> tuple[float, int]:
    """The best speed-up that chains can give at this load, and how many of the requests draft for it.

    Each drafted token is accepted with `chance`.
    """
    best, plain = (1.0, 0), load / cost(load)
    tokens, drafting = float(load), 0.0
    for done in range(depth):
        before, survival = best, chance ** (done + 1)
        for count in range(1, load + 1):  # The last level may be for only some of the requests.
            seconds = cost(load * (1 + done) + count) + drafting + level(count)
            best = max(best, ((tokens + count * survival) / seconds / plain, load if done else count))
        if best == before and done:
            break
        tokens, drafting = tokens + load * survival, drafting + level(load)
    return best


def spare_rows(cost: PassCost, rows: int, most: int) -> int:
    """Rows that background work may add to a pass of `rows`. At least one, so that it is never starved."""
    limit = (1 + _SPARE_SHARE) * cost(rows)
    return next((extra for extra in range(1, most) if cost(rows + extra + 1) > limit), most)


def next_chunk(rows: int, seconds: float) -> int:
    """Rows of prompts for a step in which others decode, given that the last took `seconds` with `rows`."""
    return max(_LEAST_CHUNK, int(rows * _PAUSE_SECONDS / max(seconds, 1e-3)))
