"""The one place that decides which drafter works for which request, how much it drafts, and why not.

The controller gives the limits that hold on any runtime. Within them, the planner spends a step's time where
it brings the most tokens a second.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from math import ceil
from typing import NamedTuple

from specserve.backends.base import BLOCK_SIZE
from specserve.core.draft import Draft
from specserve.core.lookup import CONVINCING_MATCH, match_confidence
from specserve.drafters.base import Drafter
from specserve.engine.lookups import look_ahead
from specserve.engine.sequence import Sequence
from specserve.engine.tree import Tree
from specserve.policy.budget import Budget, estimate_gain
from specserve.policy.controller import Controller, DraftLimits
from specserve.policy.cost import PassCost

# A learned drafter must promise this gain to be run at all. In a batch, all wait for the drafts of some.
_LEAST_GAIN, _LEAST_BATCH_GAIN = 1.03, 1.1
# While lookups are right this often, a learned drafter would not repay reading more than so many tokens.
_SURE_LOOKUP, _LONG_LAG = 0.8, 32
_TREE_TRIES = 1.5  # A level of a tree misses about as seldom as so many first choices would.
_BEYOND_DOUBT = 0.975  # A draft model is not asked to check a lookup that is so sure.
_FEW_FORCED = 4  # In a whole tree each forced token takes a pass, so after more of them none is grown.
_USUAL_ANSWER = 128  # When a drafter's prefill is weighed, an answer is expected to go on for so many tokens.


@dataclass
class Proposal:
    """One request's draft in one step, and how it came about."""

    draft: Draft = field(default_factory=Draft)
    method: str = ""  # This method's tree is the draft's main source.
    gate_reason: str = ""
    trees: dict[str, Tree] = field(default_factory=dict)  # Each method that ran has one.

    @property
    def is_predicted(self) -> bool:
        return bool(self.method) and self.trees[self.method].is_predicted


class _Bid(NamedTuple):
    is_required: bool
    saving: float  # seconds over the rest of the answer, less the prefill
    method: str
    lag: int
    max_requests: int


class Planner:
    """Plans one step. `costs` has the drafters with weights. `load` requests are decoding, or will be."""

    def __init__(
        self,
        drafters: Mapping[str, Drafter],
        costs: Mapping[str, PassCost],
        controller: Controller,
        budget: Budget,
        load: int,
    ) -> None:
        self.proposals: dict[Sequence, Proposal] = {}
        self._drafters, self._costs, self._controller = drafters, costs, controller
        self._budget, self._load = budget, load
        self._limits: dict[Sequence, dict[str, DraftLimits]] = {}
        self._estimate_gain = cache(estimate_gain)

    def add(self, sequence: Sequence, has_spare_rows_only: bool = False) -> None:
        proposal = self.proposals[sequence] = Proposal()
        allowed = self._limits[sequence] = {}
        for method in sequence.request.methods:
            limits = DraftLimits(0, reason="load") if has_spare_rows_only else self._limit(sequence, method)
            proposal.gate_reason = limits.reason or proposal.gate_reason
            if limits.depth:
                allowed[method] = limits

    def assign_free(self) -> dict[str, dict[Sequence, Tree]]:
        """Every drafter without weights works for every request that allows it."""
        pairs = [(seq, name) for seq, allowed in self._limits.items() for name in allowed]
        return self._plant([(seq, name, seq.is_decoding) for seq, name in pairs if name not in self._costs])

    def assign_learned(self) -> dict[str, dict[Sequence, Tree]]:
        """A request gets one at most, chosen before it draws anything, as rejection sampling requires."""
        bids = {
            sequence: max(self._bid(sequence, method) for method in learned)
            for sequence, allowed in self._limits.items()
            if (learned := allowed.keys() & self._costs.keys())
        }
        chosen, counts = [], Counter[str]()
        # Where there are rows for only some, those that the drafter has kept up with go on.
        for sequence, bid in sorted(bids.items(), key=lambda item: item[1].lag):
            pays = bid.saving > 0 and counts[bid.method] < bid.max_requests
            if bid.is_required or (pays and not self._lookups_suffice(sequence, bid.lag)):
                counts[bid.method] += 1
                drafts_now = sequence.is_decoding and not self._is_settled(sequence, bid)
                chosen.append((sequence, bid.method, drafts_now))
            elif sequence.is_decoding and (self._load > 1 or not self.proposals[sequence].trees):
                self.proposals[sequence].gate_reason = "load"  # For a lone request, lookup is merely better.
        return self._plant(chosen)

    def choose_nodes(self, trees: Mapping[Sequence, Tree], cost: PassCost) -> dict[Sequence, list[int]]:
        """The nodes that are worth a drafter's next pass. No drawn token decides on its own submission."""
        chosen, prospects = {}, []
        for sequence, tree in trees.items():
            chosen[sequence], optional = tree.expandable()
            prospects += [(survival, sequence, index) for survival, index in optional]
        if prospects:
            prospects.sort(key=lambda entry: -entry[0])
            offers = [tree.offer() for tree in (self._best_trees() | dict(trees)).values()]
            count = self._budget.worth_expanding(offers, [entry[0] for entry in prospects], cost)
            for _, sequence, index in prospects[:count]:
                chosen[sequence].append(index)
        return {sequence: nodes for sequence, nodes in chosen.items() if nodes}

    def choose_depths(self, trees: Mapping[Sequence, Tree], level: PassCost) -> dict[Sequence, int]:
        """For a drafter that grows whole trees. A tree that is left out is not worth its passes."""
        depths, worth_depth = {}, cache(self._budget.worth_depth)
        for sequence, tree in trees.items():
            limits, forced = tree.limits, tuple(node.branch[-1] for node in tree.nodes)
            misses = (1 - tree.acceptance.optimistic) ** (
                1 if sequence.sampler.may_draw_ahead else _TREE_TRIES
            )
            more = worth_depth(1 - misses, len(trees), level) if len(forced) <= _FEW_FORCED else 0
            depth = min(limits.depth, max(limits.min_depth, len(forced) + more))
            if depth > len(forced) and sequence.sampler.can_pick(forced):
                depths[sequence] = depth
        return depths

    def receive(self, sequence: Sequence, method: str) -> None:
        """A learned drafter's tree is taken whatever it holds. Of the others, the most promising one is."""
        proposal = self.proposals[sequence]
        tree, rival = proposal.trees[method], proposal.trees.get(proposal.method)
        if not all(0 <= node.branch[-1] < sequence.sampler.vocab_size for node in tree.nodes):
            sequence.failed_methods.add(method)  # Such an id would fail the pass, for every request in it.
            tree.nodes.clear()
        if method in sequence.failed_methods:
            proposal.gate_reason = "fault"
        if tree.nodes and (not rival or method in self._costs or _promise(tree) > _promise(rival)):
            proposal.method = method

    def allot(self) -> dict[Sequence, Proposal]:
        """Gives rows to the likeliest candidates of the whole batch."""
        trees = {sequence: self._merge(sequence, tree) for sequence, tree in self._best_trees().items()}
        counts = self._budget.allot([tree.offer() for tree in trees.values()])
        for (sequence, tree), count in zip(trees.items(), counts, strict=True):
            self.proposals[sequence].draft = tree.prune(count)
            if not count and tree[0].survival > 0.5 and self._load > 1 and not self._budget.is_plain:
                self.proposals[sequence].gate_reason = "load"  # A likely token found no row.
        return self.proposals

    def _limit(self, sequence: Sequence, method: str) -> DraftLimits:
        if method in sequence.failed_methods or sequence.sampler.is_slow:
            return DraftLimits(0, reason="options" if sequence.sampler.is_slow else "fault")
        if sequence.room < (1 if sequence.is_decoding else 2):
            return DraftLimits(0)  # It ends before a draft could be used, so nothing is being withheld.
        if (room := self._drafters[method].max_model_len - len(sequence.tokens)) <= 0:
            return DraftLimits(0, reason="context")
        limits = self._controller.limits(sequence.request, method).within(min(room, sequence.room))
        return limits if sequence.is_decoding else limits._replace(reason="")

    def _plant(self, chosen: list[tuple[Sequence, str, bool]]) -> dict[str, dict[Sequence, Tree]]:
        """The flag says whether the request drafts now. Otherwise its drafter only keeps up with the text."""
        trees: dict[str, dict[Sequence, Tree]] = {}
        for sequence, method, drafts in chosen:
            free_slots = len(sequence.block_table) * BLOCK_SIZE - len(sequence.tokens)
            limits = self._limits[sequence][method] if drafts else DraftLimits(0)
            acceptance = self._controller.acceptance(sequence.request, method)
            lookup = self._lookup_for(sequence, method)
            ahead = partial(look_ahead, lookup, sequence, limits.depth) if lookup else None
            tree = Tree(limits, acceptance, free_slots, sequence.sampler.forced, ahead)
            trees.setdefault(method, {})[sequence] = self.proposals[sequence].trees[method] = tree
        return trees

    def _bid(self, sequence: Sequence, method: str) -> _Bid:
        limits, cost, load = self._limits[sequence][method], self._costs[method], self._load
        acceptance = self._controller.acceptance(sequence.request, method)
        # A trial on hope alone is cheap for one request, but all of a batch would pay for it.
        chance = acceptance.optimistic if load == 1 else acceptance.expected
        gain, max_requests = self._estimate_gain(self._budget.cost, cost, chance, load, limits.depth)
        tokens = min(sequence.room, max(_USUAL_ANSWER, len(sequence.tokens) - len(sequence.request.prompt)))
        plain_seconds = tokens * self._budget.cost(load) / max(1, max_requests)
        lag = self._drafters[method].lag(sequence)
        saving = plain_seconds * (1 - (_LEAST_GAIN if load == 1 else _LEAST_BATCH_GAIN) / gain)
        prefill = cost(ceil(lag * self._drafters[method].prefill_share)) if lag else 0
        return _Bid(limits.min_depth > 0, saving - prefill, method, lag, max_requests)

    def _lookups_suffice(self, sequence: Sequence, lag: int) -> bool:
        is_sure = any(t.acceptance.expected > _SURE_LOOKUP for t in self.proposals[sequence].trees.values())
        return is_sure and lag > _LONG_LAG and (self._load > 1 or sequence.is_decoding)

    def _lookup_for(self, sequence: Sequence, method: str) -> Drafter | None:
        """The free drafter whose chains the method checks, so that text which repeats takes few passes."""
        drafter = self._drafters[method]
        if self._load != 1 or drafter.grower or not drafter.reads_ahead:
            return None
        proposal, sampler, allowed = self.proposals[sequence], sequence.sampler, self._limits[sequence]
        if not (lookups := [name for name in proposal.trees if name not in sequence.failed_methods]):
            return None
        # A drawn chain or a dictated shape takes no guesses. Guides and predictions follow only real text.
        is_dictated = sampler.may_draw_ahead or any(allowed[name].is_fixed for name in (method, *lookups))
        if is_dictated or sampler.grammar or sequence.request.prediction:
            return None
        return self._drafters[proposal.method or lookups[-1]]

    def _is_settled(self, sequence: Sequence, bid: _Bid) -> bool:
        """Whether a free drafter's guess is as good as the learned one's would be."""
        proposal = self.proposals[sequence]
        if not (first := proposal.method and proposal.trees[proposal.method].first_guess):
            return False
        if self._lookup_for(sequence, bid.method):  # To check the guess costs about what catching up would.
            return first.survival >= _BEYOND_DOUBT
        if self._limits[sequence][bid.method].is_fixed:  # Nothing measured may decide, so that counts repeat.
            return first.confidence >= match_confidence(CONVINCING_MATCH)
        # Where a lookup matches well, the text is easy for a learned drafter too: halfway to certain.
        chance = (1 + self._controller.acceptance(sequence.request, bid.method).optimistic) / 2
        return first.survival >= chance - self._budget.rate * self._costs[bid.method](1)

    def _merge(self, sequence: Sequence, best: Tree) -> Tree:
        """A chain that was drawn, or a shape that was dictated, is submitted as it is."""
        proposal = self.proposals[sequence]
        trees = {method: tree for method, tree in proposal.trees.items() if tree.nodes}
        if len(trees) == 1 or any(tree.limits.is_fixed or tree[0].is_pinned for tree in trees.values()):
            return best
        looked_up = [tree for method, tree in trees.items() if method not in self._costs]
        return best.merge(looked_up, is_learned=proposal.method in self._costs)

    def _best_trees(self) -> dict[Sequence, Tree]:
        return {sequence: each.trees[each.method] for sequence, each in self.proposals.items() if each.method}


def _promise(tree: Tree) -> tuple[bool, float]:
    """A prediction goes first, since its tokens are counted for the client."""
    return tree.is_predicted, sum(node.survival for node in tree.nodes)
