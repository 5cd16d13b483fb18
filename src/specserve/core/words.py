"""Counts words, which shows most texts that are too long to be so without tokenising them."""

import re
from collections.abc import Iterable
from itertools import chain, islice

_WORD_START = re.compile(" [A-Za-z0-9]")
_IN_A_TOKEN = re.compile("(?<=.)[ Ġ▁][A-Za-z0-9]")  # Ġ and ▁ are how vocabularies spell a space.


def most_words_in(tokens: Iterable[str]) -> int:
    """Returns how many words the wordiest token of a vocabulary has."""
    return 1 + max(map(len, map(_IN_A_TOKEN.findall, tokens)))


def has_more_words(texts: Iterable[str], limit: int) -> bool:
    return any(islice(chain.from_iterable(map(_WORD_START.finditer, texts)), limit, None))
