"""A request's candidate tokens in one step, from which the budget takes the draft.

This is EAGLE-2's dynamic tree, for any drafter: the likeliest nodes of a level are expanded by their
likeliest children, and in the end the likeliest nodes of all are kept. Each drafter grows a tree, from
and around the tokens that a guide forces, and `merge` makes one of them.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from functools import cache
from typing import NamedTuple

from specserve.core.arrays import Doubles
from specserve.core.draft import ROOT, Draft
from specserve.core.methods import MAX_DRAFT_TOKENS, MAX_TREE_WIDTH, Choices
from specserve.drafters.base import Branch, Candidate, DraftRequest, Query
from specserve.engine.lookups import pool
from specserve.policy.acceptance import Acceptance
from specserve.policy.budget import LEAST_SURVIVAL, Offer
from specserve.policy.controller import DraftLimits

# To ask what is forced after a node costs a mask, which the target needs only if it gets there.
_LIKELY = 0.4
_HOPELESS = LEAST_SURVIVAL / 2  # What follows a less likely node is not worth the time to add it.


class Node(NamedTuple):
    branch: Branch
    parent: int
    confidence: float  # the drafter's own, given the parent
    survival: float  # the chance that it is emitted, which is never above its parent's
    is_pinned: bool  # It is submitted whatever it costs, as is its parent.
    ranks: tuple[int, ...] = ()  # its name in `Choices`
    chance: float = 1.0  # the chance that it is emitted if its parent is
    is_forced: bool = False


_ROOT = Node(branch=(), parent=ROOT, confidence=1.0, survival=1.0, is_pinned=True)


class Tree:
    """A node comes after its parent, and siblings come best first."""

    def __init__(
        self,
        limits: DraftLimits,
        acceptance: Acceptance,
        free_slots: int,
        forced: Callable[[Branch], Sequence[int]],
        look_ahead: Callable[[Branch], list[Branch]] | None = None,
    ) -> None:
        """`look_ahead` gives a lookup's chain after a branch, which the drafter reads in the same pass."""
        self.limits, self.acceptance, self._look_ahead = limits, acceptance, look_ahead
        self.nodes: list[Node] = []
        self.frontier: list[int] = []  # These nodes may be expanded next.
        self.is_predicted = False
        self.seconds = 0.0  # this request's share of the drafter's time
        self._probs: list[Doubles] = []
        self._free_slots = free_slots  # Each node that is expanded takes one in the drafter's cache.
        self._max_nodes = min(free_slots, limits.max_nodes or MAX_DRAFT_TOKENS)
        # With a quota, the `max_nodes` that the drafter is surest of are submitted, whatever they cost.
        self._has_quota = limits.is_fixed and limits.max_nodes is not None
        self._is_shaped = self._has_quota or bool(limits.choices)
        self._forced = forced
        self._go_on(ROOT, ())

    def __getitem__(self, index: int) -> Node:
        return _ROOT if index == ROOT else self.nodes[index]

    @property
    def first_guess(self) -> Node | None:
        return next((node for node in self.nodes if not node.is_forced), None)

    @property
    def starts(self) -> list[int]:
        """The nodes from which a drafter without weights goes on."""
        return [at for at in self.frontier if at == ROOT or self[at].is_forced]

    def expandable(self) -> tuple[list[int], list[tuple[float, int]]]:
        """The nodes that must be expanded, and those that may, each with its best child's likely survival."""
        room = self._free_slots
        if choices := self.limits.choices:
            return [at for at in self.frontier if self[at].ranks in _children(choices)][:room], []
        best = sorted(self.frontier, key=lambda at: (not self[at].is_pinned, -self[at].survival))
        best = best[: min(MAX_TREE_WIDTH, room)]
        if self._has_quota:
            # A child is no likelier than its parent, so only a node among the best can have one that is.
            survivals = sorted((node.survival for node in self.nodes), reverse=True)
            cut = survivals[self._max_nodes - 1] if len(survivals) >= self._max_nodes > 0 else -1
            return [at for at in best if self[at].survival > cut], []
        required = [at for at in best if self._must_grow(at)]
        usual = self.acceptance.optimistic
        prospects = [(self[at].survival * usual, at) for at in best if at not in required]
        return required, [each for each in prospects if each[0] >= LEAST_SURVIVAL]

    def query(self, request: DraftRequest, parents: Sequence[int]) -> Query:
        limits, self.frontier, branches = self.limits, [], [self[at].branch for at in parents]
        self._free_slots -= sum(parent != ROOT for parent in parents)
        if branches and self._look_ahead:
            branches += self._look_ahead(branches[0])[: max(0, self._free_slots)]
            self._free_slots -= len(branches) - len(parents)
        is_chain = limits.is_fixed and not self._is_shaped
        width = 1 if is_chain else min(MAX_TREE_WIDTH, limits.max_nodes or MAX_TREE_WIDTH)
        return Query(request, branches, limits.depth, width, self._is_shaped)

    def answer(self, parents: Sequence[int], answers: Mapping[Branch, Sequence[Candidate]]) -> None:
        """Takes what a `query` has brought. A lookup's chain counts as far as the drafter agrees with it."""
        for parent in parents:
            self.add(parent, answers[self[parent].branch])
        for branch in list(answers)[len(parents) :]:
            for at in [at for at in self.frontier if self[at].branch == branch]:
                self.frontier.remove(at)
                self.add(at, answers[branch])

    def add(self, parent: int, candidates: Sequence[Candidate]) -> None:
        """A device's tree has dozens of nodes in every step, so this is written for speed."""
        above, choices, nodes = self[parent], self.limits.choices, self.nodes
        if len(above.branch) >= self.limits.depth:
            return
        chosen = _children(choices).get(above.ranks, ()) if choices else None
        pins_first = above.is_pinned and not self._is_shaped and self._must_grow(parent)
        for rank, (token, confidence, children, probs, is_predicted) in enumerate(candidates):
            if chosen is not None and (rank not in chosen or len(nodes) >= self._max_nodes):
                continue
            if probs is not None:
                self._probs.append(probs)
            is_pinned = chosen is not None or probs is not None or (pins_first and not rank)
            chance = confidence if self._has_quota else self.acceptance.chance(confidence)
            self.is_predicted |= is_predicted
            branch, survival, ranks = (*above.branch, token), above.survival * chance, (*above.ranks, rank)
            nodes.append(Node(branch, parent, confidence, survival, is_pinned, ranks, chance))
            self._go_on(len(nodes) - 1, children)

    def merge(self, guessed: Iterable["Tree"], is_learned: bool) -> "Tree":
        """Adds the nodes of trees that were looked up. Nothing may be pinned in any."""
        learned = {node.branch: node.chance for node in self.nodes} if is_learned else {}
        chances = pool(learned, ((node.branch, node.chance) for tree in guessed for node in tree.nodes))
        merged, indices = copy(self), {branch: at for at, branch in enumerate(chances)}
        merged.nodes = []
        for branch, chance in chances.items():
            parent = indices.get(branch[:-1], ROOT)
            merged.nodes.append(Node(branch, parent, chance, merged[parent].survival * chance, False))
        return merged

    def offer(self) -> Offer:
        if self._has_quota:
            return Offer(min(len(self.nodes), self._max_nodes), ())
        optional = [node.survival for node in self.nodes if not node.is_pinned]
        pinned = len(self.nodes) - len(optional)
        likely = sorted((value for value in optional if value >= LEAST_SURVIVAL), reverse=True)
        return Offer(pinned, likely[: max(0, self._max_nodes - pinned)])

    def prune(self, count: int) -> Draft:
        """The `count` best nodes, the pinned ones first. Ties go to the earlier node, so parents are kept."""
        keys = [(not node.is_pinned, -node.survival) for node in self.nodes]
        kept = sorted(sorted(range(len(keys)), key=keys.__getitem__)[:count])
        places, nodes = {index: at for at, index in enumerate(kept)}, [self.nodes[at] for at in kept]
        parents = tuple([places.get(node.parent, ROOT) for node in nodes])
        return Draft(tuple([node.branch[-1] for node in nodes]), parents, tuple(self._probs))

    def learn(self, emitted: Sequence[int]) -> None:
        """Tells `acceptance` of every node whose parent was emitted, whether it was submitted or not."""
        reached = {ROOT: emitted[0]} if emitted else {}  # Each of these nodes has the token that followed it.
        for index, node in enumerate(self.nodes):
            if node.parent in reached:
                was_right, depth = node.branch[-1] == reached[node.parent], len(node.branch)
                if was_right and depth < len(emitted):
                    reached[index] = emitted[depth]
                if not node.is_forced:
                    self.acceptance.observe(node.confidence, not node.ranks[-1], was_right)

    def _go_on(self, index: int, children: Sequence[Candidate]) -> None:
        """Adds what the guide forces after a node, and then those of its `children` that agree."""
        node, depth = self[index], self.limits.depth
        if node.survival >= _LIKELY and not self.limits.choices:
            room = min(depth - len(node.branch), self._free_slots - 1)
            for token in self._forced(node.branch)[:room] if room > 0 else ():
                is_pinned = not self._is_shaped and self._must_grow(index)
                node = Node(
                    (*node.branch, token), index, 1, node.survival, is_pinned, (*node.ranks, 0), 1, True
                )
                index = len(self.nodes)
                self.nodes.append(node)
                self._free_slots -= 1  # A drafter must read it to go on.
                children = next((child.children for child in children if child.token == token), ())
        if children:
            if node.survival >= _HOPELESS or node.is_pinned or self._is_shaped:
                self.add(index, children)
        elif len(node.branch) < depth:
            self.frontier.append(index)

    def _must_grow(self, index: int) -> bool:
        return self[index].is_pinned and len(self[index].branch) < self.limits.min_depth


@cache
def _children(choices: Choices) -> dict[tuple[int, ...], list[int]]:
    return {
        parent: [node[-1] for node in choices if node[:-1] == parent] for parent in {n[:-1] for n in choices}
    }
