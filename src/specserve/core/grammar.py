"""Guided decoding: which tokens a JSON schema, a regex or a grammar allows next."""

from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from
from numpy.typing import NDArray

from specserve.core.errors import InvalidRequest, one_line
from specserve.core.runtime import Guide

# One line, as json.dumps writes it. Free whitespace lets a model stall for ever between two tokens of JSON.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """One request's place in its guide. `branch` is as in `Sampler`."""

    def __init__(self, guide: Guide, tokenizer: LLTokenizer, stop_ids: Sequence[int]) -> None:
        """Compiles it, without the GIL, or raises InvalidRequest."""
        self._eos, self._stop_ids = tokenizer.eos_tokens, list(stop_ids)
        try:
            limits = LLParserLimits(verbose_errors=False)
            self._start = LLMatcher(tokenizer, _compile(guide), log_level=0, limits=limits)
        except ValueError as error:
            raise _refusal(str(error)) from None
        if self._start.is_error():
            raise _refusal(self._start.get_error())
        self._matcher = self._start.deep_copy()
        self._committed: list[int] = []
        self._settled = 0  # how many of those the matcher has read
        self._ahead: list[int] = []  # what it has read after them

    def commit(self, tokens: Sequence[int]) -> None:
        self._committed += tokens

    def allowed(self, branch: Sequence[int]) -> NDArray[np.bool_] | None:
        """[vocab]. None where the branch has left the grammar or ended, since nothing is emitted there."""
        is_inside = self._move_to(branch)
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0 if is_inside else None
        if self._matcher.is_error():
            # It would stay so, and a branch that is never taken must not spoil the request.
            error = self._matcher.get_error()
            self._matcher, self._settled, self._ahead = self._start.deep_copy(), 0, []
            raise _refusal(error)
        if mask is not None:
            mask[self._eos] = False
            mask[self._stop_ids] |= self._matcher.is_accepting()
        return mask

    def _move_to(self, branch: Sequence[int]) -> bool:
        wanted = [*self._committed[self._settled :], *branch]
        if not set(wanted).isdisjoint(self._stop_ids):
            return False
        shared = 0
        while shared < min(len(wanted), len(self._ahead)) and wanted[shared] == self._ahead[shared]:
            shared += 1
        if shared < len(self._ahead):
            self._matcher.rollback(len(self._ahead) - shared)
        read = shared + self._matcher.try_consume_tokens(wanted[shared:])
        settled = min(read, len(self._committed) - self._settled)
        self._settled, self._ahead = self._settled + settled, wanted[settled:read]
        return read == len(wanted)


def _compile(guide: Guide) -> str:
    if guide.kind in ("json", "json_schema"):
        schema = guide.text or '{"type": "object"}'
        return LLMatcher.grammar_from_json_schema(schema, defaults=_LAYOUT)  # type: ignore[arg-type]
    return grammar_from("regex" if guide.kind == "regex" else "gbnf", guide.text)


def _refusal(cause: str) -> InvalidRequest:
    return InvalidRequest(f"guided_decoding_guide: {one_line(ValueError(cause)):.300}")
