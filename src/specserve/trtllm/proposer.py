"""Drafts for the BLS's own rounds, by prompt lookup or by a greedy run of the draft engine.

A round is a new request to the target, and costs far more than one more token of a stream. So unless the
draft length is fixed, a lookup must be convincing to be worth one.
"""

from specserve.core.errors import SpecserveError
from specserve.core.lookup import CONVINCING_MATCH, Match, Predicted, look_up
from specserve.core.methods import NgramConfig
from specserve.core.options import Sampling
from specserve.policy.controller import Controller, DraftLimits
from specserve.trtllm import tensors
from specserve.trtllm.answer import Answer
from specserve.trtllm.calls import Calls
from specserve.trtllm.manifest import TARGET, Manifest
from specserve.trtllm.timings import Timings

_WORTHWHILE_MATCH = 3  # After a match this long, the next token is right about half of the time.


class Proposer:
    def __init__(self, answer: Answer, manifest: Manifest, controller: Controller, timings: Timings) -> None:
        self._answer = answer
        self._manifest = manifest
        self._controller = controller
        self._timings = timings
        self._needed_match = _WORTHWHILE_MATCH
        self._proposed_at = 0.0
        request = answer.request
        self._find = (
            Predicted(request.prediction, len(request.prompt)).look_up if request.prediction else look_up
        )

    def is_ready(self) -> bool:
        """Returns whether `propose` would give a draft. It is cheap enough to ask after every token."""
        return bool(self._model_length() or self._look_up(self._needed_match).tokens)

    def propose(self, calls: Calls) -> tuple[str, list[int], bool]:
        """Returns the method, its draft, and whether that is from the request's prediction."""
        count, clock = self._model_length(), self._controller.clock
        match = self._look_up(CONVINCING_MATCH if count else self._needed_match)
        self._proposed_at = started = clock()
        if match.tokens or not count:
            return "ngram", match.tokens, match.is_predicted
        inputs = tensors.generate(self._answer.tokens, count, streaming=False) | tensors.sampling(Sampling())
        try:
            draft = calls.collect("draft_model", inputs)
        except SpecserveError as error:
            self._answer.note_fault("draft_model", error)
            draft = []
        self._proposed_at = clock()
        self._timings.observe_drafting(count, self._proposed_at - started)
        # The draft model's padding may have no row in the target.
        usable = next((at for at, token in enumerate(draft) if token >= self._manifest.vocab_size), count)
        return "draft_model", draft[:usable], False

    def learn(self, method: str, drafted: int, accepted: int) -> None:
        """After a lookup that was wrong at once, more is asked of the next match."""
        self._timings.observe_round(drafted, self._controller.clock() - self._proposed_at)
        self._needed_match = _WORTHWHILE_MATCH if accepted else min(self._needed_match + 1, CONVINCING_MATCH)
        acceptance = self._controller.acceptance(self._answer.request, method)
        for at in range(min(drafted, accepted + 1)):  # The engine gives no confidence.
            acceptance.observe(acceptance.optimistic, is_first_choice=True, was_right=at < accepted)

    def _look_up(self, needed: int) -> Match:
        limits = self._limits("ngram")
        if not limits.depth:
            return Match([], 0)
        settings = self._controller.policy.drafters["ngram"]
        assert isinstance(settings, NgramConfig)
        lengths = settings.prompt_lookup_min, settings.prompt_lookup_max
        match = self._find(self._answer.tokens, *lengths, limits.depth)
        is_sole_and_fixed = limits.is_fixed and "draft_model" not in self._answer.request.methods
        return match if is_sole_and_fixed or match.length >= needed else Match([], 0)

    def _model_length(self) -> int:
        """Returns how many tokens the draft engine should propose now."""
        limits, tokens = self._limits("draft_model"), self._answer.tokens
        if not limits.depth:
            return 0
        room = self._manifest.engines["draft_model"].max_model_len - len(tokens)
        # The target's padding may have no row in the draft model.
        if room < 1 or tokens.max() >= self._manifest.vocab_size:
            self._answer.gate_reason = "context"
            return 0
        longest = min(limits.depth, room)
        if limits.is_fixed:
            return longest
        chance = self._controller.acceptance(self._answer.request, "draft_model").optimistic
        return self._timings.best_length(chance, longest)

    def _limits(self, method: str) -> DraftLimits:
        answer = self._answer
        if method not in answer.request.methods or method in answer.failed_methods or answer.remaining < 2:
            return DraftLimits(0)
        limits = self._controller.limits(answer.request, method)
        answer.gate_reason = limits.reason or answer.gate_reason
        return limits.within(min(self._manifest.engines[TARGET].max_draft_len, answer.remaining - 1))
