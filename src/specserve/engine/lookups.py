"""How lookups and a learned drafter share a request: one's chain is read by the other, and chances pooled."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from specserve.drafters.base import Branch, Drafter, DraftRequest, Query

_WORTH_READING = 0.3  # A lookup's chain is given to a draft model as far as it is so likely.
_TRUST = 12  # A lookup's chance to this power is the share in which it overrules a learned drafter.


def look_ahead(lookup: Drafter, request: DraftRequest, depth: int, branch: Branch) -> list[Branch]:
    """The branches along the lookup's first choices, after `branch` and short of `depth`."""
    (candidates,) = lookup.propose([Query(request, [branch], depth - 1, 1, False)])
    chain, survival = [branch], 1.0
    while candidates and (survival := survival * candidates[0].confidence) >= _WORTH_READING:
        chain.append((*chain[-1], candidates[0].token))
        candidates = candidates[0].children
    return chain[1:]


def pool(learned: Mapping[Branch, float], guessed: Iterable[tuple[Branch, float]]) -> dict[Branch, float]:
    """Each branch's chance, given its parent. Parents come first, here as in both arguments.

    Lookups rest on the same evidence, so the surest counts, and those that disagree share one whole. They get
    what the learned drafter's candidates leave. Only a lookup that is nearly always right takes more, since
    it may be copying an earlier answer that the other has never read.
    """
    looked_up: dict[Branch, float] = {}
    for branch, chance in guessed:
        looked_up[branch] = max(chance, looked_up.get(branch, 0))
    claimed, trust, taken = (defaultdict[Branch, float](float) for _ in range(3))  # by parent
    for branch, chance in looked_up.items():
        claimed[branch[:-1]] += chance
    for branch in looked_up:
        looked_up[branch] /= max(1, claimed[branch[:-1]])
        trust[branch[:-1]] = max(trust[branch[:-1]], looked_up[branch] ** _TRUST)
    chances = {branch: chance * (1 - trust[branch[:-1]]) for branch, chance in learned.items()}
    for branch, chance in chances.items():
        taken[branch[:-1]] += chance
    for branch, chance in looked_up.items():
        chances[branch] = chances.get(branch, 0) + chance * max(0, 1 - taken[branch[:-1]])
    return chances
