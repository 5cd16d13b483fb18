"""Prompt lookup guesses that the text goes on as it did the last time it ended this way."""

from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from specserve.core.arrays import Array

CONVINCING_MATCH = 10  # From this length on, a lookup pays better than a draft model.
LONGEST_MATCH = 16  # A longer match says little more about the next token.
_START = (-1,) * 2
_LONGEST_NAME = 8  # A change of more tokens, on either side, is not taken for a renaming.
_LONGEST_GAP = 128  # A longer gap between two sure matches is not compared, as that takes quadratic time.


class Match(NamedTuple):
    tokens: list[int]
    length: int  # This many of the last tokens had occurred before, so 0 is no match.
    is_predicted: bool = False  # The match is in the request's prediction.

    def confidence(self, depth: int) -> float:
        """Returns the chance of the token at `depth`, if those before it are right and lengthen the match."""
        length = self.length + depth
        # A client that sends a prediction expects it to be followed, and use corrects this guess.
        return 0.97 * (1 - 0.6**length) if self.is_predicted else match_confidence(length)


def look_up(tokens: Sequence[int] | Array, shortest: int, longest: int, count: int) -> Match:
    """Finds `count` tokens that followed an earlier occurrence of the last `shortest` to `longest` tokens.

    The longest n-gram wins, and then its latest occurrence. How much further back that one agrees is measured
    too, since it tells how likely the guess is.
    """
    text = np.asarray(tokens)
    ends, length = _extend(text, np.arange(len(text) - 1), text[: -1 - longest : -1])
    if length == longest:
        _, length = _extend(text, ends[-1:], text[: -1 - max(longest, LONGEST_MATCH) : -1])
    if length < shortest:
        return Match([], 0)
    return Match(copy_from(text, ends[-1] + 1, count), length)


def copy_from(text: Array, start: int, count: int) -> list[int]:
    """A copy that reaches the end of the text runs on into itself, which continues a loop."""
    return list(islice(cycle(text[start : start + count].tolist()), count))


def longest_match(text: Array, recent: Array) -> tuple[Array, int]:
    """Returns where the longest ending of `recent` ends in `text[:-1]`, and its length."""
    return _extend(text, (text[:-1] == recent[-1]).nonzero()[0], recent[::-1])


def _extend(text: Array, ends: Array, backwards: Sequence[int] | Array) -> tuple[Array, int]:
    """Returns those of `ends` from which `text` reads like `backwards` for longest, and that length."""
    for length, token in enumerate(backwards):
        longer = ends[ends >= length]
        longer = longer[text[longer - length] == token]
        if not len(longer):
            return ends, length
        ends = longer
    return ends, len(backwards)


class Predicted:
    """Does prompt lookup for a request that says what its answer will probably contain."""

    def __init__(self, prediction: Sequence[int], prompt_length: int) -> None:
        # A mark before both texts makes the start of the answer match the start of the prediction.
        self._text = np.array([*_START, *prediction])
        self._prompt_length = prompt_length
        self._most_tokens = 2 * len(self._text)  # Without a limit, renamings could grow the text without end.
        self._read, self._written = len(_START), 0  # The last sure match ends at these two offsets.
        self._changes: Counter[tuple[tuple[int, ...], tuple[int, ...]]] = Counter()

    def look_up(self, tokens: Sequence[int] | Array, shortest: int, longest: int, count: int) -> Match:
        """Returns the longer of the prediction's match and the text's own."""
        own, predicted = look_up(tokens, shortest, longest, count), self._follow(tokens, count)
        return predicted if predicted.length >= max(own.length, shortest) else own

    def _follow(self, tokens: Sequence[int] | Array, count: int) -> Match:
        answer = tokens[self._prompt_length :]
        self._locate(answer[:-1])  # The last token is often the change that ended a long match.
        start, length = self._locate(answer)
        return Match(self._text[start : start + count].tolist(), length, is_predicted=True)

    def _locate(self, answer: Sequence[int] | Array) -> tuple[int, int]:
        """Returns where the prediction goes on, and the length of its match.

        Files repeat themselves, so of equal matches the one nearest to the answer's place wins.
        """
        recent = [*_START, *answer[-LONGEST_MATCH:]][-LONGEST_MATCH:]
        ends, length = _extend(self._text, np.arange(len(_START) - 1, len(self._text) - 1), recent[::-1])
        if not length:
            return 0, 0
        expected = self._read + len(answer) - self._written
        start = 1 + int(ends[np.argmin(abs(ends + 1 - expected))])
        if length >= CONVINCING_MATCH:
            self._follow_renamings(answer[self._written :], start)
            self._read, self._written = start, len(answer)
        return start, length

    def _follow_renamings(self, answered: Sequence[int] | Array, start: int) -> None:
        """A change that the answer has made twice is made in the rest of the prediction, from `start`."""
        if max(start - self._read, len(answered)) > _LONGEST_GAP:
            return
        before, after = tuple(self._text[self._read : start].tolist()), tuple(map(int, answered))
        for kind, a, b, c, d in SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
            if kind == "replace" and max(b - a, d - c) <= _LONGEST_NAME:
                change = before[a:b], after[c:d]
                self._changes[change] += 1
                if self._changes[change] % 2 == 0:
                    rest = _replace(self._text[start:].tolist(), *change)
                    self._text = np.array([*self._text[:start].tolist(), *rest][: self._most_tokens])


def _replace(text: Sequence[int], old: tuple[int, ...], new: tuple[int, ...]) -> list[int]:
    result: list[int] = []
    for token in text:
        result.append(token)
        if token == old[-1] and tuple(result[-len(old) :]) == old:
            result[-len(old) :] = new
    return result


def match_confidence(length: int) -> float:
    """Returns how often the token after such a match is right, as fitted to SmolLM2-1.7B's answers."""
    return 0.88 * (1 - 0.73**length)
