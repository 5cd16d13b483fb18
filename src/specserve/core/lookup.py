"""Prompt lookup: guess that the text goes on as it did the last time it ended this way."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from specserve.core.arrays import Array

CONVINCING_MATCH = 10  # from this length on, a lookup pays better than a draft model
LONGEST_MATCH = 16  # a longer match says little more about the next token


class Match(NamedTuple):
    tokens: list[int]
    length: int  # how many of the last tokens had occurred before; 0 if there is no match


def look_up(tokens: Sequence[int] | Array, shortest: int, longest: int, count: int) -> Match:
    """`count` tokens that followed an earlier occurrence of the last `shortest` to `longest` tokens.

    The longest n-gram wins, and then its latest occurrence. How much further back that one agrees is measured
    too, since it tells how likely the guess is.
    """
    text = np.asarray(tokens)
    ends = np.arange(len(text) - 1)  # where an earlier occurrence may end
    length = 0
    while length < max(longest, LONGEST_MATCH) and length < len(text) - 1:
        longer = ends[ends >= length]
        longer = longer[text[longer - length] == text[-1 - length]]
        if not len(longer):
            break
        length += 1
        ends = longer if length < longest else longer[-1:]
    if length < shortest:
        return Match([], 0)
    # A copy that reaches the end of the text runs on into itself, which continues a loop.
    return Match(np.resize(text[ends[-1] + 1 :], count).tolist(), length)


def match_confidence(length: int) -> float:
    """How often the token after a match of this length is right. Fitted to SmolLM2-1.7B's answers."""
    return 0.88 * (1 - 0.73**length)
