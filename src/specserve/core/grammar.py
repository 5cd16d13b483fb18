"""Guided decoding: which tokens a JSON schema, a regex or a grammar allows next."""

import time
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from
from numpy.typing import NDArray

from specserve.core.errors import InvalidRequest, one_line
from specserve.core.runtime import Guide

# One line, as json.dumps writes it. Free whitespace lets a model stall for ever between two tokens of JSON.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Masks are computed inside the step that all requests share. Most take under a millisecond of CPU time.
_SLOW_SECONDS, _TOO_SLOW_SECONDS, _PARDONS = 0.02, 0.1, 3


class Grammar:
    """One request's place in its guide. `branch` is as in `Sampler`."""

    def __init__(self, guide: Guide, tokenizer: LLTokenizer, stop_ids: Sequence[int]) -> None:
        """Compiles it, without the GIL, or raises InvalidRequest."""
        self._eos, self._stop_ids = tokenizer.eos_tokens, list(stop_ids)
        try:
            limits = LLParserLimits(verbose_errors=False)
            self._matcher = LLMatcher(tokenizer, _compile(guide), log_level=0, limits=limits)
        except ValueError as error:
            raise _refusal(str(error)) from None
        self._unread: list[int] = []
        self._slow = self._too_slow = 0
        self.allowed(())

    @property
    def is_slow(self) -> bool:
        """Too slow to be asked about drafts."""
        return self._slow > _PARDONS

    def commit(self, tokens: Sequence[int]) -> None:
        self._unread += tokens

    def allowed(self, branch: Sequence[int]) -> NDArray[np.bool_] | None:
        """[vocab]. None where the branch has left the grammar or ended, since nothing is emitted there."""
        if not set(branch).isdisjoint(self._stop_ids):
            return None
        started = time.thread_time()
        if self._unread:
            self._matcher.consume_tokens(self._unread)
            self._unread = []
        # On a copy: after a `rollback`, llguidance 1.9 may give the mask of the branch that was left.
        scout = self._matcher.deep_copy()
        is_inside = scout.try_consume_tokens(list(branch)) == len(branch)
        mask = np.frombuffer(scout.compute_logit_bias(), np.uint8) > 0 if is_inside else None
        if scout.is_error():
            raise _refusal(scout.get_error())
        seconds = time.thread_time() - started
        self._slow += seconds > _SLOW_SECONDS
        self._too_slow += seconds > _TOO_SLOW_SECONDS and not branch
        if self._too_slow > _PARDONS:
            raise _refusal(f"too complex: it takes over {_TOO_SLOW_SECONDS} s to find the allowed tokens")
        if mask is not None:
            mask[self._eos] = False
            mask[self._stop_ids] = scout.is_accepting()
        return mask


def _compile(guide: Guide) -> str:
    if guide.kind in ("json", "json_schema"):
        schema = guide.text or '{"type": "object"}'
        return LLMatcher.grammar_from_json_schema(schema, defaults=_LAYOUT)  # type: ignore[arg-type]
    return grammar_from("regex" if guide.kind == "regex" else "gbnf", guide.text)


def _refusal(cause: str) -> InvalidRequest:
    return InvalidRequest(f"guided_decoding_guide: {one_line(ValueError(cause)):.300}")
