"""Turns a drafter's logits into candidates, under the request's own options and noise."""

import math
from collections.abc import Iterator

import numpy as np

from specserve.core.arrays import Array, Floats, Ints
from specserve.core.errors import InvalidRequest
from specserve.drafters.base import Branch, Candidate, Query
from specserve.policy.budget import LEAST_SURVIVAL


def candidates(
    logits: Floats, query: Query, branch: Branch, token_ids: Ints | None
) -> list[Candidate] | None:
    """`token_ids` says which token each logit is for, if the drafter's vocabulary is trimmed."""
    sampler = query.request.sampler
    if not sampler.can_pick(branch):
        return []
    if not math.isfinite(logits.max()):
        return None
    try:
        if token_ids is None and sampler.may_draw_ahead and not query.is_shaped:
            # Rejection sampling accepts more than matching would.
            probs = sampler.probs(logits, branch)
            token = sampler.pick_from(probs, branch)
            return [Candidate(token, 0.5 + 0.5 * float(probs[token]), probs=probs)]
        best = top_k(sampler.ranking(logits, branch, token_ids), query.max_width, query.is_shaped)
    except InvalidRequest:  # The options have a dead end here, which the target may not reach.
        return []
    return [Candidate(at if token_ids is None else int(token_ids[at]), chance) for at, chance in best]


def candidates_by_depth(
    logits: Floats, query: Query, token_ids: Ints | None
) -> Iterator[list[Candidate] | None]:
    """`logits` is [depths, vocabulary]. Only the request's options can tell a depth's branches apart."""
    found: dict[int, list[Candidate] | None] = {}
    for branch in query.branches:
        if not found.get(len(branch)) or query.request.sampler.reads_history:
            found[len(branch)] = candidates(logits[len(branch)], query, branch, token_ids)
        yield found[len(branch)]


def top_k(scores: Array, count: int, however_unlikely: bool) -> list[tuple[int, float]]:
    """The best indices, each with its softmax. It is far quicker to skip scores far under the best."""
    best = scores.max()
    if not math.isfinite(best):
        return []  # The options have ruled out all that the drafter knows.
    (near,) = (scores > best - 9).nonzero()
    if however_unlikely and len(near) < count:
        (near,) = (scores > -np.inf).nonzero()
    weights = np.exp(scores.take(near) - best, dtype=np.float32)
    total = float(weights.sum())
    # It is also quicker to sort only those that are wanted. The best has weight 1.
    least = min(1, LEAST_SURVIVAL * total)
    if however_unlikely:
        least = np.partition(weights, -count)[-count] if len(near) > count else 0
    (kept,) = (weights >= least).nonzero()
    found = sorted(zip(near[kept].tolist(), weights[kept].tolist(), strict=True), key=lambda each: -each[1])
    return [(at, weight / total) for at, weight in found[:count]]
