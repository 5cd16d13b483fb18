"""Which drafters work for which requests in a step: the free ones for all, and one learned one at most."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from specserve.drafters.base import Drafter
from specserve.engine.sequence import Sequence
from specserve.policy.budget import Outlook, foresee
from specserve.policy.controller import Controller, Permit
from specserve.policy.cost import PassCost

# What a learned drafter must promise, to be run at all. In a batch, all wait for the drafts of some.
_LEAST_GAIN, _LEAST_BATCH_GAIN = 1.03, 1.1
# While lookups are right this often, a learned drafter would not repay reading more than so many tokens.
_SURE_LOOKUP, _LONG_LAG = 0.8, 32
_USUAL_ANSWER = 128  # tokens that an answer is expected to go on for, when weighing a drafter's catch-up


class _Bid(NamedTuple):
    method: str
    permit: Permit
    lag: int
    takers: int
    saving: float  # seconds over the rest of the answer, less the catching up


def assign(
    sequences: list[Sequence],
    drafters: Mapping[str, Drafter],
    controller: Controller,
    cost: PassCost,
    load: int,
) -> dict[str, dict[Sequence, Permit]]:
    """By method. Notes on each sequence why drafts are withheld."""
    least_gain = _LEAST_GAIN if load == 1 else _LEAST_BATCH_GAIN

    @cache
    def outlook(level: PassCost, chance: float, depth: int) -> Outlook:
        return foresee(cost, level, chance, load, depth)

    def bid(sequence: Sequence, method: str, permit: Permit, level: PassCost) -> _Bid:
        acceptance = controller.acceptance(sequence.request, method)
        # A trial on hope alone is cheap for one request, and a batch would all pay for it.
        gain, takers = outlook(level, acceptance.usual if load == 1 else acceptance.expected, permit.depth)
        written = len(sequence.tokens) - len(sequence.request.prompt)
        plain_seconds = min(sequence.room, max(_USUAL_ANSWER, written)) * cost(load) / max(1, takers)
        lag = drafters[method].lag(sequence.request.id, len(sequence.tokens))
        return _Bid(
            method, permit, lag, takers, plain_seconds * (1 - least_gain / gain) - (level(lag) if lag else 0)
        )

    assigned: dict[str, dict[Sequence, Permit]] = defaultdict(dict)
    best: dict[Sequence, _Bid] = {}
    for sequence in sequences:
        bids = []
        for method in sequence.request.methods:
            permit, level = _permit(sequence, method, drafters[method], controller), drafters[method].cost
            if permit.depth and level:
                bids.append(bid(sequence, method, permit, level))
            elif permit.depth:
                assigned[method][sequence] = permit
        if bids:
            best[sequence] = max(bids, key=lambda each: (each.permit.least > 0, each.saving))

    # Where there are rows for only some, those that the drafter has kept up with go on.
    has_lookup = {sequence: method for method, permits in assigned.items() for sequence in permits}

    def lookups_suffice(sequence: Sequence) -> bool:
        method = has_lookup.get(sequence)
        return method is not None and controller.acceptance(sequence.request, method).expected > _SURE_LOOKUP

    taken: Counter[str] = Counter()
    for sequence, won in sorted(best.items(), key=lambda item: item[1].lag):
        is_spare = won.lag > _LONG_LAG and (load > 1 or sequence.is_decoding) and lookups_suffice(sequence)
        if won.permit.least or (won.saving > 0 and taken[won.method] < won.takers and not is_spare):
            assigned[won.method][sequence] = won.permit
            taken[won.method] += 1
        elif sequence.is_decoding and (load > 1 or sequence not in has_lookup):
            sequence.gate_reason = "load"  # for a lone request, the lookup is merely the better choice
    return assigned


def _permit(sequence: Sequence, method: str, drafter: Drafter, controller: Controller) -> Permit:
    if method in sequence.failed_methods or sequence.sampler.is_slow:
        sequence.gate_reason = "options" if sequence.sampler.is_slow else "fault"
        return Permit(0)
    if sequence.room < (1 if sequence.is_decoding else 2):
        return Permit(0)  # it ends before a draft could be used, so nothing is being withheld
    room = drafter.window - len(sequence.tokens)
    permit = controller.permit(sequence.request, method) if room > 0 else Permit(0, reason="context")
    if permit.reason and (sequence.is_decoding or permit.reason == "context"):
        sequence.gate_reason = permit.reason
    return permit.within(max(0, min(room, sequence.room)))
