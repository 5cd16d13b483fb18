"""Drafts what followed the text's longest earlier match, in the request or in its scope's earlier answers."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import takewhile

import numpy as np

from specserve.core.arrays import Array
from specserve.core.lookup import copy_from, longest_match, match_confidence
from specserve.core.methods import DrafterConfig
from specserve.drafters.base import Candidate, Drafter, DraftRequest, Query

SCOPE_TOKENS, ALL_TOKENS = 2**18, 2**22  # A token takes four bytes, and each step searches a whole scope.
_SCOPE_OVERHEAD = 128  # A scope's name and bookkeeping take about as much as so many tokens.
_END = -1  # It follows each answer.
_LONGEST_MATCH = 64
_MOST_MATCHES = 16  # Only the latest are counted.
_EMPTY = np.empty(0, np.int32)


class History:
    """Holds each cache scope's latest answers. The scope that has been silent for longest goes first."""

    def __init__(self) -> None:
        self.size = 0
        self._answers = OrderedDict[str | None, Array]()

    def of(self, scope: str | None) -> Array:
        return self._answers.get(scope, _EMPTY)

    def add(self, scope: str | None, answer: Sequence[int]) -> None:
        if scope is None or not answer:
            return
        answers = np.concatenate([self._pop(scope), np.array([*answer, _END], np.int32)])
        self._answers[scope] = answers[-SCOPE_TOKENS:].copy()
        self.size += len(self._answers[scope]) + _SCOPE_OVERHEAD
        while self.size > ALL_TOKENS:
            self._pop(next(iter(self._answers)))

    def _pop(self, scope: str | None) -> Array:
        if scope in self._answers:
            self.size -= len(self._answers[scope]) + _SCOPE_OVERHEAD
        return self._answers.pop(scope, _EMPTY)


class SuffixDrafter(Drafter):
    def __init__(self, config: DrafterConfig, loaded: None) -> None:
        self._history = History()

    def propose(self, queries: Sequence[Query]) -> Iterator[Sequence[Candidate]]:
        for query in queries:
            earlier = self._history.of(query.request.request.cache_salt)
            for branch in query.branches:
                yield _tree(
                    *_runs(query.text(branch), earlier, query.max_depth - len(branch)), query.max_width
                )

    def finish(self, request: DraftRequest) -> None:
        self._history.add(request.request.cache_salt, request.tokens[len(request.request.prompt) :])


def _runs(text: Array, earlier: Array, count: int) -> tuple[list[list[int]], int]:
    """Returns the `count` tokens after each of the longest matches, latest first, and the matches' length."""
    recent = text[-_LONGEST_MATCH:]
    (own, own_length), (other, other_length) = longest_match(text, recent), longest_match(earlier, recent)
    runs = []
    if own_length >= other_length:
        runs += [copy_from(text, end + 1, count) for end in own[::-1][:_MOST_MATCHES]]
    if other_length >= own_length:
        runs += [earlier[end + 1 : end + 1 + count].tolist() for end in other[::-1][:_MOST_MATCHES]]
    return runs, max(own_length, other_length)


def _tree(runs: list[list[int]], length: int, width: int) -> list[Candidate]:
    """Each run is a vote. So is the chance of something new, which weighs less after a longer match."""
    if len(runs) == 1:  # Most are, and a chain is far quicker to make.
        chain: list[Candidate] = []
        for depth, token in reversed(list(enumerate(takewhile(_END.__ne__, runs[0]), length))):
            chain = [Candidate(token, _sureness(depth), chain)]
        return chain
    rests: dict[int, list[list[int]]] = {}
    for run in runs:
        if run and run[0] != _END:
            rests.setdefault(run[0], []).append(run[1:])
    if not rests:
        return []
    votes = len(runs) + 1 / _sureness(length) - 1
    best = sorted(rests, key=lambda token: -len(rests[token]))[:width]
    return [Candidate(each, len(rests[each]) / votes, _tree(rests[each], length + 1, width)) for each in best]


@cache
def _sureness(length: int) -> float:
    return max(match_confidence(length), 1 - 2 / length)
