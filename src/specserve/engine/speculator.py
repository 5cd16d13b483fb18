"""Chooses, in each step, which drafter proposes for each request and which candidates get a row."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from specserve.backends.base import BLOCK_SIZE
from specserve.core.draft import Draft
from specserve.core.lookup import CONVINCING_MATCH, match_confidence
from specserve.drafters.base import Drafter
from specserve.drafters.tree import Ask, Tree
from specserve.engine.assignment import assign
from specserve.engine.sequence import Sequence
from specserve.policy.budget import Budget, Pace
from specserve.policy.controller import Controller, Permit
from specserve.policy.cost import PassCost
from specserve.policy.health import Pass

_CONVINCING = match_confidence(CONVINCING_MATCH)

log = logging.getLogger(__name__)


class Attempt(NamedTuple):
    tree: Tree
    seconds: float  # this request's share of the drafter's time


@dataclass
class Proposal:
    """One request's draft in one step, and how it came about."""

    draft: Draft = field(default_factory=Draft)
    method: str = ""
    attempts: dict[str, Attempt] = field(default_factory=dict)

    @property
    def is_predicted(self) -> bool:
        return bool(self.method) and self.attempts[self.method].tree.is_predicted


class Speculator:
    def __init__(self, drafters: Mapping[str, Drafter], controller: Controller, cost: PassCost) -> None:
        self.drafters = dict(drafters)
        self.controller = controller
        self.cost = cost
        self._pace = Pace(cost)

    def propose(
        self, sequences: list[Sequence], rows: int, load: int, catch_up_rows: int
    ) -> dict[Sequence, Proposal]:
        """`rows` are in the pass already. `load` requests are decoding, or soon will be.

        Free drafters go first, and a learned one drafts for the requests that they left unconvinced. So the
        choice is made before it draws anything, as rejection sampling requires.
        """
        budget = Budget(self.cost, rows, self._pace.rate(load), self.controller.clock)
        proposals = {sequence: Proposal() for sequence in sequences}
        asks = assign(sequences, self.drafters, self.controller, self.cost, load)
        for name in sorted(asks, key=lambda name: self.drafters[name].cost is not None):
            self._run(name, asks[name], proposals, budget, catch_up_rows)
        counts = budget.allot()
        for sequence, proposal in proposals.items():
            if proposal.method:
                tree = proposal.attempts[proposal.method].tree
                proposal.draft = tree.prune(counts[sequence.request.id])
                if not proposal.draft and tree[0].survival > 0.5 and load > 1 and not budget.is_yardstick:
                    sequence.gate_reason = "load"  # a likely token found no row
        return proposals

    def learn(
        self,
        proposals: Mapping[Sequence, Proposal],
        emitted: Mapping[Sequence, list[int]],
        rows: int,
        load: int,
    ) -> None:
        """`emitted` has the tokens of the requests that were decoding. `rows` leaves out the drafts."""
        nodes = sum(len(proposal.draft) for proposal in proposals.values())
        plain, verifying = self.cost(load) / load, self.cost(rows + nodes) - self.cost(rows)
        for sequence, proposal in proposals.items():
            request, draft, tokens = sequence.request, proposal.draft, emitted.get(sequence)
            for name, (tree, seconds) in proposal.attempts.items():
                for outcome in tree.outcomes(tokens or ()):
                    tree.ask.acceptance.observe(*outcome)
                if tokens is None:
                    self.controller.charge(request, name, seconds)
                elif name == proposal.method or not draft:
                    extra = seconds + verifying * len(draft) / max(1, nodes)
                    self.controller.record(request, name, Pass(draft.depth, len(tokens) - 1, plain, extra))
        if emitted:
            drafting = sum(seconds for each in emitted for _, seconds in proposals[each].attempts.values())
            self._pace.observe(load, sum(map(len, emitted.values())), len(emitted), drafting + verifying)

    def release(self, sequence: Sequence) -> None:
        for name in sequence.request.methods:
            self.drafters[name].release(sequence.request.id)

    def _run(
        self,
        name: str,
        permits: Mapping[Sequence, Permit],
        proposals: Mapping[Sequence, Proposal],
        budget: Budget,
        catch_up_rows: int,
    ) -> None:
        drafter, clock = self.drafters[name], self.controller.clock
        asks = [
            self._ask(sequence, name, permit, proposals[sequence], budget)
            for sequence, permit in permits.items()
        ]
        # A request that this drafter takes over gives back its rows, unless nothing comes of it.
        displaced = {
            ask.request_id: budget.offers.pop(ask.request_id, None) for ask in asks if ask.permit.depth
        }
        started = clock()
        try:
            trees = drafter.propose(asks, budget, catch_up_rows)
        except Exception:  # a broken drafter costs speed, and fails no request
            log.exception("The drafter %s failed, so its requests go on without it.", name)
            trees = [Tree(ask) for ask in asks]
            for tree in trees:
                tree.has_failed = True
        seconds = (clock() - started) / len(asks)
        for sequence, tree in zip(permits, trees, strict=True):
            key, proposal = sequence.request.id, proposals[sequence]
            proposal.attempts[name] = Attempt(tree, seconds)
            if tree.has_failed:
                sequence.failed_methods.add(name)
                sequence.gate_reason = "fault"
            if tree.nodes:
                proposal.method, budget.offers[key] = name, tree.offer()
            elif offer := displaced.get(key):
                budget.offers[key] = offer
            elif key in displaced:
                budget.offers.pop(key, None)  # of a tree that broke off

    def _ask(self, sequence: Sequence, name: str, permit: Permit, proposal: Proposal, budget: Budget) -> Ask:
        request, cost = sequence.request, self.drafters[name].cost
        acceptance = self.controller.acceptance(request, name)
        is_settled = False
        if cost and proposal.method:
            # Where a lookup matches well, the text is easy for a learned drafter too: halfway to certain.
            first = proposal.attempts[proposal.method].tree[0]
            is_settled = (
                first.confidence >= _CONVINCING
                if permit.is_fixed  # nothing measured may decide, so that the counts can be repeated
                else first.survival >= (1 + acceptance.usual) / 2 - budget.rate * cost(1)
            )
        if is_settled or not sequence.is_decoding:
            permit = Permit(0)
        slots = len(sequence.blocks) * BLOCK_SIZE - len(sequence.tokens)
        return Ask(
            request.id,
            sequence.tokens,
            sequence.blocks,
            sequence.sampler,
            permit,
            acceptance,
            slots,
            sequence.num_cached,
            sequence.predicted,
        )
