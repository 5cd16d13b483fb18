"""A vocabulary as bytes, since a token may end inside a character."""

from bisect import bisect_left
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from specserve.core.arrays import Ints
from specserve.core.errors import ConfigError, InvalidRequest
from specserve.models.tokenizer import Tokenizer


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        """Only the ids below `size` are used."""
        try:
            self._bytes = tokenizer.token_bytes("")
        except InvalidRequest as error:
            raise ConfigError(f"use_heterogeneous_vocab: {tokenizer.name!r}: {error.cause}") from None
        known = tokenizer.tokens
        self.spellings = [self._bytes.decode_bytes([each]) if each in known else b"" for each in range(size)]
        self.special = frozenset(tokenizer.special_spellings)

    def encode(self, text: bytes) -> tuple[int, ...]:
        """A byte that the vocabulary lacks is left out."""
        return tuple(token for token in self._bytes.tokenize_bytes(text) if token < len(self.spellings))

    def spell(self, ids: Iterable[int]) -> bytes:
        return b"".join(self.spellings[token] for token in ids)

    def text(self, ids: Iterable[int]) -> bytes:
        return self.spell(token for token in ids if token not in self.special)

    def tags_in(self, ids: Iterable[int]) -> list[int]:
        """A tag, such as `</tool_call>`, is text to the user but not to a grammar."""
        return [token for token in set(ids) - self.special if self._bytes.is_special_token(token)]

    def starting_with(self, token: int) -> Ints:
        """Returns the token, and then the longer ones that start with its bytes."""
        (spellings, ids), start = self._sorted, self.spellings[token]
        longer = ids[bisect_left(spellings, start + b"\0") : bisect_left(spellings, start + b"\xff")]
        return np.concatenate([[token], longer])

    @cached_property
    def _sorted(self) -> tuple[list[bytes], Ints]:
        ids = sorted(set(range(len(self.spellings))) - self.special, key=self.spellings.__getitem__)
        return [self.spellings[token] for token in ids], np.array(ids)
