"""Encodes the options that clients write as text, and that the runtimes need as token ids."""

from collections import defaultdict

from specserve.core.errors import InvalidRequest
from specserve.frontend.inputs import Inputs
from specserve.models.tokenizer import Tokenizer


def bad_sequences(inputs: Inputs, tokenizer: Tokenizer) -> tuple[tuple[int, ...], ...]:
    """Encodes each word as it is, and as it is spelt after a space."""
    found: set[tuple[int, ...]] = set()
    line_break = tuple(tokenizer.encode("\n", add_special_tokens=False)) if inputs.bad_words else ()
    for word in inputs.bad_words:
        found.add(_encode("bad_words", word, tokenizer))
        if not word[0].isspace():
            found.add(_encode("bad_words", f" {word}", tokenizer))
        # SentencePiece puts a space before any text, but not after a line break.
        joined = tuple(tokenizer.encode(f"\n{word}", add_special_tokens=False))
        if line_break and joined[: len(line_break)] == line_break and joined != line_break:
            found.add(joined[len(line_break) :])
    return tuple(sorted(found))


def logit_bias(inputs: Inputs, tokenizer: Tokenizer) -> dict[int, float]:
    """As in NVIDIA's preprocessing, each token of a word gets the word's weight."""
    bias: dict[int, float] = defaultdict(float)
    for word, weight in zip(inputs.embedding_bias_words, inputs.embedding_bias_weights, strict=True):
        for token in _encode("embedding_bias_words", word, tokenizer):
            bias[token] += weight
    for token, weight in zip(inputs.logit_bias_ids, inputs.logit_bias_weights, strict=True):
        bias[token] += weight
    return dict(bias)


def _encode(name: str, word: str, tokenizer: Tokenizer) -> tuple[int, ...]:
    if ids := tokenizer.encode(word, add_special_tokens=False):
        return tuple(ids)
    raise InvalidRequest(name, f"{word[:40]!r} encodes to no tokens")
