"""Drafts for the BLS's own rounds: a prompt lookup, or a greedy run of the draft engine.

A round is a new request to the target, and costs far more than one more token of a stream. So unless the
draft length is fixed, a lookup must be convincing to be worth one.
"""

from collections.abc import Callable

from specserve.core.config import DYNAMIC, DrafterConfig
from specserve.core.lookup import CONVINCING_MATCH, look_up
from specserve.core.runtime import Sampling
from specserve.trtllm import tensors
from specserve.trtllm.answer import Answer
from specserve.trtllm.calls import Calls
from specserve.trtllm.manifest import TARGET, Manifest

_WORTHWHILE_MATCH = 3  # the next token is then right about half of the time
_FIRST_LENGTH, _LEAST_LENGTH = 4, 2  # of the draft engine's drafts


class Proposer:
    """For one request. `count_load` says how many are in flight on all engines.

    Waiting ones count too: each round joins the back of the engine's queue.
    """

    def __init__(
        self,
        answer: Answer,
        drafters: dict[str, DrafterConfig],
        manifest: Manifest,
        count_load: Callable[[], int],
    ) -> None:
        self._answer = answer
        self._drafters = drafters
        self._manifest = manifest
        self._count_load = count_load
        self._longest = manifest.engines[TARGET].max_draft_len
        self._needed_match = _WORTHWHILE_MATCH
        self._model_length = _FIRST_LENGTH

    def is_ready(self) -> bool:
        """Whether `propose` would give a draft. Cheap enough to ask after every token."""
        return bool(self._model_room() or self._look_up(self._needed_match))

    def propose(self, calls: Calls) -> list[int]:
        count = self._model_room()
        draft = self._look_up(CONVINCING_MATCH if count else self._needed_match)
        if draft or not count:
            return draft
        inputs = tensors.generate(self._answer.tokens, count, streaming=False) | tensors.sampling(Sampling())
        draft = calls.collect("draft_model", inputs)
        # The draft model's padding may have no row in the target.
        return draft[
            : next((at for at, token in enumerate(draft) if token >= self._manifest.vocab_size), count)
        ]

    def learn(self, drafted: int, accepted: int) -> None:
        """Lengthens drafts while they are right, and asks more of a match after one was wrong at once."""
        change = 2 if accepted == drafted else -1
        self._model_length = min(max(self._model_length + change, _LEAST_LENGTH), self._longest)
        self._needed_match = _WORTHWHILE_MATCH if accepted else min(self._needed_match + 1, CONVINCING_MATCH)

    def _look_up(self, needed: int) -> list[int]:
        length = self._length("ngram")
        if not length:
            return []
        settings, is_dynamic = self._drafters["ngram"], length == DYNAMIC
        count = min(self._longest if is_dynamic else length, self._answer.remaining - 1)
        match = look_up(self._answer.tokens, settings.prompt_lookup_min, settings.prompt_lookup_max, count)
        if not is_dynamic and "draft_model" not in self._drafters:
            return match.tokens
        return match.tokens if match.length >= needed else []

    def _model_room(self) -> int:
        """How many tokens the draft engine should propose now."""
        length = self._length("draft_model")
        if not length:
            return 0
        tokens = self._answer.tokens
        room = self._manifest.engines["draft_model"].max_model_len - len(tokens)
        if (
            room < 1 or tokens.max() >= self._manifest.vocab_size
        ):  # nor may the target's padding have one there
            self._answer.gate_reason = "context"
            return 0
        return min(
            self._model_length if length == DYNAMIC else length,
            self._longest,
            room,
            self._answer.remaining - 1,
        )

    def _length(self, method: str) -> int:
        """The method's setting for this request, or 0 while it may not draft."""
        settings = self._drafters.get(method)
        if settings is None or self._answer.remaining < 2:
            return 0
        if self._count_load() > settings.disable_by_batch_size:
            self._answer.gate_reason = "load"
            return 0
        return self._answer.request.num_draft_tokens or settings.num_speculative_tokens
