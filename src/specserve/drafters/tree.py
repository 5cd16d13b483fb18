"""A request's candidate tokens in one step, from which the budget takes the draft."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from specserve.core.arrays import Doubles
from specserve.core.config import MAX_DRAFT_TOKENS
from specserve.core.draft import ROOT, Draft
from specserve.core.lookup import Predicted
from specserve.core.sampling import Sampler
from specserve.policy.acceptance import Acceptance
from specserve.policy.budget import LEAST_SURVIVAL, Offer
from specserve.policy.controller import Permit


@dataclass(frozen=True)
class Ask:
    """One request, as a drafter sees it in one step."""

    request_id: str
    tokens: Sequence[int]  # the prompt and the output; from step to step it only grows
    blocks: Sequence[int]  # the request's KV blocks, which index a drafter's own cache too
    sampler: Sampler
    permit: Permit  # its depth is 0 if no draft is wanted now, but one may be soon
    acceptance: Acceptance
    slots: int  # free in `blocks`, which bounds the nodes that a pass can hold
    num_cached: int = 0  # the tokens that the target has read, and has hidden states for
    predicted: Predicted | None = None


class Node(NamedTuple):
    token: int
    parent: int
    depth: int
    confidence: float  # the drafter's own, given the parent
    survival: float  # the chance that it is emitted; never above its parent's
    is_pinned: bool  # submitted whatever it costs, as is its parent
    ranks: tuple[int, ...] = ()  # its name in `Choices`


_ROOT = Node(token=-1, parent=ROOT, depth=0, confidence=1.0, survival=1.0, is_pinned=True)


class Tree:
    """A node comes after its parent, and siblings come best first."""

    def __init__(self, ask: Ask) -> None:
        self.ask = ask
        self.nodes: list[Node] = []
        self.num_expanded = 0  # nodes that hold a slot in the drafter's cache
        self.probs: list[Doubles] = []  # as `Draft.probs`; such a chain is pinned whole
        self.is_predicted = False  # copied from the request's prediction
        self.has_failed = False  # the drafter's logits were not finite
        permit = ask.permit
        self.most_nodes = min(ask.slots, permit.nodes or MAX_DRAFT_TOKENS)
        # Then the best `most_nodes` are submitted, by the drafter's own confidence and whatever they cost.
        self.has_quota = permit.is_fixed and permit.nodes is not None

    def __getitem__(self, index: int) -> Node:
        return _ROOT if index == ROOT else self.nodes[index]

    def add(self, parent: int, token: int, confidence: float, is_pinned: bool, rank: int = 0) -> int:
        above = self[parent]
        survival = above.survival * (confidence if self.has_quota else self.ask.acceptance.chance(confidence))
        self.nodes.append(
            Node(token, parent, above.depth + 1, confidence, survival, is_pinned, (*above.ranks, rank))
        )
        return len(self.nodes) - 1

    def branch(self, index: int) -> list[int]:
        """The tokens from the root down to a node."""
        return [] if index == ROOT else [*self.branch(self[index].parent), self[index].token]

    def offer(self) -> Offer:
        if self.has_quota:
            return Offer(self._num_required(), ())
        optional = [node.survival for node in self.nodes if not node.is_pinned]
        pinned = len(self.nodes) - len(optional)
        likely = sorted((value for value in optional if value >= LEAST_SURVIVAL), reverse=True)
        return Offer(pinned, likely[: self.most_nodes - pinned])

    def prune(self, count: int) -> Draft:
        """The pinned nodes and the `count` best others. Ties go to the earlier node, so parents are kept."""
        ranked = sorted(range(len(self.nodes)), key=lambda at: (not self[at].is_pinned, -self[at].survival))
        kept = sorted(ranked[: self._num_required() + count])
        place = {ROOT: ROOT} | {index: at for at, index in enumerate(kept)}
        tokens, parents = (self[index].token for index in kept), (place[self[index].parent] for index in kept)
        return Draft(tuple(tokens), tuple(parents), tuple(self.probs))

    def outcomes(self, emitted: Sequence[int]) -> Iterator[tuple[float, bool, bool]]:
        """For `Acceptance.observe`: every node whose parent was emitted, whether it was submitted or not."""
        parent: int | None = ROOT
        for token in emitted:
            children = [index for index, node in enumerate(self.nodes) if node.parent == parent]
            for index in children:
                yield self[index].confidence, index == children[0], self[index].token == token
            parent = next((index for index in children if self[index].token == token), None)

    def _num_required(self) -> int:
        if self.has_quota:
            return min(len(self.nodes), self.most_nodes)
        return sum(node.is_pinned for node in self.nodes)
