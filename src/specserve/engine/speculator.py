"""Chooses, for each request in each step, which of its allowed drafters proposes and how far."""

from collections.abc import Mapping
from typing import NamedTuple

from specserve.core.config import DYNAMIC, DrafterConfig
from specserve.core.draft import Draft
from specserve.drafters.base import Ask, Drafter
from specserve.engine.sequence import Sequence
from specserve.policy.length import Floors, PassCost, dynamic_floors

_CONVINCING = 0.84  # a free draft whose first token is this likely spares the cost of a learned one


class Method(NamedTuple):
    drafter: Drafter
    settings: DrafterConfig

    @property
    def is_free(self) -> bool:
        return not self.drafter.profile.seconds_per_token


class Speculator:
    def __init__(self, methods: Mapping[str, Method], cost: PassCost) -> None:
        self.methods = dict(sorted(methods.items(), key=lambda item: not item[1].is_free))
        self._cost = cost

    def propose(self, sequences: list[Sequence], budget: int) -> dict[Sequence, Draft]:
        """Free drafters go first, and the others draft for the requests that they left unconvinced.

        So the choice is made before a learned drafter draws anything, as rejection sampling requires.
        """
        drafts = dict.fromkeys(sequences, Draft())
        settled: set[Sequence] = set()
        num_decoding = sum(sequence.is_decoding for sequence in sequences)
        for name, method in self.methods.items():
            allowed = [
                each
                for each in sequences
                if name in each.request.methods and _is_open(each, method, num_decoding)
            ]
            if not allowed:
                continue
            floors = dynamic_floors(self._cost, method.drafter.profile, max(1, num_decoding))
            asks = [_ask(each, method, floors, each.is_decoding and each not in settled) for each in allowed]
            for sequence, draft in zip(allowed, method.drafter.propose(asks, budget), strict=True):
                if draft:
                    drafts[sequence] = draft
                    if not method.is_free or not draft.confidence or draft.confidence[0] >= _CONVINCING:
                        settled.add(sequence)
        return drafts

    def release(self, sequence: Sequence) -> None:
        for name in sequence.request.methods:
            self.methods[name].drafter.release(sequence.request.id)


def _ask(sequence: Sequence, method: Method, dynamic: Floors, wants_draft: bool) -> Ask:
    length = sequence.request.num_draft_tokens or method.settings.num_speculative_tokens
    floors = dynamic if length == DYNAMIC else (0.0,) * length
    room = min(sequence.room, method.drafter.window - len(sequence.tokens)) if wants_draft else 0
    return Ask(sequence.request.id, sequence.tokens, sequence.blocks, sequence.sampler, floors[:room])


def _is_open(sequence: Sequence, method: Method, num_decoding: int) -> bool:
    """The gate's rules that change as a request decodes. Notes the reason on the sequence."""
    if sequence.room < (1 if sequence.is_decoding else 2):
        return False  # it ends before a draft could be used, so nothing is being withheld
    if len(sequence.tokens) >= method.drafter.window:
        sequence.gate_reason = "context"
        return False
    if num_decoding > method.settings.disable_by_batch_size:
        if sequence.is_decoding:
            sequence.gate_reason = "load"
        return False
    return True
