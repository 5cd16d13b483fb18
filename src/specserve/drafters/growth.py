"""Grows trees level by level, for as long as the step's budget finds a level worth its pass.

This is EAGLE-2's dynamic tree, for any drafter that gives logits: the likeliest nodes of a level are expanded
by their likeliest children, and in the end the likeliest nodes of all are kept.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice

import numpy as np

from specserve.core.arrays import Array, Floats, Ints
from specserve.core.config import MAX_TREE_WIDTH, Choices
from specserve.core.draft import ROOT
from specserve.core.errors import InvalidRequest
from specserve.drafters.tree import Tree
from specserve.policy.budget import LEAST_SURVIVAL, Budget
from specserve.policy.cost import PassCost

# Runs the drafter on some nodes of some trees. Returns their logits, in that order: [nodes, vocab].
Expand = Callable[[Mapping[Tree, list[int]]], Iterable[Floats]]


def grow(
    trees: Sequence[Tree],
    expand: Expand,
    cost: PassCost,
    budget: Budget,
    token_ids: Ints | None = None,
    deeper_cost: PassCost | None = None,
) -> None:
    """`token_ids` says which token each logit is for, if the drafter's vocabulary is trimmed.

    `cost` prices a level. `deeper_cost` is for a drafter that does most of its work in the first.
    """
    frontier = {tree: [ROOT] for tree in trees}
    while chosen := _choose(frontier, cost, budget):
        started = budget.clock()
        logits = iter(expand(chosen))
        frontier = {}
        for tree, parents in chosen.items():
            first = len(tree.nodes)
            tree.num_expanded += sum(parent != ROOT for parent in parents)
            rows = list(islice(logits, len(parents)))
            with suppress(InvalidRequest):  # the options have a dead end here, which the target may not reach
                _add_level(tree, parents, rows, token_ids)
            budget.offers[tree.ask.request_id] = tree.offer()
            if tree[parents[0]].depth + 1 < tree.ask.permit.depth:
                frontier[tree] = list(range(first, len(tree.nodes)))
        cost.observe(sum(map(len, chosen.values())), budget.clock() - started)
        cost = deeper_cost or cost


def _choose(frontier: Mapping[Tree, list[int]], cost: PassCost, budget: Budget) -> dict[Tree, list[int]]:
    """A node is chosen before its children are known, so no drawn token decides on its own submission."""
    chosen: dict[Tree, list[int]] = {}
    prospects: list[tuple[float, Tree, int]] = []
    for tree, indices in frontier.items():
        usual, room = tree.ask.acceptance.usual, tree.ask.slots - tree.num_expanded
        if tree.has_quota or tree.ask.permit.choices:
            if nodes := _dictated(tree, indices)[:room]:
                chosen[tree] = nodes
            continue
        width = min(MAX_TREE_WIDTH, room)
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


def _dictated(tree: Tree, indices: list[int]) -> list[int]:
    """What to expand in a tree whose shape or size is configured."""
    if choices := tree.ask.permit.choices:
        return [index for index in indices if tree[index].ranks in _children(choices)]
    # A child is no likelier than its parent, so only a node that is among the best can have one that is.
    survivals = sorted((node.survival for node in tree.nodes), reverse=True)
    cut = survivals[tree.most_nodes - 1] if len(survivals) >= tree.most_nodes > 0 else -1
    best = sorted(indices, key=lambda at: -tree[at].survival)[:MAX_TREE_WIDTH]
    return [index for index in best if tree[index].survival > cut]


@cache
def _children(choices: Choices) -> dict[tuple[int, ...], list[int]]:
    return {
        parent: [node[-1] for node in choices if node[:-1] == parent] for parent in {n[:-1] for n in choices}
    }


def _must_grow(tree: Tree, index: int) -> bool:
    return tree[index].is_pinned and tree[index].depth < tree.ask.permit.least


def _add_level(tree: Tree, parents: list[int], rows: list[Floats], token_ids: Ints | None) -> None:
    sampler, permit = tree.ask.sampler, tree.ask.permit
    is_shaped = tree.has_quota or bool(permit.choices)
    width = 1 if permit.is_fixed and not is_shaped else min(MAX_TREE_WIDTH, permit.nodes or MAX_TREE_WIDTH)
    ranked, likeliest = None, []
    for parent, logits in zip(parents, rows, strict=True):
        branch = tree.branch(parent)
        if not sampler.can_pick(branch):
            continue
        if logits is not ranked or sampler.reads_history:  # Medusa has one row for a whole level
            if not math.isfinite(logits.max()):
                tree.has_failed = True
                continue
            if token_ids is None and sampler.may_draw_ahead and not is_shaped:
                # Rejection sampling accepts more than matching would, but a drawn token may never be dropped.
                probs = sampler.probs(logits, branch)
                token = sampler.pick_from(probs, branch)
                tree.probs.append(probs)
                tree.add(parent, token, 0.5 + 0.5 * float(probs[token]), is_pinned=True)
                continue
            ranked, likeliest = (
                logits,
                _likeliest(sampler.ranking(logits, branch, token_ids), width, is_shaped),
            )
        for rank, (at, confidence) in enumerate(likeliest):
            token = at if token_ids is None else int(token_ids[at])
            if not permit.choices:
                is_pinned = rank == 0 and not is_shaped and _must_grow(tree, parent)
                tree.add(parent, token, confidence, is_pinned, rank)
            elif rank in _children(permit.choices)[tree[parent].ranks] and len(tree.nodes) < tree.most_nodes:
                tree.add(parent, token, confidence, True, rank)


def _likeliest(scores: Array, count: int, however_unlikely: bool) -> list[tuple[int, float]]:
    """The best indices, each with its softmax. It is far quicker to skip scores far under the best."""
    best = scores.max()
    if not math.isfinite(best):
        return []  # the options have ruled out all that the drafter knows
    (near,) = (scores > best - 9).nonzero()
    if however_unlikely and len(near) < count:
        (near,) = (scores > -np.inf).nonzero()
    weights = np.exp(scores.take(near) - best, dtype=np.float32)
    total = float(weights.sum())
    # And quicker to sort only those that are wanted. The best has weight 1.
    least = min(1, LEAST_SURVIVAL * total)
    if however_unlikely:
        least = np.partition(weights, -count)[-count] if len(near) > count else 0
    (kept,) = (weights >= least).nonzero()
    found = sorted(zip(near[kept].tolist(), weights[kept].tolist(), strict=True), key=lambda each: -each[1])
    return [(at, weight / total) for at, weight in found[:count]]
