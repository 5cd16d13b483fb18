"""Drafts by prompt lookup."""

import sys
from collections.abc import Sequence

from specserve.core.draft import ROOT
from specserve.core.lookup import look_up
from specserve.drafters.base import Drafter
from specserve.drafters.tree import Ask, Tree
from specserve.policy.budget import Budget
from specserve.policy.cost import PassCost


class NgramDrafter(Drafter):
    window = sys.maxsize
    cost: PassCost | None = None

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest

    def propose(self, asks: Sequence[Ask], budget: Budget, catch_up_rows: int) -> list[Tree]:
        return [self._draft(ask) for ask in asks]

    def _draft(self, ask: Ask) -> Tree:
        tree, node = Tree(ask), ROOT
        if ask.permit.depth:
            find = ask.predicted.look_up if ask.predicted else look_up
            match = find(ask.tokens, self._shortest, self._longest, ask.permit.depth)
            tree.is_predicted = match.is_predicted
            for depth, token in enumerate(match.tokens):
                node = tree.add(node, token, match.confidence(depth), depth < ask.permit.least)
        return tree
