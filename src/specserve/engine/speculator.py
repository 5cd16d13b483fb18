"""Runs the drafters as the planner decides, and tells the policy what came of it."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice

from specserve.drafters.base import Answers, Drafter, Query
from specserve.engine.planner import Planner, Proposal
from specserve.engine.sequence import Sequence
from specserve.engine.tree import Tree
from specserve.policy.budget import Budget, Throughput, Traffic
from specserve.policy.controller import Controller
from specserve.policy.cost import PassCost
from specserve.policy.health import Pass

log = logging.getLogger(__name__)


class Speculator:
    def __init__(
        self, drafters: Mapping[str, Drafter], controller: Controller, costs: Mapping[str, PassCost]
    ) -> None:
        """`costs` has the passes of "target", and of each drafter that has weights."""
        self.drafters, self.controller, self.cost = dict(drafters), controller, costs["target"]
        self._costs = {name: each.price(costs[name]) for name, each in drafters.items() if name in costs}
        # A parallel drafter's deeper levels only rank logits. Use corrects this first guess at their cost.
        self._deeper_costs = {
            name: PassCost({1: cost(1) / 8, 10: cost(1) / 4}) if drafters[name].is_parallel else cost
            for name, cost in self._costs.items()
        }
        self._throughput = Throughput(self.cost)

    def drafters_of(self, sequence: Sequence) -> Iterator[tuple[str, Drafter]]:
        methods = sequence.request.methods
        return ((name, self.drafters[name]) for name in methods if name not in sequence.failed_methods)

    def propose(
        self, sequences: list[Sequence], background: list[Sequence], rows: int, load: int, prefill_rows: int
    ) -> dict[Sequence, Proposal]:
        """`rows` are in the pass already. The `background` requests have only rows that were to spare."""
        budget = Budget(self.cost, rows, self._throughput.rate(_traffic(sequences, load)))
        planner = Planner(self.drafters, self._costs, self.controller, budget, load)
        for sequence in sequences + background:
            planner.add(sequence, sequence in background)
        for name, trees in planner.assign_free().items():
            self._run(name, trees, planner, prefill_rows)
        learned = planner.assign_learned()
        if any(self.drafters[name].grower for name in learned):
            self._run_at_once(learned, planner, prefill_rows)
        else:
            for name, trees in learned.items():
                self._run(name, trees, planner, prefill_rows)
        return planner.allot()

    def learn(
        self, proposals: dict[Sequence, Proposal], emitted: dict[Sequence, list[int]], rows: int, load: int
    ) -> None:
        """`emitted` has the tokens of the requests that were decoding. `rows` leaves out the drafts."""
        nodes = sum(len(proposal.draft) for proposal in proposals.values())
        plain, verifying = self.cost(load) / load, self.cost(rows + nodes) - self.cost(rows)
        for sequence, proposal in proposals.items():
            request, draft, tokens = sequence.request, proposal.draft, emitted.get(sequence)
            for name, tree in proposal.trees.items():
                tree.learn(tokens or [])
                if tokens is None:
                    self.controller.charge(request, name, tree.seconds)
                elif name == proposal.method or not draft:
                    extra = tree.seconds + verifying * len(draft) / max(1, nodes)
                    self.controller.record(request, name, Pass(draft.depth, len(tokens) - 1, plain, extra))
        if emitted:
            drafting = sum(tree.seconds for each in emitted for tree in proposals[each].trees.values())
            num_tokens = sum(map(len, emitted.values()))
            self._throughput.observe(
                _traffic(proposals, load), num_tokens, len(emitted), drafting + verifying
            )

    def _run(self, name: str, trees: dict[Sequence, Tree], planner: Planner, prefill_rows: int) -> None:
        started = self.controller.clock()
        with guarding(name, trees):
            ready = self._catch_up(name, trees, prefill_rows)
            if name in self._costs:
                self._grow(name, ready, planner)
            else:
                while starts := {sequence: tree.starts for sequence, tree in ready.items() if tree.starts}:
                    self._expand(name, ready, starts)
        _hand_in(name, trees, planner, self.controller.clock() - started)

    def _run_at_once(
        self, work: dict[str, dict[Sequence, Tree]], planner: Planner, prefill_rows: int
    ) -> None:
        """All drafters are started before any is read, so the device is waited for once."""
        started, pending = self.controller.clock(), {}
        is_telling = len(work) == 1 and not any(self.drafters[n].lag(seq) for n in work for seq in work[n])
        for name, trees in work.items():
            with guarding(name, trees):
                depths = planner.choose_depths(
                    self._catch_up(name, trees, prefill_rows), self._deeper_costs[name]
                )
                starts = {sequence: trees[sequence].frontier[:1] for sequence in depths}
                if queries := [trees[n].query(n, starts[n])._replace(max_depth=depths[n]) for n in depths]:
                    pending[name] = starts, queries, self.drafters[name].propose_whole(queries)
        for name, (starts, queries, answers) in pending.items():
            with guarding(name, work[name]):
                found = list(answers)
                if is_telling:
                    passes = 1 if self.drafters[name].is_parallel else max(n.max_depth for n in queries)
                    self._costs[name].observe(len(starts), (self.controller.clock() - started) / passes)
                _add(name, work[name], starts, queries, found)
        seconds = (self.controller.clock() - started) / len(work)
        for name, trees in work.items():
            _hand_in(name, trees, planner, seconds)

    def _catch_up(self, name: str, trees: dict[Sequence, Tree], prefill_rows: int) -> dict[Sequence, Tree]:
        """Returns the trees that can grow now."""
        drafter = self.drafters[name]
        drafter.prefill(sorted(trees, key=lambda each: not trees[each].limits.depth), prefill_rows)
        return {seq: tree for seq, tree in trees.items() if tree.limits.depth and not drafter.lag(seq)}

    def _grow(self, name: str, trees: dict[Sequence, Tree], planner: Planner) -> None:
        clock, cost = self.controller.clock, self._costs[name]
        while chosen := planner.choose_nodes(trees, cost):
            started = clock()
            rows = self._expand(name, trees, chosen)
            cost.observe(rows, clock() - started)
            cost = self._deeper_costs[name]

    def _expand(self, name: str, trees: dict[Sequence, Tree], chosen: Mapping[Sequence, list[int]]) -> int:
        """Returns the number of branches that were read. A tree with no node in `chosen` stops growing."""
        every = [tree.query(sequence, chosen.get(sequence, ())) for sequence, tree in trees.items()]
        queries = [query for query in every if query.branches]
        parents = {sequence: chosen[sequence] for sequence in trees if chosen.get(sequence)}
        _add(name, trees, parents, queries, self.drafters[name].propose(queries))
        return sum(len(query.branches) for query in queries)


def _traffic(sequences: Iterable[Sequence], load: int) -> Traffic:
    return Traffic(load, next(iter(sequences)).request.cache_salt if load == 1 else None)


def _add(
    name: str,
    trees: Mapping[Sequence, Tree],
    parents: Mapping[Sequence, list[int]],
    queries: list[Query],
    answers: Answers,
) -> None:
    rest = iter(answers)
    for sequence, query in zip(parents, queries, strict=True):
        own = dict(zip(query.branches, islice(rest, len(query.branches)), strict=True))
        if None in own.values():
            sequence.failed_methods.add(name)
        trees[sequence].answer(parents[sequence], {branch: each or () for branch, each in own.items()})


def _hand_in(name: str, trees: Mapping[Sequence, Tree], planner: Planner, seconds: float) -> None:
    for sequence, tree in trees.items():
        tree.seconds = seconds / len(trees)
        planner.receive(sequence, name)


@contextmanager
def guarding(method: str, sequences: Collection[Sequence]) -> Iterator[None]:
    """A broken drafter costs speed, and fails no request."""
    try:
        yield
    except Exception:
        log.exception("The drafter %s failed, so its requests go on without it.", method)
        for sequence in sequences:
            sequence.failed_methods.add(method)
