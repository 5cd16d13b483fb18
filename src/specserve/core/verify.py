"""The two verification rules. Under both, the tokens are distributed exactly as the target's own."""

from typing import NamedTuple

import numpy as np

from specserve.core.arrays import Floats
from specserve.core.draft import ROOT, Draft
from specserve.core.sampling import Sampler, draw


class Verdict(NamedTuple):
    tokens: list[int]  # The bonus token follows the accepted ones, unless they end with an EOS.
    path: list[int]  # the accepted nodes


def verify(logits: Floats, draft: Draft, sampler: Sampler) -> Verdict:
    """`logits` is [1 + nodes, vocab]: after the last committed token, then after each node."""
    return (by_rejection if draft.probs else by_matching)(logits, draft, sampler)


def by_matching(logits: Floats, draft: Draft, sampler: Sampler) -> Verdict:
    """Picks tokens as plain decoding would, for as long as the tree holds them."""
    tokens: list[int] = []
    path: list[int] = []
    node = ROOT
    while True:
        tokens.append(sampler.pick(logits[node + 1], tokens))
        child = draft.child(node, tokens[-1])
        if child is not None:
            path.append(node := child)
        if child is None or sampler.ends_at(tokens[-1]):
            return Verdict(tokens, path)
        if not sampler.can_pick(tokens):
            return Verdict(tokens, path[:-1])  # The last one counts as the bonus token.


def by_rejection(logits: Floats, draft: Draft, sampler: Sampler) -> Verdict:
    """Modified rejection sampling, for a chain whose tokens were drawn from `draft.probs`."""
    tokens: list[int] = []
    for token, draft_probs in zip(draft.tokens, draft.probs, strict=True):
        target_probs = sampler.probs(logits[len(tokens)], tokens)
        if not sampler.rng.random() * draft_probs[token] < target_probs[token]:
            residual = np.maximum(target_probs - draft_probs, 0)
            # The residual can be all 0 only by rounding.
            last = draw(residual if residual.any() else target_probs, sampler.rng)
            break
        tokens.append(token)
        if sampler.ends_at(token):
            return Verdict(tokens, list(range(len(tokens))))
    else:
        if not sampler.can_pick(tokens):  # The drafter has fetched every mask before this one.
            return Verdict(tokens, list(range(len(tokens) - 1)))
        last = sampler.pick(logits[len(tokens)], tokens)
    return Verdict([*tokens, last], list(range(len(tokens))))
