"""Drafts with a small model that shares the target's vocabulary."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from specserve.backends.base import Model, Segment
from specserve.core.arrays import Doubles, Floats
from specserve.core.draft import Draft
from specserve.core.sampling import log_prob
from specserve.drafters.base import Ask
from specserve.policy.length import DrafterProfile

_USUAL_CHANCE = 0.75  # of a token that is not drawn yet
_SHORT_LAG = 8  # so few tokens ride along with the first pass of a draft, outside the budget


@dataclass
class _Cursor:
    """What the draft model's cache holds for a request: committed tokens, then guesses."""

    committed: int = 0
    guessed: list[int] = field(default_factory=list)

    def keep_right_guesses(self, tokens: Sequence[int]) -> None:
        # Never the last token: it has to be fed, since its logits start the draft.
        for guess, token in zip(self.guessed, tokens[self.committed : -1], strict=False):
            if guess != token:
                break
            self.committed += 1
        self.guessed = []


@dataclass
class _Chain:
    """A draft under way."""

    ask: Ask
    tokens: list[int] = field(default_factory=list)
    probs: list[Doubles] = field(default_factory=list)
    confidence: list[float] = field(default_factory=list)

    def extend(self, logits: Floats) -> bool:
        """Draws a token, and says whether another is worth a pass.

        A drawn token always stays. Dropping one for being unlikely would bias rejection sampling.
        """
        if not math.isfinite(logits.max()):
            return False  # a broken draft model costs speed, and fails no request
        sampler = self.ask.sampler
        if sampler.options.temperature == 0:
            scores = sampler.scores(logits, self.tokens)
            token = int(scores.argmax())
            certainty = math.exp(log_prob(scores, token))
        else:
            probs = sampler.probs(logits, self.tokens)
            token = sampler.pick_from(probs, self.tokens)
            certainty = float(probs[token])
            if not sampler.is_repeatable:
                self.probs.append(probs)
        self.tokens.append(token)
        self.confidence.append(_chance(certainty))
        if len(self.tokens) == len(self.ask.floors):
            return False
        return math.prod(self.confidence) * _USUAL_CHANCE >= self.ask.floors[len(self.tokens)]


class ModelDrafter:
    def __init__(self, model: Model, window: int, pass_seconds: float) -> None:
        self.window = window
        self.profile = DrafterProfile(pass_seconds, _USUAL_CHANCE)
        self._model = model
        self._cursors: dict[str, _Cursor] = {}

    def propose(self, asks: Sequence[Ask], budget: int) -> list[Draft]:
        chains = {ask.request_id: _Chain(ask) for ask in asks}
        segments, growing = self._catch_up(list(chains.values()), budget)
        while segments:
            logits = self._model.forward(segments)
            growing = [chain for chain, row in zip(growing, logits, strict=True) if chain.extend(row)]
            segments = [self._feed_guess(chain) for chain in growing]
        return [Draft.chain(chain.tokens, chain.probs, chain.confidence) for chain in chains.values()]

    def release(self, request_id: str) -> None:
        if self._cursors.pop(request_id, None) and not self._cursors:
            self._model.release_cache()

    def _catch_up(self, chains: list[_Chain], budget: int) -> tuple[list[Segment], list[_Chain]]:
        """The first pass, and the chains that it brings up to date and so can start."""
        segments, ready = [], []
        for chain in sorted(
            chains, key=lambda chain: not chain.ask.floors
        ):  # those who wait for a draft first
            ask = chain.ask
            cursor = self._cursors.setdefault(ask.request_id, _Cursor())
            cursor.keep_right_guesses(ask.tokens)
            start, lag = cursor.committed, len(ask.tokens) - cursor.committed
            if lag <= _SHORT_LAG:
                count = lag if ask.floors else 0
            else:
                count = min(lag if ask.floors else lag - 1, budget)
                budget -= count
            if count:
                cursor.committed += count
                segments.append(
                    Segment(ask.tokens[start : start + count], start, ask.blocks, int(count == lag))
                )
            if count == lag:
                ready.append(chain)
        return segments, ready

    def _feed_guess(self, chain: _Chain) -> Segment:
        cursor = self._cursors[chain.ask.request_id]
        slot = cursor.committed + len(cursor.guessed)
        cursor.guessed.append(chain.tokens[-1])
        return Segment(chain.tokens[-1:], slot, chain.ask.blocks, num_logits=1)


def _chance(certainty: float) -> float:
    """How often the target agrees with a token to which the draft model gave this probability.

    Fitted to SmolLM2's 135M and 1.7B, where the draft model is nearly calibrated.
    """
    return 0.08 + 0.92 * certainty
