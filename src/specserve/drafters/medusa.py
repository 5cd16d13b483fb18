"""Drafts with Medusa heads. Head k guesses at depth k + 1, from the target's last hidden state alone."""

import sys
from collections.abc import Iterator, Mapping, Sequence

from specserve.backends.base import Medusa, place
from specserve.core.arrays import Floats, Ints
from specserve.drafters.base import Drafter
from specserve.drafters.growth import grow
from specserve.drafters.tree import Ask, Tree
from specserve.policy.budget import Budget
from specserve.policy.cost import PassCost


class MedusaDrafter(Drafter):
    window = sys.maxsize

    def __init__(self, heads: Medusa, cost: PassCost, token_ids: Ints | None) -> None:
        self.cost: PassCost | None = cost
        self._heads = heads
        self._token_ids = token_ids
        # All heads run at once, so a deeper level only ranks logits. Use corrects this first guess.
        self._ranking_cost = PassCost({1: cost(1) / 8, 10: cost(1) / 4})

    def propose(self, asks: Sequence[Ask], budget: Budget, catch_up_rows: int) -> list[Tree]:
        assert self.cost
        guesses: dict[Tree, Floats] = {}  # [depth, vocabulary]

        def expand(chosen: Mapping[Tree, list[int]]) -> Iterator[Floats]:
            if not guesses:
                places = [place(tree.ask.blocks, tree.ask.num_cached - 1) for tree in chosen]
                logits = self._heads.forward(places, max(tree.ask.permit.depth for tree in chosen))
                guesses.update(zip(chosen, logits.swapaxes(0, 1), strict=True))
            for tree, nodes in chosen.items():
                yield from [guesses[tree][tree[nodes[0]].depth]] * len(nodes)

        trees = [Tree(ask) for ask in asks]
        wanted = [tree for tree in trees if tree.ask.permit.depth]
        grow(wanted, expand, self.cost, budget, self._token_ids, self._ranking_cost)
        return trees
