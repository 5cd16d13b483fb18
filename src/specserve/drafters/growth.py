"""Grows trees level by level, for as long as the step's budget finds a level worth its pass.

This is EAGLE-2's dynamic tree, for any drafter that gives logits: the likeliest nodes of a level are expanded
by their likeliest children, and in the end the likeliest nodes of all are kept.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from specserve.core.arrays import Array, Floats, Ints
from specserve.core.draft import ROOT
from specserve.drafters.tree import Tree
from specserve.policy.budget import LEAST_SURVIVAL, Budget
from specserve.policy.cost import PassCost

WIDTH = 10  # the most nodes of one tree's level to expand, and the most children of a node

# Runs the drafter on some nodes of some trees. Returns their logits, in that order: [nodes, vocab].
Expand = Callable[[Mapping[Tree, list[int]]], Floats]


def grow(
    trees: Sequence[Tree], expand: Expand, cost: PassCost, budget: Budget, token_ids: Ints | None = None
) -> None:
    """`token_ids` says which token each logit is for, if the drafter's vocabulary is trimmed."""
    frontier = {tree: [ROOT] for tree in trees}
    while chosen := _choose(frontier, cost, budget):
        started = budget.clock()
        logits = iter(expand(chosen))
        frontier = {}
        for tree, parents in chosen.items():
            first = len(tree.nodes)
            tree.num_expanded += sum(parent != ROOT for parent in parents)
            for parent in parents:
                _add_children(tree, parent, next(logits), token_ids)
            budget.offers[tree.ask.request_id] = tree.offer()
            if tree[parents[0]].depth + 1 < tree.ask.permit.depth:
                frontier[tree] = list(range(first, len(tree.nodes)))
        cost.observe(sum(map(len, chosen.values())), budget.clock() - started)


def _choose(frontier: Mapping[Tree, list[int]], cost: PassCost, budget: Budget) -> dict[Tree, list[int]]:
    """A node is chosen before its children are known, so no drawn token decides on its own submission."""
    chosen: dict[Tree, list[int]] = {}
    prospects: list[tuple[float, Tree, int]] = []
    for tree, indices in frontier.items():
        usual, width = tree.ask.acceptance.usual, min(WIDTH, tree.ask.slots - tree.num_expanded)
        for index in sorted(indices, key=lambda at: (not tree[at].is_pinned, -tree[at].survival))[:width]:
            if _must_grow(tree, index):
                chosen.setdefault(tree, []).append(index)
            elif (prospect := tree[index].survival * usual) >= LEAST_SURVIVAL:
                prospects.append((prospect, tree, index))
    if prospects:
        prospects.sort(key=lambda entry: -entry[0])
        for _, tree, index in prospects[: budget.worth_expanding([entry[0] for entry in prospects], cost)]:
            chosen.setdefault(tree, []).append(index)
    return chosen


def _must_grow(tree: Tree, index: int) -> bool:
    return tree[index].is_pinned and tree[index].depth < tree.ask.permit.least


def _add_children(tree: Tree, parent: int, logits: Floats, token_ids: Ints | None) -> None:
    if not math.isfinite(logits.max()):
        return  # a broken drafter costs speed, and fails no request
    sampler, branch = tree.ask.sampler, tree.branch(parent)
    if token_ids is None and sampler.may_draw_ahead:
        # Rejection sampling accepts more than matching would, but a drawn token may never be dropped.
        probs = sampler.probs(logits, branch)
        token = sampler.pick_from(probs, branch)
        tree.probs.append(probs)
        tree.add(parent, token, 0.5 + 0.5 * float(probs[token]), is_pinned=True)
        return
    scores = sampler.ranking(logits, branch, token_ids)
    width = 1 if tree.ask.permit.is_fixed else WIDTH
    for rank, (at, confidence) in enumerate(_likeliest(scores, width)):
        token = at if token_ids is None else int(token_ids[at])
        tree.add(parent, token, confidence, is_pinned=rank == 0 and _must_grow(tree, parent))


def _likeliest(scores: Array, count: int) -> list[tuple[int, float]]:
    """The best indices, each with its softmax. It is far quicker to skip scores far under the best."""
    best = scores.max()
    if not math.isfinite(best):
        return []  # the options have ruled out all that the drafter knows
    near = np.flatnonzero(scores > best - 9)
    weights = np.exp(scores[near] - best)
    weights /= weights.sum()
    order = np.argsort(-weights, kind="stable")[:count]
    found = list(zip(near[order].tolist(), weights[order].tolist(), strict=True))
    return [found[0], *(entry for entry in found[1:] if entry[1] >= LEAST_SURVIVAL)]
